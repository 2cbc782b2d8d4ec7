"""The entry points as torch.compile's front end, Dynamo, sees them: one node, which makes the call on fake tensors.

Dynamo cannot trace a NumPy function of our symbols. So each argument is copied out of Dynamo's variables, with all that
its functions refer to. Those values are read through Dynamo, which guards them, and compiles anew if one changes.
"""

import functools
import types
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.source import DictGetItemSource, GlobalSource
from torch._dynamo.variables.base import AttributeMutationNew

from ...calling.fingerprint import from_library, globals_read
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

    def _built_in(self, function: Any, *args: Any) -> Any:
        values = [variables.ConstantVariable.create(x) if isinstance(x, str) else x for x in args]
        return variables.VariableTracker.build(self.tracer, function).call_function(self.tracer, values, {}).realize()

    def _attribute(self, x: Any, name: str) -> Any:
        return self.copy(self._built_in(getattr, x, name))

    def _items(self, x: Any) -> list[Any]:
        return list(self._built_in(tuple, x).items)

    def copy(self, x: Any) -> Any:
        x = x.realize()
        if isinstance(x, variables.NumpyNdarrayVariable):
            raise TypeError("under torch.compile, arrays must be tensors, and scalars Python's or tensors")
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
        if isinstance(x, variables.ConstDictVariable) and x.python_type() is dict:
            return {self.copy(key): self.copy(x.getitem_const(self.tracer, key)) for key in self._items(x)}
        if isinstance(x, variables.TupleVariable | variables.ListVariable) and x.python_type() in (tuple, list):
            return x.python_type()(map(self.copy, self._items(x)))
        value = x.value if hasattr(x, "value") else x.as_python_constant()
        if attrs.has(type(value)):
            self._guard_methods(type(value))
            if type(x.mutation_type) is not AttributeMutationNew:
                return rebuilt(value, **{y.name: self._attribute(x, y.name) for y in attrs.fields(type(value))})
            stored = self.tracer.output.side_effects.store_attr_mutations.get(x, {})
            return _Made(
                type(value), {y.alias: self.copy(stored[y.name]) for y in attrs.fields(type(value)) if y.name in stored}
            )
        module = value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
        is_plain = hasattr(value, "__dict__") and not isinstance(value, type | torch.Stream)
        return self._object(x, value) if is_plain and not from_library(module) else value

    def _object(self, x: Any, value: Any) -> Any:
        """Just the attributes that might be read, so that a module's weights are not kept."""
        if id(value) not in self._copies:
            copy = self._copies.setdefault(id(value), (value, _Namespace()))[1]
            is_function = callable(value) and not isinstance(value, torch.nn.Module)
            for name in sorted(self.names | {"__call__"} if is_function else self.names):
                if self._built_in(hasattr, x, name).as_python_constant():
                    setattr(copy, name, self._attribute(x, name))
        return self._copies[id(value)][1]

    def _guard_methods(self, cls: type) -> None:
        for base in (base for base in cls.__mro__ if not from_library(base.__module__)):
            for member in vars(base).values():
                if isinstance(member, types.FunctionType) and not member.__code__.co_filename.startswith("<attrs"):
                    dict(self._globals(member.__code__, member.__globals__))

    def _globals(self, code: types.CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        self.names.update(_names(code))
        source = GlobalSource(self.tracer.output.install_global_by_id("___flexgemm_scope", scope))
        for name in (name for name in globals_read(code) if name in scope):
            yield (
                name,
                self.copy(variables.VariableTracker.build(self.tracer, scope[name], DictGetItemSource(source, name))),
            )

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
        copy.__defaults__, copy.__kwdefaults__ = defaults
        for cell, content in zip(cells, contents, strict=True):
            cell.cell_contents = self.copy(content)
        return copy


class _Namespace:
    def __call__(self, *args: Any, **options: Any) -> Any:
        return vars(self)["__call__"](*args, **options)


def _names(code: types.CodeType) -> set[str]:
    return {*code.co_names}.union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))
