"""An instruction as a C++ function round its inline PTX."""

import re

import numpy as np

from ...lang import ir
from ...lang.dtypes import DType, boolean, f32, f64
from ...lang.isa.memory import shared_base
from .expressions import TYPES, identifier

_PLACEHOLDER = re.compile(r"\$(\w+)(?:\[(\d+)\])?")


def returned(instruction: ir.Instruction) -> str | None:
    """The port that the function returns, if it has just one result and that is a single value."""
    written = [key for key, port in instruction.ports.items() if port.writes]
    port = instruction.ports[written[0]] if len(written) == 1 else None
    return written[0] if port and not port.reads and not port.length else None


def _constraint(dtype: DType) -> str:
    return {f32: "f", f64: "d"}.get(dtype) or {1: "r", 2: "h", 4: "r", 8: "l"}[dtype.itemsize]


def definition(instruction: ir.Instruction, name: str, offsets: dict[str, np.ndarray]) -> str:
    """A vector port is passed as a pointer to its first element; `offsets` says where the others lie from there."""
    result = returned(instruction)
    if instruction is shared_base.instruction:
        return f"DEVICE int {name}() {{ return __cvta_generic_to_shared(shared_memory); }}"
    local = {key: f"{identifier(key)}_{at}" for at, key in enumerate(instruction.ports)}
    parameters: list[str] = []
    bound: dict[bool, list[str]] = {True: [], False: []}  # outputs, inputs
    slots: dict[str, list[str]] = {}
    predicates = ""
    for key, port in sorted(instruction.ports.items(), key=lambda item: not item[1].writes):
        elements = [f"{local[key]}[{offset}]" for offset in offsets[key]] if port.length else [local[key]]
        first = len(bound[True]) + len(bound[False])
        slots[key] = [f"%{first + n}" for n in range(len(elements))]
        if port.dtype == boolean:
            predicates += f".reg .pred {local[key]}; setp.ne.b32 {local[key]}, %{first}, 0; "
            slots[key], elements = [local[key]], [f"int({local[key]})"]
        mode = "" if not port.writes else "+" if port.reads else "="
        bound[port.writes] += [f'"{mode}{_constraint(port.dtype)}"({element})' for element in elements]
    for key, port in instruction.ports.items():
        if key != result:
            passing = "*" if port.length else "&" if port.writes else ""
            constant = "const " * (passing == "*" and not port.writes)
            parameters.append(f"{constant}{TYPES[port.dtype]}{passing} {local[key]}")

    def fill(match: re.Match[str]) -> str:
        names = slots[match[1]]
        return (
            names[int(match[2] or 0)]
            if match[2] or not instruction.ports[match[1]].length
            else "{" + ", ".join(names) + "}"
        )

    ptx = _PLACEHOLDER.sub(fill, instruction.ptx.replace("%", "%%"))
    ptx = f"{{ {predicates}{ptx} }}" if predicates else ptx
    clobbers = "" if instruction.pure else ' : "memory"'
    outputs, inputs = ", ".join(bound[True]), ", ".join(bound[False])
    statement = f'asm{" volatile" * (not instruction.pure)}("{ptx}" : {outputs} : {inputs}{clobbers});'
    returns = TYPES[instruction.ports[result].dtype] if result else "void"
    lines = [f"{returns} {local[result]};", statement, f"return {local[result]};"] if result else [statement]
    return f"DEVICE {returns} {name}({', '.join(parameters)}) {{\n" + "".join(f"  {line}\n" for line in lines) + "}"
