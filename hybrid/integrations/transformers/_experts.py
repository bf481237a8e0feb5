"""Runs the experts of Hugging Face mixture-of-experts models on `ops.moe`."""

import inspect
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from hybrid import ops
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.subclasses import compile_time_constant, overrides_products
from hybrid._core.torch_internals import disable_dispatch_modes
from hybrid.quantized import QuantizedTensor

# The class of a module's `act_fn` -> our activation without a gate, and with one.
_ACTIVATIONS = {
    "SiLU": ("silu", "swiglu"),
    "SiLUActivation": ("silu", "swiglu"),
    "GELUTanh": ("gelu_tanh", "geglu"),
    "NewGELUActivation": ("gelu_tanh", "geglu"),
    "FastGELUActivation": ("gelu_tanh", "geglu"),
    "AccurateGELUActivation": ("gelu_tanh", "geglu"),
    "GELUActivation": ("gelu", None),
    "ReLU": ("relu", "reglu"),
    "ReLUSquaredActivation": ("relu_sq", None),
    "Sigmoid": (None, "glu"),
}
# Experts whose gate is swiglu_oai -> gate_interleave, and the attributes with its constants.
_CLAMPED_GATES = {
    "GptOssExperts": (1, "alpha", "limit"),
    "OpenAIPrivacyFilterExperts": (None, "alpha", "limit"),
    "MiniMaxM3VLExperts": (None, "swiglu_alpha", "swiglu_limit"),
}
_GATED = [name for name, activation in ACTIVATIONS.items() if name and activation.gated]


def register() -> None:
    """Adds ``experts_implementation="hybrid"`` to transformers. Calling it again does no harm."""
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("hybrid", _experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("hybrid", _experts_forward)


def _unsupported(experts: Any, what: str) -> ValueError:
    return ValueError(
        f'experts_implementation="hybrid" cannot run {type(experts).__name__}: hybrid has '
        f'nothing that matches {what}. Use experts_implementation="grouped_mm" for this model.'
    )


def _library_name(kind: type) -> str:
    """The name of a class of torch or transformers. Another class of that name may differ."""
    return kind.__name__ if kind.__module__.startswith(("torch.", "transformers.")) else ""


def _probed_gate(experts: Any, owner: type) -> str | None:
    """The gated activation that a module is seen to compute, on halves.

    All FP8 models share one class, whose gate follows settings that change between releases. They
    are read in each call, and the gate is tried once for each set of values.
    """
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    settings: list[tuple[str, Any]] = []
    for name in _names_in_gate(owner):
        value = getattr(experts, name, ...)
        if isinstance(value, (int, float)):  # which torch.compile may have made symbolic
            settings.append((name, guard_scalar(value)))
        elif value is None or isinstance(value, str):
            settings.append((name, value))
    return _gate_for(owner, type(experts.act_fn), tuple(settings))


@compile_time_constant
def _names_in_gate(owner: Any) -> tuple[str, ...]:
    return inspect.unwrap(owner._apply_gate).__code__.co_names


@compile_time_constant
def _gate_for(owner: Any, act_fn: type, settings: tuple[tuple[str, Any], ...]) -> str | None:
    return _try_gate(owner._apply_gate, act_fn, settings)


@cache
def _try_gate(gate: Any, act_fn: type, settings: tuple[tuple[str, Any], ...]) -> str | None:
    with disable_dispatch_modes():  # the values matter, also while a model is traced
        sizes = torch.logspace(-2, 5, 57, dtype=torch.float32, device="cpu")
        gate_up = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2)
        try:
            theirs = gate(SimpleNamespace(**dict(settings), act_fn=act_fn()), gate_up)
        except AttributeError:  # it depends on more than the settings
            return None
        return next((name for name in _GATED if _agrees(name, gate_up, theirs)), None)


def _agrees(activation: str, gate_up: torch.Tensor, theirs: torch.Tensor) -> bool:
    ours = ops.activation(gate_up, activation, backend="torch")
    allowed = 1e-5 * (ours.abs() + gate_up[:, 1:].abs())
    return bool(((ours - theirs).abs() <= allowed).all())


def _gating(experts: Any) -> tuple[str, int | None]:
    """The `activation` and `gate_interleave` of a module. What is not recognised is refused."""
    from transformers.integrations.moe import _default_apply_gate

    if experts.has_gate:
        if "_apply_gate" in experts.__dict__:
            raise _unsupported(experts, "its gate, which was replaced")
        # FSDP and parametrizations swap in a subclass, so look for the class that has the gate.
        owner: Any = next(kind for kind in type(experts).__mro__ if "_apply_gate" in vars(kind))
        if _library_name(owner) == "FP8Experts":
            fixed = _library_name(type(experts.act_fn)) in _ACTIVATIONS  # it has no parameters
            if fixed and (activation := _probed_gate(experts, owner)):
                return activation, None
            raise _unsupported(experts, "its gate")
        if clamped := _CLAMPED_GATES.get(_library_name(owner)):
            interleave, *attributes = clamped
            alpha, limit = (getattr(experts, attribute) for attribute in attributes)
            if alpha != 1.702 or limit != 7:
                raise _unsupported(experts, f"alpha={alpha} and limit={limit}, only 1.702 and 7")
            return "swiglu_oai", interleave
        if owner._apply_gate is not _default_apply_gate or not experts.is_concatenated:
            raise _unsupported(experts, "its gate")

    function = experts.act_fn
    kind = torch.nn.SiLU if function is torch.nn.functional.silu else type(function)
    plain, gated = _ACTIVATIONS.get(_library_name(kind), (None, None))
    activation = gated if experts.has_gate else plain
    if activation is None:
        raise _unsupported(experts, f"{'a gated ' if experts.has_gate else ''}{kind.__name__}")
    return activation, None


def _weight(experts: Any, name: str) -> torch.Tensor | QuantizedTensor:
    """A projection as `ops.moe` takes it, in the module's own memory."""
    weight = getattr(experts, name)
    if overrides_products(weight):  # checked here, since a transpose may strip the class
        raise _unsupported(experts, f"the products of {name}, a {type(weight).__name__}")
    if weight.element_size() > 1:
        return weight.mT if experts.is_transposed else weight
    scheme = (weight.dtype, tuple(experts.block_size or ()), experts.activation_scheme)
    if scheme != (torch.float8_e4m3fn, (128, 128), "dynamic"):
        raise _unsupported(experts, f"its dtype, block size and activation scheme, {scheme}")
    return QuantizedTensor(weight, getattr(experts, f"{name}_scale_inv").float(), "fp8_128x128")


def _experts_forward(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    activation, gate_interleave = _gating(experts)
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    w1, w2 = _weight(experts, up), _weight(experts, "down_proj")
    # Under transformers' expert parallelism, other ranks' choices have the id E, which moe skips.
    out = ops.moe(
        hidden_states,
        top_k_index,
        top_k_weights,
        w1,
        w2,
        activation=activation,
        gate_interleave=gate_interleave,
        b1=getattr(experts, f"{up}_bias") if experts.has_bias else None,
        b2=experts.down_proj_bias if experts.has_bias else None,
        activation_format="fp8_1x128" if isinstance(w1, QuantizedTensor) else None,
    )
    return out.to(hidden_states.dtype)  # they differ under autocast
