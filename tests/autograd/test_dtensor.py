"""The layers on DTensors, on two gloo ranks, against plain PyTorch in one process."""

import re
from functools import partial

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

from hybrid import ops
from tests import ranks, recipes
from tests.ops.layers import cases
from tests.ops.layers.test_sorted_rows import grouped

pytestmark = [pytest.mark.offline, pytest.mark.timeout(300)]
R, S, P, HALVES = Replicate(), Shard, Partial(), partial(_StridedShard, split_factor=2)
E, T, H, INNER = 4, 11, 16, 12
OFFS = torch.tensor([3, 3, 8, 10])


def normal(**shapes):
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def linear(n=7):
    return normal(x=(2, 5, 9), weight=(n, 9), bias=(n,))


def mlp(wide=2 * INNER, inner=INNER, e=(), rows=(2, 5)):
    first = normal(x=(*rows, H), w1=(*e, wide, H), b1=(*e, wide), row_scale=rows)
    return first | normal(w2=(*e, H, inner), b2=(*e, H))


def pair():
    return mlp(7, 7) | normal(up=(7, H), up_bias=(7,))


def sorted_rows():
    return mlp(e=(E,), rows=(T,)) | {"cu_seqlens_m": torch.tensor([1, *OFFS])}


def moe(ids=E):
    inputs = mlp(e=(E,), rows=(T,)) | normal(topk_weights=(T, 2))
    del inputs["row_scale"]
    return inputs | {"topk_ids": torch.randint(-1, ids + 1, (T, 2))}


def product(a, b, bias):
    return normal(a=a, b=b, bias=bias) | ({} if len(a) == len(b) == 3 else {"offs": OFFS})


def plain_product(a, b, bias, offs=None):
    if offs is None:
        return a @ b + bias[:, None]
    index = torch.bucketize(torch.arange(T), offs, right=True)
    member = (index[:, None] == torch.arange(E)).double()
    if b.ndim == 3:
        return torch.einsum("mg,mk,gkn->mn", member, a, b) + member @ bias
    if a.ndim == 2:
        return torch.einsum("kg,mk,kn->gmn", member, a, b) + bias
    return torch.einsum("ng,gmk,kn->mn", member, a, b) + member.sum(1) * bias


def paired(w1, b1, up, up_bias, **inputs):
    return ops.mlp(w1=(w1, up), b1=(b1, up_bias), **inputs)


def joined(w1, b1, up, up_bias, **inputs):
    return cases.mlp(w1=torch.cat((w1, up)), b1=torch.cat((b1, up_bias)), **inputs)


def both(name, **options):
    return [partial(getattr(module, name), **options) for module in (ops, cases)]


LINEAR, MLP, MOE, PAIR = both("linear"), both("mlp"), both("moe"), (paired, joined)
SORTED, PRODUCT = (ops.mlp, grouped), (ops.grouped_mm, plain_product)
ROWS, DEPTH = partial(product, (T, 5), (E, 5, 7), (E, 7)), partial(product, (5, T), (T, 7), (7,))
COLUMNS = partial(product, (E, 7, 5), (5, T), (T,))
BATCH = partial(product, (3, T, 5), (3, 5, 7), (3, 7))
SPLIT = {"w1": S(0), "b1": S(0), "w2": S(1)}
EXPERT_HALVES = {"w1": HALVES(1), "b1": HALVES(1), "w2": S(2)}
BY_EXPERT = dict.fromkeys(["w1", "b1", "w2", "b2"], S(0))
# The op and its reference, the inputs, those that are sharded, the result's placement, and how
# many collectives forward needs.
CASES = {
    "replicated": (MLP, mlp, {}, R, 0),
    "data parallel": (MLP, mlp, {"x": S(0)}, S(0), 0),
    "uneven sequence": (LINEAR, linear, {"x": S(1)}, S(1), 0),
    "columnwise": (LINEAR, linear, {"weight": S(0), "bias": S(0)}, S(2), 0),
    "rowwise": (LINEAR, linear, {"weight": S(1), "x": S(2)}, P, 0),
    "sequence parallel": (LINEAR, linear, {"weight": S(0), "x": S(1)}, S(2), 1),
    "partial x": (LINEAR, linear, {"x": P}, R, 1),
    "rowwise, activated": (both("linear", activation="gelu"), linear, {"weight": S(1)}, R, 1),
    "gated linear": (
        both("linear", activation="swiglu"),
        partial(linear, 8),
        {"weight": HALVES(0), "bias": HALVES(0)},
        S(2),
        0,
    ),
    "halves": (MLP, mlp, {"w1": HALVES(0), "b1": HALVES(0), "w2": S(1)}, P, 0),
    "interleaved": (both("mlp", gate_interleave=1), mlp, SPLIT, P, 0),
    "no gate": (both("mlp", activation="gelu"), partial(mlp, 7, 7), SPLIT, P, 0),
    "pair": (PAIR, pair, SPLIT | {"up": S(0)}, P, 0),
    "only w2": (MLP, mlp, {"w2": S(1)}, R, 1),
    "output columns": (MLP, mlp, {"w2": S(0)}, S(2), 0),
    "hidden size": (MLP, mlp, {"w1": S(1), "x": S(2)}, R, 2),
    "sorted": (SORTED, sorted_rows, EXPERT_HALVES | {"x": S(0)}, P, 1),
    "sorted by expert": (SORTED, sorted_rows, BY_EXPERT, P, 0),
    "moe": (MOE, moe, EXPERT_HALVES, P, 0),
    "moe by token": (MOE, moe, {"x": S(0)}, S(0), 0),
    "moe by expert": (MOE, moe, BY_EXPERT, P, 0),
    "grouped rows, by N": (PRODUCT, ROWS, {"b": S(2)}, S(1), 0),
    "grouped rows, by K": (PRODUCT, ROWS, {"a": S(1), "b": S(1)}, P, 0),
    "all moved": (PRODUCT, ROWS, {"a": S(0), "b": S(1), "bias": S(1)}, P, 2),
    "grouped rows, by M": (PRODUCT, ROWS, {"a": S(0), "b": S(0)}, R, 2),
    "grouped depth": (PRODUCT, DEPTH, {"a": S(0)}, S(1), 0),
    "grouped columns": (PRODUCT, COLUMNS, {"a": S(2)}, P, 0),
    "batch": (PRODUCT, BATCH, {"a": S(0), "b": S(0)}, S(0), 0),
}


