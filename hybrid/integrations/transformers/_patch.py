"""`patch`: gives modules a subclass whose forward runs on hybrid."""

import inspect
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

from tabulate import tabulate
from torch import nn
from torch.compiler import is_compiling
from torch.nn.utils.parametrize import is_parametrized

from hybrid._core.formats import check_blocks
from hybrid._core.recipes import RECIPES, check_recipe

from ._experts import in_registry, plan_experts, run_experts
from ._mlp import hook_refusal, plan_linear, plan_mlp, run_linear, run_mlp, weight_layout
from ._other_experts import OTHER_EXPERTS
from ._settings import own_class

SMALLEST_LINEAR = 128  # features, in and out: one block of scales
_LOOKS_MOVABLE = re.compile(r"(MLP|Mlp|FeedForward|FFN|ActDense|Experts)$")
_NEEDS_OWN_MODULE = (
    "An MLP must be a module of its own, with both projections and the activation in its forward. "
    "Those of OPT, BART and BERT are not"
)
_KEPT_PRECISE = {
    "it is a router": re.compile(r"router|(^|\.)gate(\.|$)", re.IGNORECASE),
    "it is the LM head": re.compile(r"lm_head"),
    "it is an adapter": re.compile(r"lora_"),
}


class _Adapter(NamedTuple):
    """`plan` gives the op's keywords or a refusal, and `run` takes them and forward's arguments."""

    op: str
    plan: Callable[[Any], Any]
    run: Callable[..., Any]
    parameters: tuple[str, ...]  # the required ones of the module's own forward
    calls_children: bool = False


class _Patched:
    """Each call checks the module afresh, since adapters and hooks may come after `patch`."""

    _unpatched: ClassVar[type]
    _adapter: ClassVar[_Adapter]
    _recipe: str | None = None
    _moved = True  # until a later `patch` leaves it

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        adapter = self._adapter
        if self._moved:
            inputs, names = args, adapter.parameters
            if kwargs:
                inputs += tuple([kwargs[name] for name in names[len(args) :] if name in kwargs])
            usual = len(inputs) == len(names) == len(args) + len(kwargs)
            plan = _plan(adapter, self, self._recipe) if usual else "it is given further arguments"
            if not isinstance(plan, str):
                return adapter.run(self, plan, *inputs)
            if not is_compiling():
                message = f"{type(self).__name__} runs its own code, and not hybrid's: {plan}"
                warnings.warn(message, stacklevel=1)
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _new_patched, (self._unpatched,), self.__getstate__()


def _plan(adapter: _Adapter, module: Any, recipe: str | None) -> Any:
    for name, child in () if adapter.calls_children else module._modules.items():
        if child is not None and (refusal := hook_refusal(name, child)):
            return refusal
    plan = adapter.plan(module)
    if recipe is None or isinstance(plan, str) or "activation_format" in plan:
        return plan
    return _with_recipe(plan, recipe)


def _with_recipe(plan: dict[str, Any], recipe: str) -> Any:
    format = RECIPES[recipe].weights
    if not format.partial_blocks:
        first = plan.get("w1", plan.get("weight"))
        weights = [first[0] if isinstance(first, tuple) else first, plan.get("w2")]
        try:
            for size in [size for w in weights if w is not None for size in w.shape[-2:]]:
                check_blocks("a weight", size, format)
        except ValueError as error:
            return str(error)
    return plan | {"recipe": recipe}


def _new_patched(kind: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_patched_class(kind))


@cache
def _patched_class(kind: type) -> type:
    members = {"_unpatched": kind, "_adapter": _adapter(kind), "__module__": __name__}
    return type(kind.__name__, (_Patched, kind), members)


@cache
def _adapter(kind: Any) -> _Adapter | None:
    forward = getattr(kind, "forward", None)
    if not inspect.isfunction(forward):  # TorchScript's
        return None
    _, *rest = inspect.signature(forward).parameters.values()
    named = (p for p in rest if p.kind is p.POSITIONAL_OR_KEYWORD)
    if in_registry(kind):
        return _Adapter("moe", plan_experts, run_experts, tuple(p.name for p in named)[:3])
    required = tuple(p.name for p in named if p.default is p.empty)
    if forward.__module__.startswith("transformers.") and forward.__qualname__ in OTHER_EXPERTS:
        whole_block = forward.__qualname__.startswith("Llama4")
        return _Adapter("moe", *OTHER_EXPERTS[forward.__qualname__], required, whole_block)
    if weight_layout(kind):
        return _Adapter("linear", plan_linear, run_linear, required)
    return _Adapter("mlp", plan_mlp, run_mlp, required) if len(required) == 1 else None


