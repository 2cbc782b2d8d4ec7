"""The components that drawn calls are made of, each beside its meaning in NumPy.

The data are small integers and the components keep them exact, so every result is compared for equality. Dual numbers
are written as complex ones, with the tangent as the imaginary part.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
import scipy.linalg

import flexgemm as fg
from flexgemm import epilogues, layouts, operators, transforms

Shape = tuple[int, ...]


class Pair(NamedTuple):
    given: Any  # to the library
    meant: Any  # in NumPy: an array of a 64-bit type, or a function of such
    present: Any = True


class Source(Protocol):
    """It makes a call's arrays."""

    rng: np.random.Generator

    def data(self, shape: Shape, dtype: Any) -> Pair: ...
    def among(self, values: Any, shape: Shape, dtype: Any) -> Pair: ...
    def holding(self, values: np.ndarray) -> Any: ...


@attrs.frozen
class Toeplitz(fg.Layout):
    diagonals: fg.Array
    rows: fg.Scalar
    columns: fg.Scalar

    @property
    def shape(self) -> Shape:
        return self.rows, self.columns

    def element(self, i: Any, j: Any) -> Any:
        return self.diagonals[i - j + self.columns]


def _transposed(source: Source, shape: Shape, dtype: str) -> Pair:
    x = source.data((*shape[:-2], shape[-1], shape[-2]), dtype)
    return Pair(layouts.Transposed(x.given), x.meant.mT)


def _toeplitz(source: Source, shape: Shape, dtype: str) -> Pair:
    x, (i, j) = source.data((sum(shape),), dtype), np.indices(shape)
    return Pair(Toeplitz(x.given, *shape), x.meant[i - j + shape[1]])


def _gather(source: Source, shape: Shape, dtype: str) -> Pair:
    x, rows = source.data((11, shape[-1]), dtype), source.among(range(-1, 13), shape[:-1], "int32")
    return Pair(layouts.Gather(x.given, rows.given), np.pad(x.meant, [(0, 3), (0, 0)])[rows.meant])


def _triangular(source: Source, shape: Shape, dtype: str, lower: bool) -> Pair:
    x, (i, j) = source.data(shape, dtype), np.indices(shape[-2:])
    return Pair(layouts.Triangular(x.given, lower), x.meant, j <= i if lower else j >= i)


def _symmetric(source: Source, shape: Shape, dtype: str) -> Pair:
    x = source.data(shape, dtype)
    return Pair(layouts.Symmetric(x.given), np.where(np.tri(shape[-1], dtype=bool), x.meant, x.meant.mT))


def _diagonal(source: Source, shape: Shape, dtype: str) -> Pair:
    x = source.data(shape[:-1], dtype)
    return Pair(layouts.Diagonal(x.given), np.broadcast_to(x.meant[..., None], shape), np.eye(shape[-1], dtype=bool))


def _banded(source: Source, shape: Shape, dtype: str) -> Pair:
    below, above = source.rng.choice([0, 1, 5, 40], 2).tolist()
    x, (i, j) = source.data((below + above + 1, shape[-1]), dtype), np.indices(shape)
    band = above + i - j
    return Pair(
        layouts.Banded(x.given, below, above), x.meant[band % len(x.meant), j], (band >= 0) & (band <= below + above)
    )


def _zero(source: Source, shape: Shape, dtype: str) -> Pair:
    return Pair(layouts.Zero(*shape, dtype), np.zeros(shape, source.data((1,), dtype).meant.dtype), False)