def distributed(inputs, placements, mesh):
    """Indices stay plain. On a mesh of several dimensions, `placements` holds tuples."""

    def distribute(name, t):
        wanted = placements.get(name, (R,) * mesh.ndim)
        if wanted is P:
            return DTensor.from_local(t / mesh.size(), mesh, [P])
        return distribute_tensor(t, mesh, wanted if isinstance(wanted, tuple) else [wanted])

    return {n: distribute(n, t) if t.is_floating_point() else t for n, t in inputs.items()}


def compare(mesh, op, plain, inputs, placements, tolerance=1e-5):
    """Returns the result's placements, and the sharded inputs."""
    grad = torch.randn_like(plain(**{n: widened(t) for n, t in inputs.items()})).float()
    expected = cases.evaluate(plain, inputs, grad, dtype=torch.float64)
    sharded = distributed(inputs, placements, mesh)
    leaves = {n: t.requires_grad_() for n, t in sharded.items() if t.is_floating_point()}
    out = op(**sharded)
    out.backward(distribute_tensor(grad, mesh, [R] * mesh.ndim))
    for name, value in ({n: t.grad for n, t in leaves.items()} | {"out": out}).items():
        whole = expected[name].float()
        if any(isinstance(p, _StridedShard) for p in value.placements):  # it cannot be gathered
            dim = value.placements[0].dim
            whole = torch.cat(
                [half.chunk(2, dim)[mesh.get_rank()] for half in whole.chunk(2, dim)], dim
            )
        else:
            value = value.redistribute(mesh, [R] * mesh.ndim)
        assert (value.to_local() - whole).norm() <= tolerance * whole.norm(), name
    return out.placements, sharded


def widened(t):
    return t.double() if t.is_floating_point() else t


def case(name, mesh):
    (op, plain), make, placements, result, collectives = CASES[name]
    found, sharded = compare(mesh, op, plain, make(), placements)
    with CommDebugMode() as mode:
        op(**sharded)
    assert (found, mode.get_total_counts()) == ((result,), collectives)


def compiled(mesh):
    for name in ("pair", "halves", "grouped rows, by K"):
        (op, plain), make, placements, *_ = CASES[name]
        op = torch.compile(op, fullgraph=True, backend="aot_eager")
        compare(mesh, op, plain, make(), placements)


def ranks_compile_the_same_graph(mesh):
    """Inductor would fold a constant that differs, and then move a collective on one rank."""
    graphs, gathered = [], [None] * mesh.size()
    op = torch.compile(ops.linear, backend=lambda graph, _: graphs.append(graph.code) or graph)
    op(**distributed(linear(), {"weight": S(1)}, mesh))
    torch.distributed.all_gather_object(gathered, re.findall(r"= (.*?[*/].*?);", "".join(graphs)))
    assert gathered[0] and gathered[0] == gathered[1]


def a_partial_gradient(mesh):
    """DTensor's own ops hand one back, for a partial result."""
    inputs = linear() | normal(head=(4, 7))

    def chained(layer, head, **inputs):
        return torch.nn.functional.linear(layer(**inputs), head)

    placements = {"weight": S(1), "head": S(0)}
    compare(mesh, *(partial(chained, layer) for layer in LINEAR), inputs, placements)


def a_recipe(mesh):
    """Shards of whole blocks are quantized as the whole is."""
    op, plain = (partial(m.linear, recipe="fp8") for m in (ops, recipes))
    for dim in (0, 1):
        compare(mesh, op, plain, normal(x=(T, 256), weight=(256, 256)), {"weight": S(dim)}, 1e-2)
    op, one_group = partial(ops.grouped_mm, recipe="fp8"), product((1, T, 5), (1, 5, 7), (1, 7))
    compare(mesh, op, plain_product, one_group, {"b": S(0)}, 0.1)  # one rank has none