@dataclass
class Report:
    """By a module's name: the op that each moved one runs on, and why each other one was left."""

    moved: dict[str, str]
    left: dict[str, str]

    def __repr__(self) -> str:
        rows = []
        for runs_on, modules in (("hybrid", self.moved), ("its own code", self.left)):
            alike = sorted((re.sub(r"\b\d+\b", "*", name), note) for name, note in modules.items())
            rows += [(name, len([*g]), runs_on, note) for (name, note), g in groupby(alike)]
        return tabulate(rows, headers=["modules", "count", "runs on", "how, or why"])


def _unknown_forward(kind: Any) -> str:
    if kind.__name__.endswith("Experts") or not inspect.isfunction(getattr(kind, "forward", None)):
        return "hybrid does not know its layout"
    _, *names = inspect.signature(kind.forward).parameters
    return f"its forward takes ({', '.join(names)}); expected one tensor"


def _precision_refusal(name: str, module: Any, parent: Any, heads: set[Any]) -> str | None:
    """Why a linear layer or an MLP must not get a recipe."""
    if not heads.isdisjoint(module.modules()):
        return "it is the LM head"
    for reason, pattern in _KEPT_PRECISE.items():
        if any(map(pattern.search, (name, type(module).__name__, type(parent).__name__))):
            return reason
    return None


def _linear_refusal(module: Any, parent: Any) -> str | None:
    if isinstance(parent, nn.MultiheadAttention):
        return "MultiheadAttention reads its weight and never calls it"
    return "it is small" if min(module.weight.shape) < SMALLEST_LINEAR else None


def _output_layers(model: nn.Module) -> set[nn.Module]:
    """The LM heads, and what adapters have wrapped in them."""
    owners: list[Any] = [m for m in model.modules() if hasattr(type(m), "get_output_embeddings")]
    heads = [owner.get_output_embeddings() for owner in owners]
    return {part for head in heads if isinstance(head, nn.Module) for part in head.modules()}


def patch(model: nn.Module, recipe: str | None = None) -> Report:
    """Moves a model's experts and MLPs onto hybrid's layers, in place.

    Parameters keep their identity and names. A module that does more than those layers can, say
    through an adapter or a hook, keeps its own code.

    Args:
        recipe: as in `ops.linear`. The other large linear layers then move too, but not routers or
            the LM head.

    Returns:
        What was moved and what was left. It prints as a table.

    Raises:
        ValueError: if nothing can be moved.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model has type {type(model).__name__}; expected a torch.nn.Module")
    if recipe is not None:
        check_recipe(recipe)
    modules: dict[str, Any] = dict(model.named_modules())
    heads = _output_layers(model) if recipe else set()
    report, chosen = Report({}, {}), set()
    for name, module in modules.items():
        kind, label = own_class(type(module)), name or type(module).__name__
        adapter, above = _adapter(kind), name.rpartition(".")[0]
        op = adapter.op if adapter else "mlp"
        if op == "linear" and not recipe:
            continue
        plan: Any
        if "forward" in vars(module):
            plan = "its forward was replaced"
        elif adapter is None:
            plan = _unknown_forward(kind)
        else:
            plan = _plan(adapter, module, recipe)
            if op == "linear":
                plan = _linear_refusal(module, modules[above]) or plan
            if op == "linear" or (op == "mlp" and recipe and not isinstance(plan, str)):
                plan = _precision_refusal(name, module, modules[above], heads) or plan
        # Such a part has no row. It is patched in case the whole later has to run its own code.
        is_part = op == "linear" or kind.__name__.endswith("Experts")
        is_part &= (above or type(model).__name__) in report.moved
        if not isinstance(plan, str):
            chosen.add(module)
            if not is_part:
                report.moved[label] = f"ops.{op}" + f", recipe={recipe!r}" * ("recipe" in plan)
        elif not is_part and (op != "mlp" or _LOOKS_MOVABLE.search(kind.__name__)):
            report.left[label] = plan
    for name, how in report.moved.items():
        if not how.startswith("ops.linear"):  # its parent is a block, such as an MoE layer
            report.left.pop(name.rpartition(".")[0], None)
    if not chosen:
        details = f":\n{report}" if report.left else f". {_NEEDS_OWN_MODULE}"
        raise ValueError(f"model has no experts or MLP that hybrid can run{details}")

    for module in chosen:
        if isinstance(module, _Patched):
            continue
        patched = _patched_class(own_class(type(module)))
        if is_parametrized(module):  # that class must stay the outermost, and copies share it
            patched = type(type(module).__name__, (patched,), dict(vars(type(module))))
        module.__class__ = patched
    for module in modules.values():
        if isinstance(module, _Patched):
            module._recipe, module._moved = recipe, module in chosen
    return report
