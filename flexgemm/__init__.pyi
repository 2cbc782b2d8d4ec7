from . import epilogues as epilogues
from . import lang as lang
from . import layouts as layouts
from . import operators as operators
from . import rules as rules
from . import testing as testing
from . import transforms as transforms
from .api import gemm as gemm
from .api import grouped_matmul as grouped_matmul
from .api import matmul as matmul
from .api import ragged_matmul as ragged_matmul
from .component import Array as Array
from .component import Scalar as Scalar
from .contracting import einsum as einsum
from .epilogues import Epilogue as Epilogue
from .group_plan import GroupPlan as GroupPlan
from .kernels.schedule import Schedule as Schedule
from .lang import TraceError as TraceError
from .lang.symbol import indices as indices
from .layouts import Layout as Layout
from .operators import Operator as Operator
from .plan import Plan as Plan
from .planning.ragged import per_group as per_group
from .quantising import quantise as quantise
from .spec import Gemm as Gemm
from .transforms import Transform as Transform

__version__: str
