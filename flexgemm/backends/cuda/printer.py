"""The IR as CUDA C++ that a person can read. There is no optimiser here: NVRTC is one."""

import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...lang import ir
from ...lang.dtypes import FLOATS, INTEGERS, i32
from . import assembly
from .expressions import COMPLEX, HELPERS, PRELUDE, TYPES, bare, expression, identifier, literal

MAX_CHAIN = 12
Position = Sequence[str | int]  # for each axis, a loop counter's name or a number
Inlined = Callable[[Position], str]


@functools.lru_cache(maxsize=512)
def source(kernel: ir.Kernel) -> str:
    """The kernel's CUDA source. Its entry point is `entry(kernel)`."""
    return _Printer(kernel).source()


def entry(kernel: ir.Kernel) -> str:
    return "flexgemm_" + identifier(kernel.name)


def _steps(array: np.ndarray) -> tuple[int, ...] | None:
    """If an array of integers is affine in its indices: its first element, then its step along each axis."""
    if array.ndim == 0:
        return (int(array),)
    return _cached_steps(array.shape, array.astype(np.int64).tobytes())


@functools.lru_cache(maxsize=4096)
def _cached_steps(shape: tuple[int, ...], data: bytes) -> tuple[int, ...] | None:
    array = np.frombuffer(data, np.int64).reshape(shape)
    first = int(array.flat[0])
    steps = [int(array.take(min(1, extent - 1), axis).flat[0]) - first for axis, extent in enumerate(shape)]
    fitted = first + sum(step * index for step, index in zip(steps, np.indices(shape, sparse=True), strict=True))
    return (first, *steps) if np.array_equal(fitted, array) else None


def _aligned(at: Position, shape: tuple[int, ...]) -> Position:
    """A position in a broadcast result, as a position in an operand of `shape`."""
    return [0 if extent == 1 else place for place, extent in zip(at[len(at) - len(shape) :], shape, strict=True)]


def _affine(array: np.ndarray, at: Position) -> str:
    """The element of an integer array at a position, as C."""
    at = _aligned(at, array.shape)
    if not any(isinstance(place, str) for place in at):
        return str(array[tuple(at)])  # type: ignore[arg-type]
    first, *steps = _steps(array) or ()
    first += sum(step * place for step, place in zip(steps, at, strict=True) if isinstance(place, int))
    terms = [p if s == 1 else f"{s} * {p}" for s, p in zip(steps, at, strict=True) if s and isinstance(p, str)]
    return " + ".join([*terms, str(first)] if first or not terms else terms)


def _uses(statements: list[ir.Statement]) -> Iterator[tuple[ir.Operand, Any]]:
    """Every operand that is read, with its statement."""
    for statement in statements:
        match statement:
            case ir.Apply():
                operands = statement.operands
            case ir.Issue():
                ports = statement.instruction.ports.values()
                operands = tuple(x for x, port in zip(statement.operands, ports, strict=True) if port.reads)
            case ir.If() | ir.While():
                operands = (statement.condition,)
            case ir.For():
                operands = statement.start, statement.stop, statement.step
            case _:
                continue
        yield from ((operand, statement) for operand in operands)
        for block in ("test", "body", "otherwise"):
            yield from _uses(getattr(statement, block, []))


def _assigns(statement: ir.Statement) -> int:
    """How many elements of variables a statement may change; more than one for a nested block."""
    match statement:
        case ir.Apply(target=target):
            return target.index.size * target.register.mutable
        case ir.Issue(instruction):
            return 2 * any(port.reads and port.writes for port in instruction.ports.values())
    return 2 * isinstance(statement, ir.If | ir.For | ir.While)


