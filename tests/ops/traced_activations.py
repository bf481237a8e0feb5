"""Users' activations, which between them use each kind of op that can be fused."""

import math

import torch
import torch.nn.functional as F


def clamped_swiglu(gate, up):
    return F.silu(gate.clamp(max=3)) * up.clamp(-3, 3)


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


def every_primitive(gate, up):
    soft = F.softplus(gate) * torch.erf(up) + torch.tanh(gate) / (1 + up.abs()).sqrt()
    return soft + (1 + gate * gate) ** (up.clamp(-1, 1) / 4)


def in_place(x):
    return F.elu(x.mul_(2).masked_fill_(x > 6, 6), inplace=True)


def logic(gate, up):
    inside = (gate > -1) & ~(up >= 3) | (gate == 6)
    return torch.where(inside, gate * up, torch.zeros_like(up)) + (up != 0).float() * gate


def masks(gate, up):
    count = (gate > 0).int() + 2 * (up > 1).int()
    both = gate.detach().clone().logical_and_(up)
    return gate * count + up * both * torch.tensor(2.7).int()


class _Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad / (1 + ctx.saved_tensors[0] ** 2)


PLAIN = {
    "new_gelu": new_gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "mish": torch.nn.Mish(),
    "softplus": torch.nn.Softplus(beta=2),
    "logsigmoid": F.logsigmoid,
    "tanh": torch.tanh,
    "elu": torch.nn.ELU(0.5),
    "selu": F.selu,
    "celu": torch.nn.CELU(2.0),
    "leaky_relu": torch.nn.LeakyReLU(0.2, inplace=True),
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "softsign": F.softsign,
    "hardshrink": torch.nn.Hardshrink(1.0),
    "softshrink": torch.nn.Softshrink(1.0),
    "threshold": torch.nn.Threshold(1.0, -2.0),
    "signed_log": lambda x: x.sign() * x.abs().log1p(),
    "isru": lambda x: x * torch.rsqrt(1 + x**2),
    "powers": lambda x: (x.abs() + 1) ** 1.3 + F.relu(x) ** 1.5 + 0.5 ** x.clamp(min=0),
    "gaussian": lambda x: torch.exp(-x * x / 2),
    "straight_through": lambda x: x + (x.floor() - x).detach(),
    "surrogate": lambda x: _Surrogate.apply(x),
    "in_place": in_place,
    "finite": lambda x, *_: x.clamp(max=torch.finfo(torch.float32).max),
}
GATED = {
    "clamped_swiglu": clamped_swiglu,
    "spelled_swiglu": lambda gate, up: gate * torch.sigmoid(gate) * up,
    "exact_geglu": lambda gate, up: F.gelu(gate.float()).to(up.dtype) * up,
    "maxout": lambda gate, up: torch.maximum(gate, up),
    "gate_only": lambda gate, up: gate.clamp(-math.inf, 1),
    "logic": logic,
    "masks": masks,
    "every_primitive": every_primitive,
}
