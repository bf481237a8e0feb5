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
# Experts whose gate is swiglu_oai -> gate_interleave, and the attributes with its constants.
_CLAMPED_GATES = {
    "GptOssExperts": (1, "alpha", "limit"),
    "OpenAIPrivacyFilterExperts": (None, "alpha", "limit"),
    "MiniMaxM3VLExperts": (None, "swiglu_alpha", "swiglu_limit"),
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


def _library_name(kind: type) -> str:
    """The name of a class of torch or transformers. Another class of that name may differ."""
    return kind.__name__ if kind.__module__.startswith(("torch.", "transformers.")) else ""


def _gating(experts: Any) -> tuple[str, int | None]:
    """The `activation` and `gate_interleave` of a module. What is not recognised is refused."""
    from transformers.integrations.moe import _default_apply_gate

    if experts.has_gate:
        if "_apply_gate" in experts.__dict__:
            raise _unsupported(experts, "its gate, which was replaced")
        if clamped := _CLAMPED_GATES.get(_library_name(type(experts))):
            interleave, *attributes = clamped
            alpha, limit = (getattr(experts, attribute) for attribute in attributes)
            if alpha != 1.702 or limit != 7:
                raise _unsupported(experts, f"alpha={alpha} and limit={limit}, only 1.702 and 7")
            return "swiglu_oai", interleave
        if type(experts)._apply_gate is not _default_apply_gate or not experts.is_concatenated:
            raise _unsupported(experts, "its gate")

    function = experts.act_fn
    kind = torch.nn.SiLU if function is torch.nn.functional.silu else type(function)
    plain, gated = _ACTIVATIONS.get(_library_name(kind), (None, None))
    activation = gated if experts.has_gate else plain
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
