"""Experts that bypass transformers' registry. Each has a plan and a run, as in `_experts.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybrid import ops
from hybrid._core.subclasses import overrides_products

from ._experts import plan_experts, run_experts
from ._mlp import hook_refusal
from ._settings import own_class, settings
from ._tracing import trace_gate

Plan = dict[str, Any]


def _is(module: Any, name: str) -> bool:
    return own_class(type(module)).__name__ == name


def _plan_llama4(moe: Any) -> Plan | str:
    """The whole block, since its experts run on every token and it zeroes those not chosen."""
    if not _is(moe.experts, "Llama4TextExperts"):
        return f"experts is a {type(moe.experts).__name__}"
    plan = hook_refusal("experts", moe.experts) or plan_experts(moe.experts)
    return plan if isinstance(plan, str) else plan | {"w1": plan["w1"].mT, "w2": plan["w2"].mT}


def _run_llama4(moe: Any, plan: Plan, x: Tensor) -> tuple[Tensor, Tensor]:
    return llama4_forward(moe, partial(ops.moe, **plan), x)


def llama4_forward(moe: Any, experts: Callable[..., Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """The block's output and router logits, given ``experts(x, ids, weights)``."""
    x = x.reshape(-1, moe.hidden_dim)
    scores, logits = moe.router(x)
    scores, ids = scores.topk(moe.top_k)
    # A score scales its expert's input, so each choice becomes a token with one choice.
    scores, ids = scores[..., None], ids[..., None]
    routed = experts(x[:, None] * scores, ids, torch.ones_like(scores))
    return moe.shared_expert(x) + (routed[:, 0] if moe.top_k == 1 else routed.sum(1)), logits


def _plan_longcat(experts: Any) -> Plan | str:
    if not experts.num_routed_experts:
        return "it has only identity experts"
    plan = plan_experts(experts)
    return plan if isinstance(plan, str) else plan | {"w1": plan["w1"][: len(plan["w2"])]}


def _run_longcat(experts: Any, plan: Plan, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    identity = weights.where(ids >= experts.num_routed_experts, 0).sum(-1, keepdim=True)
    return run_experts(experts, plan, x, ids, weights) + (x * identity).to(x.dtype)


def _dbrx_gate(glu: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return glu.activation_fn(gate) * up


def _plan_dbrx(experts: Any) -> Plan | str:
    glu = experts.mlp
    if not _is(glu, "DbrxExpertGLU") or any(map(overrides_products, (glu.w1, glu.v1, glu.w2))):
        return "its weights are wrapped"
    traced = trace_gate(_dbrx_gate, settings(glu, _dbrx_gate), True)
    gate, up, down = (w.unflatten(0, (experts.num_experts, -1)) for w in (glu.w1, glu.v1, glu.w2))
    return traced.refusal or {"w1": (gate, up), "w2": down.mT, "activation": traced.activation}


def _run_dbrx(experts: Any, plan: Plan, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    out = run_experts(experts, plan, x.reshape(-1, experts.hidden_size), ids, weights)
    return out.view(x.shape[0], -1, experts.hidden_size)


def _plan_aria(experts: Any) -> Plan | str:
    for gemm in (experts.fc1, experts.fc2):
        if not _is(gemm, "AriaGroupedExpertsGemm") or overrides_products(gemm.weight):
            return "its weights are wrapped"
    return {"w1": experts.fc1.weight.mT, "w2": experts.fc2.weight.mT}


def _run_aria(experts: Any, plan: Plan, x: Tensor, logits: Tensor) -> Tensor:
    return run_experts(experts, plan, x, *experts.route_tokens_to_experts(logits))


# By the name of a forward in transformers.
OTHER_EXPERTS: dict[str, tuple[Any, Any]] = {
    "AriaExperts.forward": (_plan_aria, _run_aria),
    "DbrxExperts.forward": (_plan_dbrx, _run_dbrx),
    "Llama4TextMoe.forward": (_plan_llama4, _run_llama4),
    "LongcatFlashExperts.forward": (_plan_longcat, _run_longcat),
    "Step3p7Experts.forward": (plan_experts, run_experts),
}