def masked(mesh):
    inputs = mlp(e=(E,), rows=(E, 5)) | {"masked_m": torch.tensor([5, 0, 2, 4])}
    out = ops.mlp(**distributed(inputs, BY_EXPERT, mesh))
    assert out.placements == (S(0),)
    torch.testing.assert_close(out.full_tensor(), ops.mlp(**inputs))


def an_expert_map(mesh):
    inputs = moe(6) | {"expert_map": torch.tensor([3, -1, 0, 2, -1, 1])}
    out = ops.moe(**distributed(inputs, BY_EXPERT, mesh)).full_tensor()
    torch.testing.assert_close(out, ops.moe(**inputs), rtol=1e-4, atol=1e-4)


def a_mesh_as_the_group(mesh):
    inputs = moe()
    mine = {name: inputs[name].chunk(2)[mesh.get_rank()] for name in inputs}
    expected = ops.moe(**inputs).chunk(2)[mesh.get_rank()]
    torch.testing.assert_close(ops.moe(**mine, group=mesh), expected, rtol=1e-4, atol=1e-4)
    experts = distributed({name: inputs[name] for name in BY_EXPERT}, BY_EXPERT, mesh)
    w2 = experts["w2"].requires_grad_()
    ops.moe(**mine | experts, group=mesh).sum().backward()
    exact = cases.evaluate(cases.moe, inputs, torch.ones(T, H), ["w2"], torch.float64)["w2"]
    assert (w2.grad.full_tensor() - exact).norm() < 1e-5 * exact.norm()
    with torch.no_grad():
        out = ops.moe(**mine | experts, group=mesh, out=torch.empty_like(expected))
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="fuse_wgrad_accumulation is given and w2 is a DTensor"):
        ops.moe(**mine | experts, group=mesh, fuse_wgrad_accumulation=True)
    with pytest.raises(ValueError, match=r"w2 has 4 experts, .*expected an even Shard\(0\)"):
        ops.moe(**mine | {"w2": w2.redistribute(mesh, [S(1)])}, group=mesh)
    with pytest.raises(TypeError, match="x is a DTensor; expected this rank's tokens"):
        ops.moe(**distributed(inputs, BY_EXPERT, mesh), group=mesh)


def refusals(mesh):
    def refused(error, message, inputs, placements=(), **changes):
        with pytest.raises(error, match=message):
            ops.mlp(**distributed(inputs, dict(placements), mesh) | changes)

    refused(ValueError, "w1 is sharded as .* parts its gates from their ups", mlp(), SPLIT)
    refused(ValueError, "b1 is R in mesh dimension 0; expected a strided", mlp(), {"w1": HALVES(0)})
    refused(ValueError, "w1 has 14 entries .* multiple of 4", mlp(14, 7), SPLIT, gate_interleave=1)
    refused(ValueError, "multiple of 128", mlp(64, 32), SPLIT, gate_interleave=32)
    refused(ValueError, r"w2 has shape \(16, 7\); expected \(16, 8\)", mlp(16, 7))
    three = mlp(e=(3,), rows=(T,)) | {"cu_seqlens_m": OFFS}
    refused(ValueError, "w1 has 3 entries .* for 2 equal shards", three, BY_EXPERT)
    one = mlp(e=(1,), rows=(1, 5)) | {"masked_m": torch.tensor([5])}
    refused(ValueError, "w1 has 1 entries .* for 2 equal shards", one, BY_EXPERT)
    refused(TypeError, "w2 has type Tensor; expected a DTensor", mlp(), w2=mlp()["w2"])
    refused(TypeError, "w2 has type NoneType", mlp(), w2=None)
    refused(TypeError, "w1 has type NoneType", sorted_rows(), BY_EXPERT, w1=None)
    double = mlp() | {"b2": torch.zeros(H, dtype=torch.float64)}
    refused(TypeError, "b2 has dtype torch.float64", double, SPLIT, gate_interleave=1)
    with pytest.raises(TypeError, match=r"expert_map has dtype torch\.bool"):
        ops.moe(**distributed(moe(), BY_EXPERT, mesh), expert_map=OFFS > 3)
    refused(TypeError, "is a DTensor; expected a plain", mlp(), x=mlp()["x"])
    refused(ValueError, "out is given", mlp(), out=mlp()["x"])
    refused(ValueError, "fuse_wgrad_accumulation is given", mlp(), fuse_wgrad_accumulation=True)
    with pytest.raises(TypeError, match="a is a DTensor"):
        ops.gemm(**distributed(normal(a=(4, 4), b=(4, 4)), {}, mesh))


OTHERS = (
    compiled,
    ranks_compile_the_same_graph,
    a_partial_gradient,
    a_recipe,
    masked,
    an_expert_map,
    a_mesh_as_the_group,
    refusals,
)
CHECKS = {name: partial(case, name) for name in CASES} | {f.__name__: f for f in OTHERS}


def test_on_two_ranks(tmp_path):
    ranks.assert_none_failed(ranks.run(CHECKS, tmp_path))
