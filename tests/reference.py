"""The ops in plain PyTorch, sharing no code with hybrid, and the accuracy that they must reach.

Each GEMM takes its op's arguments and a working `dtype`. In float64 it gives the exact answer. In
the result's dtype it gives what eager PyTorch computes, whose error sets the tolerance.
"""

import itertools
import math

import torch
import torch.nn.functional as F


def _swiglu_oai(gate, up):
    # Not clamp(), whose slope at the bound itself is 1 in torch 2.11 and 0 in 2.16.
    gate, up = torch.where(gate > 7, 7, gate), torch.where(up.abs() > 7, 7 * up.sign(), up)
    return (up + 1) * (gate * torch.sigmoid(1.702 * gate))


ELEMENTWISE = {
    None: lambda x: x,
    "relu": F.relu,
    "relu_sq": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_tanh_approx": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
GATED = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "reglu": lambda gate, up: F.relu(gate) * up,
    "glu": lambda gate, up: torch.sigmoid(gate) * up,
    "swiglu_oai": _swiglu_oai,
}


def activation(x, name, gate_interleave=None):
    """Differentiable, in the dtype of `x`."""
    if name in ELEMENTWISE:
        return ELEMENTWISE[name](x)
    if gate_interleave is None:
        return GATED[name](*x.tensor_split(2, dim=-1))
    pairs = x.unflatten(-1, (x.shape[-1] // (2 * gate_interleave), 2, gate_interleave))
    return GATED[name](*pairs.unbind(-2)).flatten(-2)


def dactivation(grad, x, name, gate_interleave=None):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(activation(x, name, gate_interleave), x, grad)[0]


def _matmul(a, b, dtype):
    wide = dtype if a.dtype == dtype else torch.promote_types(dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(dtype)


def _gather(rows, index):
    """``rows[index]``, where an index outside `rows` reads as zeros."""
    inside = (index >= 0) & (index < len(rows))
    return F.pad(rows, (0, 0, 0, 1))[torch.where(inside, index, len(rows)).long()]


def _ranges(cu_seqlens, size):
    ends = cu_seqlens.long().clamp(0, size).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


class Product:
    """``a @ b`` under any grouping.

    Attributes:
        value: the product.
        group: the group of each of its rows, or -1 for a row outside every group.
    """

    def __init__(
        self, a, b, dtype, cu_seqlens_m=None, cu_seqlens_k=None, masked_m=None, a_idx=None
    ):
        if cu_seqlens_m is not None:
            a = a if a_idx is None else _gather(a, a_idx)
            self.value = a.new_zeros(len(a), b.shape[-1], dtype=dtype)
            group = torch.full((len(a),), -1)
            for g, rows in enumerate(_ranges(cu_seqlens_m, len(a))):
                if rows.start < rows.stop:
                    self.value[rows] = _matmul(a[rows], b[g], dtype)
                    group[rows] = g
            self.group = group.to(a.device)
            return
        if cu_seqlens_k is not None:
            a = a if a_idx is None else _gather(a.T, a_idx).T
            depths = _ranges(cu_seqlens_k, len(b))
            self.value = torch.stack([_matmul(a[:, k], b[k], dtype) for k in depths])
        else:
            self.value = _matmul(a, b, dtype)
        *batch, m, _ = self.value.shape
        group = torch.arange(math.prod(batch), device=a.device).reshape(*batch, 1)
        self.group = group.expand(*batch, m)
        if masked_m is not None:
            inside = torch.arange(m, device=a.device) < masked_m[:, None]
            self.group = torch.where(inside, self.group, -1)

    def scale(self, factor, x):
        """`x` times a float, or times a tensor of one element or of one per group."""
        if torch.is_tensor(factor):
            factor = factor.reshape(-1)
            factor = factor if len(factor) == 1 else factor[self.group][..., None]
        return (factor * x).to(x.dtype)

    def linear(self, c, bias, alpha, beta):
        result = self.scale(alpha, self.value)
        if c is not None:
            unread = self.scale(beta, torch.ones_like(result)) == 0
            result = result + self.scale(beta, c.to(result.dtype)).masked_fill(unread, 0)
        if bias is not None:
            result = result + (bias if bias.ndim == 1 else bias[self.group]).to(result.dtype)
        return result

    def masked(self, x):
        """`x` with zeros in the rows outside every group."""
        return x.masked_fill(self.group[..., None] < 0, 0)


def _scale_rows(row_scale, x):
    return x if row_scale is None else (row_scale[..., None] * x).to(x.dtype)


def gemm(a, b, *, c=None, bias=None, alpha=1.0, beta=1.0, dtype=torch.float64, **groups):
    product = Product(a, b, dtype, **groups)
    return product.masked(product.linear(c, bias, alpha, beta))


def gemm_symmetric(a, b=None, **arguments):
    return gemm(a, a.mT if b is None else b, **arguments)


def gemm_act(
    a, b, name, *, c=None, bias=None, alpha=1.0, beta=1.0, row_scale=None, gate_interleave=None,
    dtype=torch.float64, **groups,
):  # fmt: skip
    """Returns (preact, postact)."""
    product = Product(a, b, dtype, **groups)
    preact = product.linear(c, bias, alpha, beta)
    postact = _scale_rows(row_scale, activation(preact, name, gate_interleave))
    return product.masked(preact), product.masked(postact)


def gemm_dact(
    a, b, preact, name, *, alpha=1.0, beta=1.0, row_scale=None, gate_interleave=None,
    dtype=torch.float64, **groups,
):  # fmt: skip
    """Returns (dpreact, postact, drow_scale or None)."""
    product = Product(a, b, dtype, **groups)
    grad = product.scale(alpha, product.value)
    z = product.scale(beta, preact.to(dtype))
    y = activation(z, name, gate_interleave)
    dpreact = product.masked(dactivation(_scale_rows(row_scale, grad), z, name, gate_interleave))
    drow_scale = None
    if row_scale is not None:
        wide = torch.promote_types(dtype, torch.float32)
        drow_scale = product.masked(grad.to(wide) * y.to(wide)).sum(-1)
    return dpreact, product.masked(_scale_rows(row_scale, y)), drow_scale


def route(topk_ids, num_experts):
    """Returns (cu_seqlens, a_idx of the choices that are kept, rows), as Python lists."""
    k = topk_ids.shape[1]
    ids = topk_ids.flatten().tolist()
    kept = sorted((i for i, e in enumerate(ids) if 0 <= e < num_experts), key=ids.__getitem__)
    rows, counts = [-1] * len(ids), [0] * (num_experts + 1)
    for row, choice in enumerate(kept):
        rows[choice] = row
        counts[ids[choice] + 1] += 1
    return torch.tensor(counts).cumsum(0).tolist(), [choice // k for choice in kept], rows


def spans(flags):
    """The true positions of a vector, briefly: "5 of 9: 0-3, 7"."""
    edges = F.pad(flags.int(), (1, 1)).diff().nonzero().flatten().tolist()
    runs = [
        f"{a}-{b - 1}" if b > a + 1 else f"{a}"
        for a, b in zip(edges[::2], edges[1::2], strict=True)
    ]
    return f"{int(flags.sum())} of {len(flags)}: {', '.join(runs[:12])}{' ...' * (len(runs) > 12)}"


def assert_accurate(got, exact, own, what="result", *, depth=1):
    """The worst row of `got` is at most twice as far from `exact` as the worst row of `own`.

    `exact` is the float64 answer and `own` is PyTorch's. A row's error is its L2 distance over its
    norm, or over the typical norm if that is larger, since a small row may be all cancellation.

    PyTorch's error is taken to be no less than two figures that it can beat only by luck: the
    spread between orders of summing `depth` terms in fp32, which shows only in fp32 results, and,
    for results too small to average anything, one rounding.
    """
    assert got.shape == exact.shape, f"{what}: shape {got.shape}, expected {exact.shape}"
    if got.numel() == 0:
        return
    shape, dtype = tuple(got.shape), got.dtype
    got, exact, own = (x.detach().reshape(-1, (1, *shape)[-1]).double() for x in (got, exact, own))
    assert exact.isfinite().all() and own.isfinite().all(), f"{what}: the reference is not finite"
    norms = exact.norm(dim=1)
    typical = (norms.square().sum() / norms.count_nonzero().clamp(min=1)).sqrt()
    scale = norms.maximum(typical).clamp(min=1e-300)
    floor = torch.finfo(torch.float32).eps * (4 + math.sqrt(depth))
    if exact.count_nonzero() < 64:
        floor = max(floor, torch.finfo(dtype).eps / 2)
    pytorch = ((own - exact).norm(dim=1) / scale).max().item()
    bound = 2 * max(pytorch, floor)
    errors = (got - exact).norm(dim=1) / scale
    bad_rows = ~(errors <= bound)
    if not bad_rows.any():
        return
    distance = (got - exact).abs().nan_to_num(nan=math.inf)
    allowed = bound * exact.abs().maximum(scale[:, None] / math.sqrt(got.shape[1]))
    bad = (distance > allowed) & bad_rows[:, None]
    row, col = divmod(int(distance.argmax()), got.shape[1])
    first = int(bad.any(1).int().argmax())
    near = slice(start := int(bad[first].int().argmax()), start + 6)
    raise AssertionError(
        f"{what} {shape} {dtype}: worst row's error {errors.max():.3g}, PyTorch's {pytorch:.3g}, "
        f"bound {bound:.3g}\n"
        f"  wrong rows (batches flattened) {spans(bad_rows)}\n"
        f"  wrong columns {spans(bad.any(0))}\n"
        f"  {int(bad.sum())} wrong elements, {int((bad & (got == 0)).sum())} of them zero; "
        f"{int(got.isnan().sum())} NaN, {int(got.isinf().sum())} Inf\n"
        f"  worst at ({row}, {col}): {got[row, col]:.6g}, expected {exact[row, col]:.6g}\n"
        f"  first at ({first}, {start}): {got[first, near].cpu().numpy()}, "
        f"expected {exact[first, near].cpu().numpy()}"
    )
