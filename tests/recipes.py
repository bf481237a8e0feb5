"""The FP8 recipes in plain PyTorch, from their definitions. Nothing here comes from hybrid."""

import torch
import torch.nn.functional as F

from . import reference

RECIPES = ("fp8", "fp8_16bit_wgrad", "mxfp8")


def rounded(x, recipe, weight=False):
    """The values that a matrix has once it is quantized along its last dimension."""
    if recipe is None:
        return x
    height, width = (1, 32) if recipe == "mxfp8" else (128 if weight else 1, 128)
    rows, cols = x.shape
    blocks = F.pad(x.float(), (0, -cols % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (len(blocks) // height, height))
    scale = (blocks.abs().amax((1, 3), keepdim=True).double() / 448).clamp(min=2.0**-126)
    scale = (scale.log2().ceil().exp2() if recipe == "mxfp8" else scale).float()
    values = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * scale
    return values.flatten(2).flatten(0, 1)[:rows, :cols].to(x.dtype)


class _Product(torch.autograd.Function):
    """``(scale * x) @ w.T``. With `late`, forward scales the product instead."""

    @staticmethod
    def forward(ctx, x, w, scale, recipe, late):
        ctx.save_for_backward(x, w, scale)
        ctx.recipe = recipe
        x = scale * rounded(x, recipe) if late else rounded(scale * x, recipe)
        return x @ rounded(w, recipe, weight=True).T

    @staticmethod
    def backward(ctx, grad):
        (x, w, scale), recipe = ctx.saved_tensors, ctx.recipe
        dx = rounded(grad, recipe) @ rounded(w.T, recipe, weight=True).T
        along_tokens = None if recipe == "fp8_16bit_wgrad" else recipe
        dw = rounded(grad.T, along_tokens) @ rounded((scale * x).T, along_tokens).T
        return dx * scale, dw, (dx * x).sum(1, keepdim=True), None, None


def _product(x, w, recipe, scale=None, late=False):
    scale = x.new_ones(len(x), 1) if scale is None else scale[:, None]
    return _Product.apply(x, w, scale, recipe, late)


def linear(x, weight, bias=None, *, recipe, activation=None, gate_interleave=None):
    preact = _product(x, weight, recipe)
    preact = preact if bias is None else preact + bias
    return reference.activation(preact, activation, gate_interleave)


def mlp(x, w1, w2, *, recipe, activation="swiglu", b1=None, b2=None, row_scale=None, **gates):
    hidden = linear(x, w1, b1, recipe=recipe, activation=activation, **gates)
    out = _product(hidden, w2, recipe, row_scale)
    return out if b2 is None else out + b2


def grouped_mm(a, b, *, recipe, offs, bias=None):
    ends = offs.tolist()
    groups = enumerate(zip([0, *ends], ends, b.unbind(), strict=False))
    outs = [
        linear(a[start:end], w.T, None if bias is None else bias[g], recipe=recipe)
        for g, (start, end, w) in groups
    ]
    return F.pad(torch.cat(outs), (0, 0, 0, len(a) - ends[-1]))


def moe(
    x, topk_ids, topk_weights, w1, w2, *, recipe, activation="swiglu", b1=None, b2=None, **gates
):
    out = torch.zeros_like(x)
    for e, (up, down) in enumerate(zip(w1.unbind(), w2.unbind(), strict=True)):
        tokens, choices = (topk_ids == e).nonzero(as_tuple=True)
        share, bias = topk_weights[tokens, choices], None if b1 is None else b1[e]
        hidden = linear(x[tokens], up, bias, recipe=recipe, activation=activation, **gates)
        y = _product(hidden, down, recipe, share, late=True)
        out = out.index_add(0, tokens, y if b2 is None else y + share[:, None] * b2[e])
    return out
