"""Runs the experts of Hugging Face mixture-of-experts models on `ops.moe`.

hybrid.integrations.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="hybrid")
"""

from typing import Any

import torch

from .. import ops

__all__ = ["register"]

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
# Gates that compute swiglu_oai -> gate_interleave, and the attributes that hold its two constants.
_CLAMPED_GATES = {
    "GptOssExperts._apply_gate": (1, "alpha", "limit"),
    "OpenAIPrivacyFilterExperts._apply_gate": (None, "alpha", "limit"),
    "MiniMaxM3VLExperts._apply_gate": (None, "swiglu_alpha", "swiglu_limit"),
}


def register() -> None:
    """Adds ``experts_implementation="hybrid"`` to transformers. Calling it again does no harm."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("hybrid", _experts_forward)


def _unsupported(experts: Any, what: str) -> ValueError:
    return ValueError(
        f'experts_implementation="hybrid" cannot run {type(experts).__name__}: hybrid has no '
        f'activation that matches {what}. Use experts_implementation="grouped_mm" for this model.'
    )


def _gating(experts: Any) -> tuple[str, int | None]:
    """The `activation` and `gate_interleave` of a module. What is not recognised is refused."""
    if experts.has_gate:
        gate = getattr(experts._apply_gate, "__func__", experts._apply_gate)
        name = getattr(gate, "__qualname__", "_apply_gate")
        known = gate.__module__.startswith("transformers.")
        if known and name in _CLAMPED_GATES:
            interleave, *attributes = _CLAMPED_GATES[name]
            alpha, limit = (getattr(experts, attribute) for attribute in attributes)
            if alpha != 1.702 or limit != 7:
                raise _unsupported(experts, f"alpha={alpha} and limit={limit}, only 1.702 and 7")
            return "swiglu_oai", interleave
        if not (known and name == "_default_apply_gate" and experts.is_concatenated):
            raise _unsupported(experts, f"its gate, {name}")

    function = experts.act_fn
    kind = torch.nn.SiLU if function is torch.nn.functional.silu else type(function)
    activation = None
    if kind.__module__.startswith(("torch.", "transformers.")) and kind.__name__ in _ACTIVATIONS:
        activation = _ACTIVATIONS[kind.__name__][experts.has_gate]
    if activation is None:
        raise _unsupported(experts, f"{'a gated ' if experts.has_gate else ''}{kind.__name__}")
    return activation, None


def _experts_forward(
    experts: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    activation, gate_interleave = _gating(experts)
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    w1, w2 = getattr(experts, up), experts.down_proj
    if experts.is_transposed:
        w1, w2 = w1.mT, w2.mT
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
    )
    return out.to(hidden_states.dtype)  # they differ under autocast
