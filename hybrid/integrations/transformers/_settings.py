"""A module's settings: the constants that its code reads, as a tuple from which it can be rebuilt.

They are read in each call, so a change takes effect, and torch.compile guards on them. Modules with
equal settings share a trace and compiled code. A module is traced on a stand-in that has only its
settings, so what depends on anything else fails there.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from hybrid._core.subclasses import compile_time_constant

Settings = tuple[Any, ...]  # a tag, and then what `stand_in` needs for that tag
_FOREIGN = torch.zeros(
    (), device="cpu"
)  # for what is no constant: the tracer refuses any use of it


def settings(
    module: nn.Module, function: Any, special: Callable[[nn.Module], Settings | None] | None = None
) -> Settings:
    """Of what ``function(module, ...)`` reads. `special` may describe a submodule instead."""
    kind = own_class(type(module))
    (names, members), found = _names(kind, function), []
    own = names
    if is_compiling():  # `hasattr` makes it guard on a name's absence too
        own = tuple(name for name in names if hasattr(module, name))
    for source in (vars(module), module._parameters, module._buffers):
        found += [(name, _value(source[name], module, names)) for name in own if name in source]
    for name, child in module._modules.items():
        if child is not None and name != "parametrizations":
            found.append((name, (special and special(child)) or settings(child, None, special)))
    # The stand-in inherits these. They are here so that replacing one in the class is noticed.
    inherited = [_value(getattr(type(module), name), module, ()) for name in members]
    return "module", kind, tuple(found), *inherited


def _value(value: Any, owner: nn.Module, names: tuple[str, ...]) -> Settings:
    if isinstance(value, (int, float)):  # which torch.compile may have made symbolic
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return "constant", guard_scalar(value)
    if isinstance(value, partial) and not value.args:
        keywords = tuple((key, _value(v, owner, ())) for key, v in value.keywords.items())
        return "partial", value.func, keywords
    if isinstance(value, MethodType):
        return ("method", value.__func__) if value.__self__ is owner else ("unknown",)
    if value is None or isinstance(value, (str, FunctionType, BuiltinFunctionType)):
        return "constant", value
    if names and value is vars(owner).get("config"):
        known = [name for name in names if hasattr(value, name)]
        return "config", tuple((name, _value(getattr(value, name), owner, ())) for name in known)
    return ("unknown",)


@compile_time_constant
def own_class(kind: Any) -> Any:
    """Less the subclasses that `patch` and parametrizations add. PEFT adds one in every call."""
    kind = kind.__base__ if kind.__name__.startswith("Parametrized") else kind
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


def stand_in(described: Settings, owner: Any = None, **special: Callable[..., Any]) -> Any:
    """The object that has these settings. `special` builds those with other tags."""
    tag, *parts = described

    def build(items: Any, owner: Any) -> dict[str, Any]:
        return {name: stand_in(value, owner, **special) for name, value in items}

    if tag == "module":
        module = object.__new__(parts[0])
        nn.Module.__init__(module)
        for name, value in build(parts[1], module).items():
            (module._modules if isinstance(value, nn.Module) else vars(module))[name] = value
        return module
    if tag == "partial":
        return partial(parts[0], **{key: stand_in(value) for key, value in parts[1]})
    if tag == "unknown":
        return _FOREIGN
    if tag == "method":
        return MethodType(parts[0], owner)
    if tag == "config":
        return SimpleNamespace(**build(parts[0], owner))
    return parts[0] if tag == "constant" else special[tag](*parts)
