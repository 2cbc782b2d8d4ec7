"""Which operator computes the ordinary product, at the precision that a spec asks for."""

from typing import Any

from ..lang import dtypes
from ..lang.dtypes import c64
from ..lang.functions import promote
from ..operators import Operator, Product, Split
from .spec import Spec

# Splitting costs three more launches and a pass over each operand. Consumer GPUs' tensor cores never repay it.
SPLIT_TERMS, SPLIT_SIZE, SPLIT_CAPABILITIES = 2**28, 128, (80, 90)


def operator_for(spec: Spec, a: Any, b: Any, terms: int, least_size: int, capability: int) -> Operator:
    if type(spec.operator) is not Product or spec.precision == "native" or spec.schedule.core == "scalar":
        return spec.operator
    is_single = any(dtypes.is_complex(x.dtype) for x in (a, b)) and promote(a.dtype, b.dtype) == c64
    pays = terms >= SPLIT_TERMS and least_size >= SPLIT_SIZE and capability in SPLIT_CAPABILITIES
    return Split() if is_single and (pays or spec.schedule.core in ("wgmma", "mma")) else spec.operator
