"""The IR's types, constants and elementwise functions, as header-free CUDA C++."""

import math
import re

import numpy as np

from ...lang import dtypes as dt
from ...lang.dtypes import FLOATS, NARROW_FLOATS, DType, boolean, f32, f64

TYPES: dict[DType, str] = {
    boolean: "bool",
    dt.i32: "int",
    f32: "float",
    f64: "double",
    **{
        getattr(dt, name): name
        for name in ("i8", "i16", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "e4m3", "e5m2")
    },
}
TYPES |= {pair: f"Complex<{TYPES[part]}>" for part, pair in dt.COMPLEX.items()}

COMPLEX = "template <class T> struct __align__(2 * sizeof(T)) Complex { T real, imag; };"
PRELUDE = """\
typedef signed char i8; typedef short i16; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef u16 f16, bf16; typedef u8 e4m3, e5m2;  // narrow floats are carried as their bits
struct __align__(64) TensorMap { u64 opaque[16]; };
#define DEVICE __device__ __forceinline__
#define FOR(i, n) _Pragma("unroll") for (int i = 0; i < n; ++i)
extern __shared__ __align__(1024) char shared_memory[];
"""

# Functions whose NumPy meaning is not C's. Each is printed only if it is used.
HELPERS = {
    "floor_divide": "template <class T> DEVICE T floor_divide(T a, T b) {\n"
    "  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));\n}",
    "modulo": "template <class T> DEVICE T modulo(T a, T b) {\n"
    "  return b == 0 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);\n}",
    "float_modulo": "template <class T> DEVICE T float_modulo(T a, T b) {\n"
    "  T r = fmod(a, b);\n  return r == 0 ? copysign(r, b) : (r < 0) != (b < 0) ? r + b : r;\n}",
    "float_floor_divide": "template <class T> DEVICE T float_floor_divide(T a, T b) {\n"
    "  T r = fmod(a, b);\n  return b == 0 ? a / b : rint((a - r) / b) - (r != 0 && (r < 0) != (b < 0));\n}",
    "integer_power": "template <class T> DEVICE T integer_power(T a, T b) {\n"
    "  u64 r = 1, x = a;\n  for (; b > 0; b >>= 1, x *= x) if (b & 1) r *= x;\n  return r;\n}",
    "shift_left": "template <class T> DEVICE T shift_left(T a, T b) {\n"
    "  return u64(b) < 8 * sizeof(T) ? u64(a) << b : 0;\n}",
    "shift_right": "template <class T> DEVICE T shift_right(T a, T b) {\n"
    "  return u64(b) < 8 * sizeof(T) ? a >> b : a < 0 ? -1 : 0;\n}",
    # CUDA's own `ldexp` and `logb` branch, which makes an epilogue several times slower.
    "times_power": "DEVICE float two_to(int n, float) { return __int_as_float(n + 127 << 23); }\n"
    "DEVICE double two_to(int n, double) { return __hiloint2double(n + 1023 << 20, 0); }\n"
    "DEVICE int whole(float x) { return __float_as_int(fmin(fmax(x, -370.f), 370.f) + 0x1.8p23f) - 0x4b400000; }\n"
    "DEVICE int whole(double x) { return max(min(int(x), 3000), -3000); }\n"
    "template <class T> DEVICE T times_power(T x, T power) {\n"
    "  int n = whole(power), third = n * 21845 + 32768 >> 16;\n"
    "  return x * two_to(third, x) * two_to(third, x) * two_to(n - 2 * third, x);\n}",
    "exponent": "DEVICE int biased(float x) { return (__float_as_int(x) >> 23) - 127; }\n"
    "DEVICE int biased(double x) { return (__double2hiint(x) >> 20) - 1023; }\n"
    "template <class T> DEVICE T exponent(T x) {\n"
    "  int lift = x < 1 ? 64 : 0;\n  return T(biased(x * (lift ? T(0x1p64) : 1)) - lift) + 0 * x;\n}",
    # NVRTC 13.0 drops a negation inside a minimum or a maximum of three. It cannot see that the grid's depth is 1.
    "negated": "template <class T> DEVICE T negated(T x) { return gridDim.z - 1 - x; }",
    "sign": "template <class T> DEVICE T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x == 0 ? T(0) : x; }",
    "logaddexp": "template <class T> DEVICE T logaddexp(T a, T b) {\n"
    "  return a == b ? a + T(0.6931471805599453) : (a > b ? a : b) + log1p(exp(-fabs(a - b)));\n}",
    **{
        name: f"DEVICE float {name}(float a, float b) {{\n"
        f'  float r;\n  asm("{name[:3]}.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));\n  return r;\n}}\n'
        f"DEVICE double {name}(double a, double b) {{ return a {sign} b || a != a ? a : b; }}"
        for name, sign in (("maximum", ">"), ("minimum", "<"))
    },
}

_INFIX = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/", "bitwise_and": "&", "bitwise_or": "|",
    "bitwise_xor": "^", "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">",
    "greater_equal": ">=", "logical_and": "&&", "logical_or": "||",
}  # fmt: skip
_ANY = {
    **{name: f"({{0}} {sign} {{1}})" for name, sign in _INFIX.items()},
    "negative": "(-{0})",
    "positive": "{0}",
    "invert": "(~{0})",
    "logical_not": "(!{0})",
    "logical_xor": "(!{0} != !{1})",
    "where": "({0} ? {1} : {2})",
}
_RENAMED_FOR_FLOATS = {
    "absolute": "fabs", "power": "pow", "remainder": "float_modulo", "floor_divide": "float_floor_divide",
    "scalb": "times_power", "logb": "exponent",
    "arctan2": "atan2", **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}  # fmt: skip