class _Printer:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.depth = 1
        self.chain = 0  # values inlined since the last line, which bounds a line's length
        self.names: dict[ir.Register, str] = {}
        self.counts: collections.Counter[str] = collections.Counter()
        self.inlined: dict[ir.Register, Inlined] = {}
        self.rolls: dict[ir.Register, bool] = {}  # whether an inlined value can be printed at loop counters
        self.helpers: set[str] = set()
        self.functions: dict[Any, tuple[str, str]] = {}
        self.uses = collections.defaultdict(list)
        for operand, statement in _uses(kernel.body):
            if isinstance(operand, ir.Ref):
                self.uses[operand.register].append((operand, statement))
        self.stretches: dict[ir.Statement, object] = {}  # equal for statements with no assignment between them
        self.varying: set[ir.Register] = set()  # inlined values that read a variable

    def source(self) -> str:
        kernel, fields = self.kernel, []
        for parameter in kernel.parameters:
            name, dtype = self.unique(parameter.register.name), parameter.dtype
            kind = "TensorMap" if dtype == ir.TENSOR_MAP else "alignas(64) u8" if dtype.shape else TYPES[dtype]
            fields.append(f"  {kind} {name}{''.join(f'[{length}]' for length in dtype.shape)};")
            self.names[parameter.register] = f"u64(&p.{name})" if dtype.kind == "V" else f"p.{name}"
        self.block(kernel.body)
        cluster = f" __cluster_dims__({kernel.cluster})" * (kernel.cluster > 1)
        return "\n".join([
            PRELUDE,
            *[COMPLEX] * any("Complex<" in line for line in (*fields, *self.lines)),
            *(HELPERS[name] for name in sorted(self.helpers)),
            *(text for _, text in self.functions.values()),
            "\nstruct Parameters {", *fields, "};\n",
            f'extern "C" __global__ void{cluster} __launch_bounds__({kernel.threads}, {kernel.resident})',
            f"{entry(kernel)}(const __grid_constant__ Parameters p) {{", *self.lines, "}\n",
        ])  # fmt: skip

    def unique(self, name: str | None) -> str:
        """Every name ends in a number, so that none is a word of C++ or CUDA."""
        stem = identifier(name or "v")
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem] - 1}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    # Operands

    def element(self, operand: ir.Operand, at: Position = ()) -> str:
        if isinstance(operand, np.ndarray):
            place = _aligned(at, operand.shape)
            if not any(isinstance(index, str) for index in place):
                return literal(operand[tuple(place)])  # type: ignore[arg-type]
            return f"{'' if operand.dtype == i32 else TYPES[operand.dtype]}({_affine(operand, at)})"
        register = operand.register
        if register in self.inlined:
            return self.inlined[register](at)
        return f"{self.names[register]}[{_affine(operand.index, at)}]" if register.size > 1 else self.names[register]

    def rollable(self, operand: ir.Operand) -> bool:
        if isinstance(operand, np.ndarray):
            small = operand.dtype in INTEGERS and (np.abs(operand) < 2**30).all()
            return operand.size == 1 or (bool(small) and _steps(operand) is not None)
        return self.rolls.get(operand.register, _steps(operand.index) is not None)

    def declare(self, register: ir.Register) -> str:
        self.names[register] = self.unique(register.name)
        return f"{TYPES[register.dtype]} {self.names[register]}" + f"[{register.size}]" * (register.size > 1)

    # Statements

    def block(self, statements: list[ir.Statement], opening: str | None = None) -> None:
        if opening:
            self.line(opening + " {")
            self.depth += 1
        stretch = object()
        for statement in statements:
            self.stretches[statement], stretch = stretch, object() if _assigns(statement) else stretch
        for statement in statements:
            match statement:
                case ir.Apply():
                    self.apply(statement)
                case ir.Issue():
                    self.issue(statement)
                case ir.Declare(register):
                    self.line(self.declare(register) + ";")
                case ir.Comment(text):
                    self.line("// " + re.sub(r"[^ -\[\]-~]", " ", text))
                case ir.If(condition, body, otherwise):
                    self.block(body, f"if ({bare(self.element(condition))})")
                    if otherwise:
                        self.block(otherwise, "else")
                case ir.For(counter, start, stop, step, body, unroll):
                    first, last, stride = map(self.element, (start, stop, step))
                    declaration, name = self.declare(counter.register), self.element(counter)
                    self.line(f"#pragma unroll {unroll}")
                    self.block(body, f"for ({declaration} = {bare(first)}; {name} < {last}; {name} += {stride})")
                case ir.While(test, condition, body):
                    self.line("#pragma unroll 1")
                    self.block(test, "while (true)")
                    self.lines[-1] = "  " * (self.depth + 1) + f"if (!{self.element(condition)}) break;"
                    self.depth += 1
                    self.block(body)
                    self.depth -= 1
                    self.line("}")
        if opening:
            self.depth -= 1
            self.line("}")

    def each(self, shape: tuple[int, ...], rolled: bool, code: Inlined) -> None:
        """Print a statement for every position: as unrolled loops if its operands allow, or else one by one."""
        if rolled:
            at: list[str | int] = [f"i{axis}" if extent > 1 else 0 for axis, extent in enumerate(shape)]
            loops = "".join(f"FOR({name}, {extent}) " for name, extent in zip(at, shape, strict=True) if name)
            self.line(f"{loops}{code(at)};")
        else:
            for position in np.ndindex(shape):
                self.line(f"{code(position)};")

    def assign(self, target: ir.Ref, rolled: bool, code: Inlined, inline: bool) -> None:
        register = target.register
        if inline:
            self.inlined[register] = lambda at: code(_aligned(at, target.shape) if register.size > 1 else [0] * 8)
            self.rolls[register] = rolled
        elif not register.mutable and register.size == 1:
            value = bare(code([0] * len(target.shape)))
            self.line(f"const {self.declare(register)} = {value};")
        else:
            if not register.mutable:
                self.line(self.declare(register) + ";")
            rolled = rolled and self.rollable(target)
            self.each(target.shape, rolled, lambda at: f"{self.element(target, at)} = {bare(code(at))}")

    def inlines(self, statement: ir.Statement, target: ir.Ref, operands: Sequence[ir.Operand]) -> bool:
        """Whether a value can be printed where it is used: once, whole, and before any variable changes.

        A float that is broadcast is not, for the compiler would work it out again for each element.
        """
        register, uses = target.register, self.uses[target.register]
        inline = len(uses) == 1 and not (register.mutable or register.name) and self.chain < MAX_CHAIN
        if inline:
            ((use, user),) = uses
            ports = (
                zip(user.operands, user.instruction.ports.values(), strict=True) if isinstance(user, ir.Issue) else ()
            )
            if any(isinstance(x, ir.Ref) and (x.register.mutable or x.register in self.varying) for x in operands):
                self.varying.add(register)
            inline = (
                (register.size == 1 or np.array_equal(use.index, target.index))
                and self.stretches.get(user) is self.stretches[statement]
                and not (
                    register.dtype in FLOATS and isinstance(user, ir.Apply) and user.target.index.size > register.size
                )
                and not any(x is use and port.length for x, port in ports)
                and (isinstance(user, ir.If) or register not in self.varying or _assigns(user) < 2)
            )
        if not inline:
            self.varying.discard(register)
        self.chain = self.chain + 1 if inline else 0
        return inline

    def apply(self, statement: ir.Apply) -> None:
        target, operands, last = statement.target, statement.operands, statement.operands[-1]
        if not target.register.mutable and not self.uses[target.register]:
            return
        constant = int(last) if isinstance(last, np.ndarray) and not last.ndim and last.dtype in INTEGERS else None

        def code(at: Position) -> str:
            elements = [self.element(operand, at) for operand in operands]
            return expression(statement.function, elements, last.dtype, target.dtype, constant, self.helpers)

        self.assign(target, all(map(self.rollable, operands)), code, self.inlines(statement, target, operands))

    def issue(self, statement: ir.Issue) -> None:
        instruction = statement.instruction
        operands: dict[str, Any] = dict(zip(instruction.ports, statement.operands, strict=True))
        offsets: dict[str, np.ndarray] = {}
        for key, port in instruction.ports.items():
            if not port.reads and key != assembly.returned(instruction):
                self.line(self.declare(operands[key].register) + ";")
            if port.length:
                register, index = operands[key].register, operands[key].index
                spread = (index - index[..., :1]).reshape(-1, port.length)
                if (spread != spread[0]).any():
                    raise ValueError(f"the vectors given to {instruction.name} as `{key}` are not arranged alike")
                offsets[key], operands[key] = spread[0], ir.Ref(register, index[..., 0])
        variant = (instruction, *(spread.tobytes() for spread in offsets.values()))
        if variant not in self.functions:
            name = identifier(instruction.name + "_ptx")  # so that it is no variable, nor a word of C++ or CUDA
            taken = any(name == other for other, _ in self.functions.values())
            name = f"{name}{len(self.functions)}x" if taken else name
            self.functions[variant] = name, assembly.definition(instruction, name, offsets)
        name = self.functions[variant][0]
        result = operands.pop(assembly.returned(instruction) or "", None)

        def code(at: Position) -> str:
            return f"{name}({', '.join('&' * (k in offsets) + bare(self.element(x, at)) for k, x in operands.items())})"

        rolled = all(map(self.rollable, operands.values()))
        if result is None:
            self.each(statement.shape, rolled, code)
        else:
            inline = instruction.pure and self.inlines(statement, result, list(operands.values()))
            self.assign(result, rolled, code, inline)
