"""The entry points as torch.compile's front end, Dynamo, sees them: one node, which makes the call on fake tensors.

Dynamo cannot trace a NumPy function of our symbols. So each argument is copied out of Dynamo's variables, with all that
its functions refer to. Those values are read through Dynamo, which guards them, and compiles anew if one changes.
"""

import dis
import enum
import functools
import inspect
import operator
import types
from typing import Any

import attrs
import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.variables.base import AttributeMutationNew

from ...calling.fingerprint import from_library, is_users
from ...lang.arguments import rebuilt
from ...taping.calls import Hole

_templates: list[Any] = []  # an entry point and its arguments, with holes for the tensors


@attrs.frozen
class _Made:
    """An object that was made in the compiled function, where its own constructor could not run."""

    cls: type
    arguments: dict[str, Any]


def traced(entry: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    found: list[Any] = []
    call = entry, args, options  # noqa: F841
    comptime(_take_apart)
    return _reentered(*found)


def _take_apart(context: Any) -> None:
    """It runs while Dynamo traces `traced`, and fills `found` with a template's number and the tensors."""
    call, found = (context.get_local(x)._i_will_not_complain_if_bc_breaks_VariableTracker() for x in ("call", "found"))
    copier, known = _Copier(context._i_will_not_complain_if_bc_breaks_InstructionTranslator()), -1
    while known < (known := len(copier.names)):  # a function may read an attribute of what was copied before it
        copier = _Copier(copier.tracer, copier.names)
        template = copier.copy(call)
    _templates.append(template)
    found.items.extend([variables.ConstantVariable.create(len(_templates) - 1), *copier.tensors])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _reentered(number: int, *tensors: Any) -> Any:
    def filled(x: Any) -> Any:
        if type(x) is Hole:
            return tensors[x.number]
        if type(x) is _Made:
            return x.cls(**filled(x.arguments))
        if type(x) in (tuple, list, dict):
            return type(x)(map(filled, x.items() if type(x) is dict else x))
        fields = attrs.asdict(x, recurse=False) if attrs.has(type(x)) else None
        return x if fields is None else rebuilt(x, **filled(fields))

    entry, args, options = filled(_templates[number])
    return entry(*args, **options)


@attrs.define
class _Copier:
    tracer: Any
    names: set[str] = attrs.Factory(set)  # that any function copied so far might read as an attribute
    tensors: list[Any] = attrs.Factory(list)
    _copies: dict[int, tuple[Any, Any]] = attrs.Factory(dict)
    _depth: int = 0  # of the functions that have captured what is being copied

    def _built_in(self, function: Any, *args: Any) -> Any:
        values = [variables.ConstantVariable.create(x) if isinstance(x, str) else x for x in args]
        return variables.VariableTracker.build(self.tracer, function).call_function(self.tracer, values, {}).realize()

    def _attribute(self, x: Any, name: str) -> Any:
        if isinstance(x, variables.UserDefinedClassVariable) and x.source:  # which PyTorch 2.11 would not guard
            return self.copy(
                variables.VariableTracker.build(self.tracer, getattr(x.value, name), AttrSource(x.source, name))
            )
        return self.copy(self._built_in(getattr, x, name))

    def _items(self, x: Any) -> list[Any]:
        return list(self._built_in(tuple, x).items)

    def copy(self, x: Any) -> Any:
        x = x.realize()
        if isinstance(x, variables.NumpyNdarrayVariable):
            return _numpy_scalar(x)
        if isinstance(x, variables.TensorVariable) and self._depth:  # a function may use its shape, but not its values
            return torch.empty(self._attribute(x, "shape"), dtype=self._attribute(x, "dtype"), device="meta")
        if isinstance(x, variables.TensorVariable):
            self.tensors.append(x)
            return Hole(len(self.tensors) - 1)
        if isinstance(x, variables.SymNodeVariable):
            return x.evaluate_expr()
        if isinstance(x, variables.UserMethodVariable):
            return types.MethodType(self._function(x), self.copy(x.obj))
        if isinstance(x, variables.NestedUserFunctionVariable | variables.UserFunctionVariable):
            return self._function(x)
        if isinstance(x, variables.FunctoolsPartialVariable):
            keywords = {name: self.copy(value) for name, value in x.keywords.items()}
            return functools.partial(self.copy(x.func), *map(self.copy, x.args), **keywords)
        if issubclass(kind := x.python_type(), dict):
            return {self.copy(key): self.copy(self._built_in(operator.getitem, x, key)) for key in self._items(x)}
        if issubclass(kind, tuple | list):
            return getattr(kind, "_make", kind)(list(map(self.copy, self._items(x))))
        if kind is types.MethodType:
            return types.MethodType(self._attribute(x, "__func__"), self._attribute(x, "__self__"))
        value = x.value if hasattr(x, "value") else x.as_python_constant()
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        return self._record(x, value) if attrs.has(type(value)) else self._object(x, value)

    def _record(self, x: Any, value: Any) -> Any:
        self._guard_methods(type(value))
        fields = attrs.fields(type(value))
        if type(x.mutation_type) is not AttributeMutationNew:
            return rebuilt(value, **{y.name: self._attribute(x, y.name) for y in fields})
        stored = self.tracer.output.side_effects.store_attr_mutations.get(x, {})
        return _Made(type(value), {y.alias: self.copy(stored[y.name]) for y in fields if y.name in stored})

    def _object(self, x: Any, value: Any) -> Any:
        """An instance gets just the attributes that might be read, so that a module's weights are not kept.

        Anything else stays itself, and those attributes are only guarded.
        """
        cls = value if isinstance(value, type) else type(value)
        home = value.__name__ if cls is types.ModuleType else cls.__module__
        is_theirs = from_library(home) or (home.startswith("torch") and not isinstance(value, torch.nn.Module))
        if (is_theirs and cls is not types.SimpleNamespace) or issubclass(cls, enum.Enum):
            return value
        is_copied = cls is not value and cls.__new__ is object.__new__ and hasattr(value, "__dict__")
        copy = self._copies.setdefault(id(value), (value, object.__new__(cls) if is_copied else value))[1]
        if isinstance(copy, torch.nn.Module):
            torch.nn.Module.__init__(copy)
        self._guard_methods(cls)
        self._depth += 1
        for name in sorted(self.names):
            is_method = hasattr(inspect.getattr_static(cls, name, None), "__get__")
            if not is_method and self._built_in(hasattr, x, name).as_python_constant():
                (vars(copy) if is_copied else {})[name] = self._attribute(x, name)
        self._depth -= 1
        return copy

    def _guard_methods(self, cls: type) -> None:
        """Those that might be called, by name or by an operator."""
        names = self.names | ({"forward"} if issubclass(cls, torch.nn.Module) else set())
        for base in (base for base in cls.__mro__ if not from_library(base.__module__) and base is not torch.nn.Module):
            for name, member in vars(base).items():
                member = getattr(member, "fget", getattr(member, "__func__", member))
                is_used = name in names or attrs.has(cls) or (name.startswith("__") and name != "__init__")
                if is_used and isinstance(member, types.FunctionType) and is_users(member):
                    self._globals(member.__code__, member.__globals__)

    def _globals(self, code: types.CodeType, scope: dict[str, Any]) -> dict[str, Any]:
        self.names.update(_names(code))
        source, found = GlobalSource(self.tracer.output.install_global_by_id("___flexgemm_scope", scope)), {}
        self._depth += 1
        for name in sorted(scope.keys() & _globals_read(code)):
            variable = variables.VariableTracker.build(self.tracer, scope[name], DictGetItemSource(source, name))
            found[name] = self.copy(variable)
        self._depth -= 1
        return found

    def _function(self, x: Any) -> Any:
        is_nested, code, scope = isinstance(x, variables.NestedUserFunctionVariable), x.get_code(), x.get_globals()
        if not is_nested and from_library(scope.get("__name__")):
            return x.fn
        if (key := id(x if is_nested else x.fn)) in self._copies:
            return self._copies[key][1]
        cells = tuple(types.CellType() for _ in code.co_freevars)
        copy = self._copies.setdefault(key, (x, types.FunctionType(code, {"__name__": "traced"}, closure=cells)))[1]
        copy.__globals__.update(self._globals(code, scope))
        if is_nested:
            contents = (self.tracer.output.side_effects.load_cell(cell) for cell in (x.closure.items if cells else ()))
            defaults = (y and self.copy(y) for y in (x.defaults, x.kwdefaults))
        else:
            own = self._built_in(getattr, x, "__func__") if isinstance(x, variables.UserMethodVariable) else x
            held = self._items(self._built_in(getattr, own, "__closure__")) if cells else ()
            contents = (self._built_in(getattr, cell, "cell_contents") for cell in held)
            defaults = (self._attribute(own, name) for name in ("__defaults__", "__kwdefaults__"))
        self._depth += 1
        copy.__defaults__, copy.__kwdefaults__ = defaults
        for cell, content in zip(cells, contents, strict=True):
            cell.cell_contents = self.copy(content)
        self._depth -= 1
        return copy


def _numpy_scalar(x: Any) -> Any:
    """Dynamo takes it for an input of the graph, whose value it does not guard."""
    argument = x.as_proxy().node.meta.get("grapharg")
    if argument is None or argument.example.ndim:
        raise TypeError("under torch.compile, arrays must be tensors, and NumPy's scalars must be made outside")
    install_guard(argument.source.base.make_guard(GuardBuilder.EQUALS_MATCH))
    return np.asarray(argument.example.item(), str(argument.example.dtype).removeprefix("torch."))[()]


def _globals_read(code: types.CodeType) -> set[str]:
    own = {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_read(x) for x in code.co_consts if isinstance(x, types.CodeType)))


def _names(code: types.CodeType) -> set[str]:
    """Strings count too, for `getattr`."""
    strings = (x for x in code.co_consts if isinstance(x, str) and x.isidentifier())
    return {*code.co_names, *strings}.union(*(_names(x) for x in code.co_consts if isinstance(x, types.CodeType)))