def _im2col(source: Source, shape: Shape, dtype: str) -> Pair:
    height = next(n for n in (4, 3, 2, 1) if shape[-1] % n == 0)
    x = source.data((*shape[:-2], shape[-2] // 6, height + 1, shape[-1] // height), dtype)
    padded = np.pad(x.meant, [(0, 0)] * len(shape) + [(1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (-2, -1))
    return Pair(
        layouts.Im2col(x.given, (2, 3), padding=(0, 1)), np.moveaxis(windows, (-2, -1), (-4, -3)).reshape(shape)
    )


def _compressed(source: Source, shape: Shape, dtype: str, by_columns: bool) -> Pair:
    rows, columns = shape[::-1] if by_columns else shape
    present = source.rng.random((rows, columns)) < source.rng.random((rows, 1)) ** 2
    x = source.data((int(present.sum()),), dtype)
    pointers, indices = np.append(0, present.sum(axis=1).cumsum()), np.nonzero(present)[1].astype(np.int32)
    dense = np.zeros(present.shape, x.meant.dtype)
    dense[present] = x.meant
    arrays = source.holding(pointers), source.holding(indices), x.given
    given = layouts.Compressed(*arrays, extent=columns, by_columns=by_columns)
    return Pair(given, dense.T, present.T) if by_columns else Pair(given, dense, present)


def _scaled(source: Source, shape: Shape, dtype: str, block: tuple[int, int] | None, grid: Shape = ()) -> Pair:
    """`grid` says, for a layout with no block, along which of the last two axes the scales vary."""
    x, (i, j) = source.data(shape, dtype), np.indices(shape[-2:], sparse=True)
    if block is None:
        scales = source.among([0.5, 1, 2], tuple(n**x for n, x in zip(shape[-2:], grid, strict=True)), "float32")
        return Pair(layouts.Scaled(x.given, scales.given), x.meant * scales.meant)
    cells = tuple(-(-n // size) for n, size in zip(shape[-2:], block, strict=True))
    scales = source.among([0.5, 1, 2], cells, "float32")
    return Pair(layouts.Scaled(x.given, scales.given, block), x.meant * scales.meant[i // block[0], j // block[1]])


def _quantised(source: Source, shape: Shape, dtype: str, bits: int, group: int, axis: int) -> Pair:
    length, other, least, count = shape[axis], shape[-3 - axis], 2 ** (bits - 1) - 8, 128 // bits
    cells = (*shape[:-2], -(-length // group), other)
    scales, zeros = source.among([0.5, 1], cells, dtype), source.among(range(least + 6, least + 10), cells, "uint8")
    codes = source.rng.integers(least, least + 16, (*shape[:-2], other, length + -length % count))
    chunks = codes.reshape(*codes.shape[:-1], codes.shape[-1] // count, count // 8, 4, 2)
    t, _, e = np.indices(chunks.shape[-3:])
    words = (chunks << 16 * e + t * bits).sum(axis=(-3, -1)).reshape(*codes.shape[:-1], 4 * chunks.shape[-4])
    at = np.arange(length) // group
    dense = (codes.mT[..., :length, :] - zeros.meant[..., at, :]) * scales.meant[..., at, :]
    arrays = source.holding(words.astype(np.int32)), scales.given, zeros.given
    return Pair(layouts.Quantised(*arrays, length, bits, group, axis), dense.mT if axis == -1 else dense)


def as_complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    return np.stack([real, imag], -1).astype(float, order="C").view(complex)[..., 0]


def _planes(source: Source, shape: Shape, dtype: str, layout: Any) -> Pair:
    x, y = source.data(shape, dtype), source.data(shape, dtype)
    return Pair(layout(x.given, y.given), as_complex(x.meant, y.meant))


def _interleaved(source: Source, shape: Shape, dtype: str) -> Pair:
    x = source.data((*shape, 2), dtype)
    return Pair(layouts.Interleaved(x.given), as_complex(x.meant[..., 0], x.meant[..., 1]))


def _with(function: Callable[..., Pair], *options: Any) -> Callable[[Source, Shape, str], Pair]:
    return lambda source, shape, dtype: function(source, shape, dtype, *options)


SCALED = {
    "scaled rows": _with(_scaled, None, (1, 0)),
    "scaled columns": _with(_scaled, None, (0, 1)),
    "scaled 1x32": _with(_scaled, (1, 32)),
    "scaled 32x1": _with(_scaled, (32, 1)),
    "scaled 128x128": _with(_scaled, (128, 128)),
    "scaled 3x5": _with(_scaled, (3, 5)),
}
QUANTISED = {
    f"int{bits} by {group} along {axis}": _with(_quantised, bits, group, axis)
    for bits, group in ((4, 128), (4, 16), (8, 32), (4, 7))
    for axis in (-2, -1)
}
LAYOUTS = {
    "plain": lambda source, shape, dtype: source.data(shape, dtype),
    "transposed": _transposed,
    "toeplitz": _toeplitz,
    "gather": _gather,
    "lower": _with(_triangular, True),
    "upper": _with(_triangular, False),
    "symmetric": _symmetric,
    "diagonal": _diagonal,
    "banded": _banded,
    "zero": _zero,
    "im2col": _im2col,
    "csr": _with(_compressed, False),
    "csc": _with(_compressed, True),
    "planar": _with(_planes, layouts.Planar),
    "dual": _with(_planes, layouts.Dual),
    "interleaved": _interleaved,
    **SCALED,
    **QUANTISED,
}
SQUARE, SPARSE = ("symmetric", "diagonal", "banded"), ("csr", "csc")
WITH_ABSENT = ("lower", "upper", "diagonal", "banded", "zero", *SPARSE)


def indices(x: Any) -> Any:
    return np.indices(x.shape, sparse=True) if isinstance(x, np.ndarray) else fg.indices(x)


def _plain(function: Callable[[Any], Any]) -> Callable[[Source, Shape, str], Pair]:
    return lambda source, shape, dtype: Pair(function, function)


def _weights(source: Source, shape: Shape, dtype: str) -> Pair:
    weights = source.among([0, 1, 2], shape[-1:], "uint8")
    return Pair(transforms.Scale(weights.given), lambda x: x * weights.meant)


def _rotary(source: Source, shape: Shape, dtype: str) -> Pair:
    cos, sin = (source.among([-1, 0, 1], (shape[-1] // 2,), "int8") for _ in range(2))

    def meant(x: np.ndarray) -> np.ndarray:
        even, odd = x[..., 0::2], x[..., 1::2]
        return np.stack([even * cos.meant - odd * sin.meant, even * sin.meant + odd * cos.meant], -1).reshape(shape)

    return Pair(transforms.Rotary(cos.given, sin.given), meant)


def _hadamard(source: Source, shape: Shape, dtype: str) -> Pair:
    def meant(x: np.ndarray) -> np.ndarray:
        runs = x.reshape(*shape[:-1], shape[-1] // 4, 1, 4)
        return (runs * scipy.linalg.hadamard(4)).sum(axis=-1).reshape(shape) / 2

    return Pair(transforms.Hadamard(4), meant)


TRANSFORMS = {
    "none": lambda source, shape, dtype: Pair(None, lambda x: x),
    "double": _plain(lambda x: x + x),
    "shift": _plain(lambda x: x + 1),  # it would show in padding
    "stripes": _plain(lambda x: np.where(sum(indices(x)) % 3 == 0, 1, x)),
    "conj": _plain(np.conj),
    "abs": _plain(np.abs),
    "weights": _weights,
    "rotary": _rotary,
    "hadamard": _hadamard,
}
BLOCKS = {"rotary": 2, "hadamard": 4}


class Epilogue(NamedTuple):
    function: Any
    operands: str = ""  # a letter for each: a scalar, a row, a column or a whole array


def _clipped(x: Any) -> Any:
    return np.minimum(np.maximum(x, 0), 2)


EPILOGUES = {
    "none": Epilogue(None),
    "scale": Epilogue(lambda acc, factor: acc * factor, "s"),
    "bias": Epilogue(np.add, "r"),
    "affine": Epilogue(lambda acc, column, x, y: acc * column + x + y, "cww"),
    "residual": Epilogue(lambda acc, x: acc + x, "w"),
    "stock": Epilogue(lambda acc, row, x: (epilogues.Bias(row) | epilogues.ReLU() | epilogues.Residual(x))(acc), "rw"),
    "causal": Epilogue(lambda acc: np.where(indices(acc)[-1] <= indices(acc)[0], acc, 7)),
    "two": Epilogue(lambda acc, row: (acc + row, acc > 0), "r"),
    "gated": Epilogue(epilogues.Gated(_clipped)),
    "gated pairs": Epilogue(epilogues.Gated(_clipped, interleaved=True)),
    "row sums": Epilogue(lambda acc: acc.sum(axis=-1)),
    "column sums": Epilogue(lambda acc, x: (acc + x).sum(axis=0), "w"),
    "argmin": Epilogue(lambda acc, row: (acc + row).argmin(axis=-1), "r"),
    "argmax": Epilogue(lambda acc: acc.argmax(axis=0)),
    "largest": Epilogue(lambda acc: (acc, acc.max())),
    "any": Epilogue(lambda acc: (acc > 20).any(axis=-1)),
    "plus least": Epilogue(lambda acc: acc + acc.min(axis=-1, keepdims=True)),
}


class Operator(NamedTuple):
    given: fg.Operator | None
    add: np.ufunc = np.add
    multiply: Callable[[Any, Any], Any] = np.multiply
    zero: Any = 0


def _distance(x: Any, y: Any) -> Any:
    return np.maximum(x, y) - np.minimum(x, y)


PRODUCTS = {
    "default": Operator(None),
    "promoted": Operator(operators.Promoted()),
    "promoted in runs": Operator(operators.Promoted(length=48)),
    "compensated": Operator(operators.Promoted(compensated=True)),
    "split": Operator(operators.Split()),
    "scaled split": Operator(operators.ScaledSplit()),
    "ozaki": Operator(operators.Ozaki()),
}
OPERATORS = {
    **PRODUCTS,
    "min-plus": Operator(operators.MinPlus(), np.minimum, np.add, np.inf),
    "max-plus": Operator(operators.MaxPlus(), np.maximum, np.add, -np.inf),
    "max-min": Operator(operators.MaxMin(), np.maximum, np.minimum, -np.inf),
    "min-plus witness": Operator(operators.MinPlus(witness=True), np.minimum, np.add, np.inf),
    "max-min witness": Operator(operators.MaxMin(witness=True), np.maximum, np.minimum, -np.inf),
    "distance": Operator(operators.Semiring(np.add, _distance, 0), np.add, _distance),
    "or-and": Operator(operators.OrAnd(), np.logical_or, np.logical_and, False),
}
