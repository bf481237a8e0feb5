"""A module's settings: the constants that its code reads, as a tuple from which it can be rebuilt.

They are read in each call, so a change takes effect, and torch.compile guards on them. Modules with
equal settings share a trace and compiled code. A module is traced on a stand-in that has only its
settings, and that raises `ValueError` if the code reads anything else, or sets anything.
"""

from collections.abc import Callable, Collection
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from hybrid._core.subclasses import compile_time_constant

Settings = tuple[Any, ...]  # a tag, and then what `stand_in` needs for that tag
_CONSTANTS = (int, float, str, type(None), FunctionType, BuiltinFunctionType)


def settings(
    module: nn.Module, function: Any, special: Callable[[nn.Module], Settings | None] | None = None
) -> Settings:
    """Of what ``function(module, ...)`` reads. `special` may describe a child instead."""
    kind = own_class(type(module))
    (names, members), found = _names(kind, function), []
    own = names
    if is_compiling():  # `hasattr` makes it guard on a name's absence too
        own = tuple(name for name in names if hasattr(module, name))
    tensors: list[Any] = [each for each in (module._parameters, module._buffers) if each]
    for source in (vars(module), *tensors):
        found += [(name, _value(source[name], module, names)) for name in own if name in source]
    for name, child in module._modules.items():
        if name == "parametrizations":
            computed = child._modules  # type: ignore[union-attr]
            found += [(key, ("unknown", "parametrization")) for key in computed if key in names]
        elif child is None:
            found.append((name, ("constant", None)))
        else:
            found.append((name, (special and special(child)) or settings(child, None)))
    # The stand-in inherits these. They are here so that replacing one in the class is noticed.
    inherited = [_value(getattr(type(module), name), module, ()) for name in members]
    return "module", kind, tuple(found), names, *inherited


def _value(value: Any, owner: nn.Module, names: tuple[str, ...]) -> Settings:
    if isinstance(value, (int, float)):  # which torch.compile may have made symbolic
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return "constant", guard_scalar(value)
    if isinstance(value, _CONSTANTS):
        return "constant", value
    if isinstance(value, partial) and not value.args:
        keywords = tuple((key, _value(v, owner, ())) for key, v in value.keywords.items())
        return "partial", _value(value.func, owner, ()), keywords
    if isinstance(value, MethodType) and value.__self__ is owner:
        return "method", value.__func__
    if names and value is vars(owner).get("config"):
        fields = [(name, _field(value, name, owner)) for name in names]
        return "config", tuple(field for field in fields if field[1] is not None), names
    return "unknown", type(value).__name__


def _field(config: Any, name: str, owner: nn.Module) -> Settings | None:
    try:
        return _value(getattr(config, name), owner, ()) if hasattr(config, name) else None
    except Exception:  # transformers refuses to read a field that differs between layers
        return "unknown", "field that cannot be read"


@compile_time_constant
def own_class(kind: Any) -> Any:
    """Less the subclasses that `patch` and parametrizations add. PEFT adds one in every call."""
    if kind is nn.Linear:  # saves host time
        return kind
    if kind.__name__ == f"Parametrized{kind.__base__.__name__}" and "forward" not in vars(kind):
        kind = kind.__base__
    return getattr(kind, "_unpatched", kind)


@compile_time_constant
def _names(kind: Any, function: Any) -> Any:
    return _find_names(kind, function or kind.forward)


@lru_cache(1024)
def _find_names(kind: Any, function: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names in a function and in the methods that it names, and those that the class has."""
    bases = [vars(base) for base in kind.__mro__ if base not in nn.Module.__mro__]
    names = {"forward": None} if function is kind.forward else {}
    pending = [function]
    while pending:
        found = pending.pop()
        if isinstance(found, property):
            pending.append(found.fget)
        elif isinstance(found, FunctionType):
            pending += found.__code__, getattr(found, "__wrapped__", None)
        elif isinstance(found, CodeType):
            strings = (c for c in found.co_consts if isinstance(c, str) and c.isidentifier())
            new = [name for name in (*found.co_names, *strings) if name not in names]
            names |= dict.fromkeys(new)
            pending += found.co_consts
            pending += [base.get(name) for base in bases for name in new]
    names.pop("_modules", None)
    return tuple(names), tuple(name for name in names if any(name in base for base in bases))


class _Unknown(NamedTuple):
    """In place of a value that is no constant."""

    what: str


_MODULE_INTERNALS = {*dir(nn.Module), *vars(nn.Module())} - {"training"}
_Config = type("config", (), {})


class _StandIn:
    """Errors are not `AttributeError`, which `hasattr` and `getattr` with a default would hide."""

    def __getattribute__(self, name: str) -> Any:
        members = object.__getattribute__(self, "__dict__")
        if name not in _MODULE_INTERNALS and name not in members["_readable"]:
            raise ValueError(f"{type(self).__name__}.{name} is read from outside its class")
        if isinstance(value := object.__getattribute__(self, name), _Unknown):
            raise ValueError(
                f"{type(self).__name__}.{name} is a {value.what}; expected a number or a function"
            )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise ValueError(f"it sets {type(self).__name__}.{name}")


@lru_cache(1024)
def _stand_in_class(kind: Any) -> type:
    members = {}
    if issubclass(kind, nn.Module) and kind.__call__ is nn.Module.__call__:  # skips global hooks
        members["__call__"] = lambda self, *args, **kwargs: self.forward(*args, **kwargs)
    return type(kind.__name__, (_StandIn, kind), members)


def blank(kind: Any, readable: Collection[str]) -> Any:
    """A stand-in with no attributes yet. Those in `readable` that it never gets are absent."""
    instance: Any = object.__new__(_stand_in_class(kind))
    if issubclass(kind, nn.Module):
        vars(instance).update(vars(nn.Module()))
    vars(instance)["_readable"] = set(readable)
    return instance


def _holds_state(function: Any) -> bool:
    """Whether a closure or a default argument holds an object that may change unnoticed."""
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return not all(isinstance(value, (*_CONSTANTS, type, ModuleType)) for value in held)


def stand_in(described: Settings, owner: Any = None, **special: Callable[..., Any]) -> Any:
    """The object that has these settings. `special` builds those with other tags."""
    tag, *parts = described
    if tag in ("module", "config"):
        items, names = parts[1:3] if tag == "module" else parts
        instance = blank(parts[0] if tag == "module" else _Config, [*names, *dict(items)])
        for name, item in items:
            value = stand_in(item, instance if tag == "module" else owner, **special)
            (instance._modules if isinstance(value, nn.Module) else vars(instance))[name] = value
        return instance
    if tag == "partial":
        function = stand_in(parts[0], owner)
        keywords = {key: stand_in(item, owner) for key, item in parts[1]}
        unknown = [v for v in (function, *keywords.values()) if isinstance(v, _Unknown)]
        return (
            _Unknown(f"partial of a {unknown[0].what}")
            if unknown
            else partial(function, **keywords)
        )
    if tag == "unknown":
        return _Unknown(*parts)
    if tag == "method":
        return MethodType(parts[0], owner)
    if tag == "constant":
        stateful = isinstance(parts[0], FunctionType) and _holds_state(parts[0])
        return _Unknown("function that captures an object") if stateful else parts[0]
    return special[tag](*parts)
