"""The modules that stand in for a model's quantized linear layers and experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hybrid import ops
from hybrid.quantized import QuantizedTensor, assemble

from .._other_experts import llama4_forward

_BUFFERS = ("data", "scales", "global_scale", "zero_points", "column_order")


class QuantizedProjection(nn.Module):
    """A frozen weight, or one for each expert, that is held in buffers.

    Attributes:
        data, scales, global_scale, zero_points: the parts of `weight`, in the kernels' raw dtypes.
        column_order: None, or for each column of `weight` the input's column that it multiplies.
    """

    data: Tensor
    scales: Tensor
    global_scale: Tensor | None
    zero_points: Tensor | None
    column_order: Tensor | None

    def __init__(self, in_features: int, out_features: int, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.bias = in_features, out_features, bias
        self.format = ""
        self.activation_format: str | None = None
        for name in _BUFFERS:
            self.register_buffer(name, None)

    @property
    def weight(self) -> QuantizedTensor:
        if not self.format:  # still loading: some models' initializers write to it
            return self.placeholder  # type: ignore[return-value]
        extra = self.zero_points if self.format == "int4" else self.global_scale
        return assemble(self.data, self.scales, extra, self.format)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"format={self.format}, activation_format={self.activation_format}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to(dtype)` casts every floating-point buffer, so it is shown the scales as integers."""
        floats = {name: t.dtype for name, t in self.named_buffers() if t.is_floating_point()}
        for name, dtype in floats.items():
            integer = torch.int16 if dtype.itemsize == 2 else torch.int32
            setattr(self, name, getattr(self, name).view(integer))
        try:
            return super()._apply(fn, recurse)
        finally:
            for name, dtype in floats.items():
                setattr(self, name, getattr(self, name).view(dtype))


class QuantizedLinear(QuantizedProjection, nn.Linear):  # type: ignore[misc]
    """PEFT puts adapters on any `nn.Linear`, so the experts' projections are none."""

    compute_dtype = None  # or PEFT would cast its adapters to the dtype of the weight

    def forward(self, x: Tensor) -> Tensor:
        if self.column_order is not None:
            x = x.index_select(-1, self.column_order)
        return ops.linear(x, self.weight, self.bias, activation_format=self.activation_format)


class QuantizedExperts(nn.Module):
    """A layer's experts: `down_proj`, after `gate_up_proj`, `up_proj`, or `gate_proj` and that."""

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        self.num_experts = num_experts
        self.activation: Any = None
        self.gate_interleave: int | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights = hidden_states, top_k_index, top_k_weights
        projections: Any = self._modules.values()
        *gate, up, down = projections
        w1, b1 = up.weight, up.bias
        if gate:
            w1, b1 = (gate[0].weight, w1), None if b1 is None else (gate[0].bias, b1)
        if up.column_order is not None:
            # Each expert has its own order, so each choice becomes a token with one choice.
            order = up.column_order[ids.clamp(0, self.num_experts - 1)].long()
            x = x.unsqueeze(-2).expand(order.shape).gather(-1, order)
            ids, weights = ids.unsqueeze(-1), weights.unsqueeze(-1)
        out = ops.moe(
            x,
            ids,
            weights,
            w1,
            down.weight,
            activation=self.activation,
            gate_interleave=self.gate_interleave,
            b1=b1,
            b2=down.bias,
            activation_format=up.activation_format and down.activation_format,
        )
        if up.column_order is not None:
            out = out.sum(-2)
        return out.to(hidden_states.dtype)  # they differ under autocast


class QuantizedLlama4Moe(nn.Module):
    """Llama 4's block, whose own code would run every expert on every token."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.top_k, self.hidden_dim = block.top_k, block.hidden_dim
        self.experts, self.router = block.experts, block.router
        self.shared_expert = block.shared_expert

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        return llama4_forward(self, self.experts, hidden_states)
