"""transformers' `grouped_mm` experts, compiled."""

from functools import cache

import torch
from torch import Tensor

from ..case import Peer
from .pytorch import compiled

_MODELING = "transformers.models.qwen3_moe.modeling_qwen3_moe"


@cache
def _experts_module(experts: int, hidden: int, intermediate: int) -> torch.nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(
        num_experts=experts, hidden_size=hidden, moe_intermediate_size=intermediate
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        return Qwen3MoeExperts(config)


def _experts(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    module, weights = _experts_module(*w2.shape), {"gate_up_proj": w1, "down_proj": w2}
    return compiled(_with_weights)(module, weights, x, topk_ids, topk_weights)


def _with_weights(module: torch.nn.Module, weights: dict[str, Tensor], *args: Tensor) -> Tensor:
    return torch.func.functional_call(module, weights, args)


EXPERTS = Peer("transformers", _experts, "compiled", _MODELING, compiles=30)