_FOR_INTEGERS = {
    "absolute": "({0} < 0 ? {T}(-{U}({0})) : {0})",
    "fma": "{T}({U}({0}) * {U}({1}) + {U}({2}))",
    **dict.fromkeys(("maximum", "fmax"), "max({0}, {1})"),
    **dict.fromkeys(("minimum", "fmin"), "min({0}, {1})"),
    **dict.fromkeys(("floor", "ceil", "trunc"), "{0}"),
    **dict.fromkeys(("isnan", "isinf"), "false"),
    "isfinite": "true",
}
_RENAMED_FOR_INTEGERS = {
    "remainder": "modulo",
    "power": "integer_power",
    "left_shift": "shift_left",
    "right_shift": "shift_right",
}
_FROM_BITS = {f32: "__int_as_float", f64: "__longlong_as_double"}
_TO_BITS = {f32: "__float_as_int", f64: "__double_as_longlong"}


def identifier(name: str) -> str:
    """Letters, with digits and single underscores between them."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_0123456789") or "v"


def literal(value: np.ndarray | np.generic) -> str:
    dtype = value.dtype
    if dtype == boolean:
        return "true" if value else "false"
    if dt.is_complex(dtype):
        return f"{TYPES[dtype]}{{{', '.join(map(literal, np.reshape(value, 1).view(dt.part(dtype))))}}}"
    if dtype in FLOATS and (dtype in NARROW_FLOATS or not math.isfinite(value)):
        return f"{_FROM_BITS.get(dtype, TYPES[dtype])}({int(value.view(dt.unsigned(dtype.itemsize))):#x})"
    if dtype in FLOATS:
        shortest = np.format_float_scientific(value.astype(dtype).ravel()[0], unique=True)
        text = repr(float(shortest)) + "f" * (dtype == f32)
    elif dtype.itemsize < 4 or int(value) == -(2 ** (8 * dtype.itemsize - 1)):
        return f"{TYPES[dtype]}({int(value) % 2 ** (8 * dtype.itemsize)}u)"
    else:
        text = f"{int(value)}{'u' * (dtype.kind == 'u')}{'ll' * (dtype.itemsize == 8)}"
    return f"({text})" if text.startswith("-") else text


def bare(code: str) -> str:
    """Without its outermost parentheses. Every expression here is a name, a call, wholly enclosed, or a member."""
    return code[1:-1] if code.startswith("(") and code.endswith(")") else code


def expression(
    function: str, operands: list[str], taken: DType, given: DType, constant: int | None, helpers: set[str]
) -> str:
    """`function` of operands of type `taken`, the last of which may be a known integer. Notes the helpers it uses."""
    name = TYPES[given]
    if function == "cast":
        return operands[0] if taken == given else f"{name}({bare(operands[0])})"
    if function == "pair":
        return f"{name}({{{', '.join(f'{TYPES[taken]}({bare(part)})' for part in operands)}}})"
    if function in ("real", "imag"):
        return f"{operands[0]}.{function}"
    if function == "bitcast":
        bits = f"{_TO_BITS[taken]}({bare(operands[0])})" if taken in _TO_BITS else operands[0]
        return f"{_FROM_BITS.get(given, name)}({bare(bits)})"
    if taken == boolean and function == "invert":
        function = "logical_not"
    if taken in (dt.i32, dt.u32) and (x := _negated(function, operands, taken)):
        helpers.add("negated")
        return f"negated({bare(x)})"
    if function == "multiply" and taken == dt.u16:  # as ints, they could overflow
        operands = [f"u32({bare(operands[0])})", operands[1]]
    template = _ANY.get(function) or (None if taken in FLOATS else _integer_template(function, taken, constant))
    if template is None:
        called = (_RENAMED_FOR_FLOATS if taken in FLOATS else _RENAMED_FOR_INTEGERS).get(function, function)
        helpers.update(HELPERS.keys() & {called})
        return f"{called}({', '.join(map(bare, operands))})"
    code = template.format(*operands, T=name, U="u64" if taken.itemsize == 8 else "u32")
    promoted = given.itemsize < 4 and (given != boolean or function in ("add", "multiply", "maximum", "minimum"))
    return f"{name}({bare(code)})" if promoted else code  # C computes on small types in int


def _negated(function: str, operands: list[str], dtype: DType) -> str | None:
    """The operand, if this is one of the ways to negate it."""
    zero, minus_one = (literal(np.array(x).astype(dtype)) for x in (0, -1))
    if function == "multiply" and minus_one in operands:
        return operands[operands[0] == minus_one]
    return operands[-1] if function == "negative" or (function == "subtract" and operands[0] == zero) else None


def _integer_template(function: str, dtype: DType, constant: int | None) -> str | None:
    if constant is not None and constant > 0 and constant & (constant - 1) == 0:
        if function == "floor_divide":
            return f"({{0}} >> {constant.bit_length() - 1})"
        if function == "remainder":
            return f"({{0}} & {literal(np.asarray(constant - 1, dtype))})"
    if function in ("left_shift", "right_shift") and constant is not None and 0 <= constant < 8 * dtype.itemsize:
        return f"({{0}} {'<<' if function == 'left_shift' else '>>'} {constant})"
    return _FOR_INTEGERS.get(function)
