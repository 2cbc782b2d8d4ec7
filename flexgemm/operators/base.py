"""The operator contract. An operator is the mathematics; a core is the hardware that it runs on."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import attrs
import numpy as np

from ..component import Component
from ..lang import Tile, Value
from ..lang.dtypes import FLOATS, FP8, HALVES, DType, boolean, f16, f32, i32, tf32
from ..lang.fragment import Placement
from ..lang.functions import promote

Terms = Sequence[tuple[Tile, Tile]]  # each is a plane of A and a plane of B


@attrs.frozen
class Types:
    factor: DType  # what the elements of A and B are multiplied as
    accumulator: DType
    result: DType  # what is stored, unless the epilogue or the caller says otherwise
    partial: DType | None = None  # what the core sums in, if that is not the accumulator's type


class Accumulator(Protocol):
    """A sum the size of the block's tile, held in its threads' registers. It starts at zero."""

    def add_product(self, a: Tile, b: Tile) -> None:
        """Add `a @ b.T`, for a plane of A and a plane of B. This may only begin the work."""

    def read(self) -> Value:
        """Wait for the sum, and give this thread's share, of shape `Core.placement.held`."""

    def clear(self) -> None: ...


class Core(Protocol):
    """A group of warps, and the instruction that they multiply with."""

    @property
    def placement(self) -> Placement: ...

    @property
    def busy(self) -> bool:
        """Whether products have been begun, and not waited for, at this point of the trace."""

    @property
    def dtype(self) -> DType:
        """The accumulator's type."""

    def accumulator(self) -> Accumulator: ...

    def pieces(self, terms: Terms, release: Callable[[], None]) -> Iterator[tuple[slice, Value]]:
        """The sum of these products, a few of this thread's rows at a time: which rows, and their values.

        It takes fewer registers than an accumulator. `release` is called once the tiles have been read.
        """

    def terms(self, a: Any, b: Any, depth: Any, *, compact: bool = False) -> Iterator[tuple[Any, Any, Any]]:
        """A kernel loop over k up to `depth`, on the scalar core: this thread's elements of `a` and `b`, and k.

        The elements are widened to `dtype`, and broadcast against each other to `placement.held`. The loop is
        unrolled, unless `compact` asks to save registers instead. For a list of planes, it gives a list of elements.
        """

    def settle(self, pending: int = 0) -> None:
        """Wait for the products of all but the last `pending` stages."""


@attrs.frozen(eq=False)
class Stage:
    """One step along K, in shared memory. Each plane is a tile of (rows of A, or columns of B) x K.

    Past the end of K it is zero. Rows past the operand's last may hold anything, and their sums are dropped.
    """

    a: dict[Any, Any]
    b: dict[Any, Any]
    start: Any  # the k of the tiles' first column
    depth: Any  # how much of the tiles' K is inside the problem
    round: Any  # see `Operator.rounds`
    release: Callable[[], None]  # call it to let the stage be refilled before `step` ends; it waits for its products


class Operator(Component):
    """How tiles are multiplied. The defaults are the ordinary product; override what differs.

    A main loop runs `state = start(core)`, `step(state, stage)` for each stage and `finish(state)`, while tracing.
    The size of a stage, the bytes on its barrier and the register budget are all derived from `planes` and
    `accumulators`. An operator's fields are static.
    """

    __slots__ = ()

    tensor_cores: ClassVar[bool] = True  # false for an operator that needs `Core.terms`

    # True if it computes the ordinary product, as a sum of products of planes that are all tiles. It then also
    # multiplies complex and dual numbers, a part at a time, and layouts with absent elements.
    is_product: ClassVar[bool] = False

    takes_pairs: ClassVar[bool] = False  # if so, `planes` gets complex numbers whole, and `finish` gives both parts
    scratch: ClassVar[int] = 0  # 1 if it uses `Core.pieces`, whose registers `accumulators` does not count
    group: ClassVar[int] = 1  # how many values of k one element of a plane stands for; a stage's k counts these

    @property
    def extras(self) -> tuple[DType, ...]:
        """The types of any results that `finish` gives after `acc`. A call returns them after the epilogue's."""
        return ()

    @property
    def accumulators(self) -> int:
        """How many arrays the size of the block's tile `start` keeps in registers."""
        return 1

    @property
    def products(self) -> int:
        """How many times `step` multiplies tiles. Only the choice of a schedule depends on it."""
        return 1

    @property
    def rounds(self) -> int:
        """How many products are run for each tile, one after another. If several, each plane is a list of that many.

        What `finish` gives for each, as `types.factor`, is put aside, and `combined` gets them all.
        """
        return 1

    @property
    def retry(self) -> "Operator | None":
        """An operator that the device runs the product with again, if a sum or one of `exponents` is not finite."""
        return None

    def types(self, a: DType, b: DType) -> Types:
        """NumPy's promotion, except that 8-bit integers give int32 and fp8 gives float32."""
        common = promote(a, b)
        if common in FP8 or (a in FP8 and b in FP8):
            return Types(f16, f32, f32)  # a half holds every fp8 exactly
        if common in HALVES:
            return Types(common, f32, common)
        if common in FLOATS or common.itemsize >= 4:
            return Types(common, common, common)
        return Types(i32, i32, i32 if common != boolean and a.itemsize == b.itemsize == 1 else common)

    def shortcut(self, a: Any, b: Any, capability: int) -> "tuple[Any, Operator] | None":
        """A NumPy condition on A (M x K) and B (N x K), and a faster operator that has the same sums where it holds.

        The device decides which of the two runs. `capability` is the GPU's, such as 90 for an H100.
        """
        return None

    def widened(self, x: Any, dtype: DType) -> Any:
        """An operand as a transform or `reference` gets it: in the accumulator's type, if that loses nothing."""
        dtype = f32 if x.dtype in FLOATS and dtype not in FLOATS else dtype
        return x.astype(dtype if x.itemsize < dtype.itemsize or np.can_cast(x.dtype, dtype) else x.dtype)

    def exponents(self, x: Any) -> Any:
        """Powers of two, one for each row of an operand, or None. `planes` gets the rows divided by them."""
        return None

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        """The named tiles that a stage holds for an operand `x`, each a NumPy function of it.

        Planes that are all float16, all bfloat16, all fp8 or all 8-bit integers go to the tensor cores.
        A plane that is `x` itself is loaded straight from `x`'s memory. One with no axes, such as a reduction
        of `x`, is computed beforehand, and a stage holds it as a value.
        """
        return {
            "value": x.astype(f32) if types.factor == tf32 else x.astype(types.factor) if types.factor in HALVES else x
        }

    def start(self, core: Core) -> Any:
        return core.accumulator()

    def step(self, state: Any, stage: Stage) -> None:
        state.add_product(stage.a["value"], stage.b["value"])

    def finish(self, state: Any) -> Any:
        """This thread's share of the sum, or a tuple of that and the `extras`."""
        return state.read()

    def combined(self, sums: Sequence[Any]) -> Any:
        """The sum, as a NumPy function of what each of its `rounds` finished with."""
        return sums[0]

    def result(self, acc: Any, types: Types) -> Any:
        """A NumPy function of the sum, which the epilogue sees. With none, `types.result` is what is stored."""
        return acc

    def reference(self, a: np.ndarray, b: np.ndarray) -> Any:
        """The same result in NumPy, for batches of matrices: of float64, or of the accumulator's integer type."""
        return a @ b
