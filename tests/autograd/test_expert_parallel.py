"""Local gloo processes against one process, on the CPU."""

from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import ops
from tests.ops.layers.cases import HIDDEN, evaluate, moe_inputs

EXPERTS, TOKENS = 8, 60
BY_TOKEN, BY_EXPERT = ("out", "x", "topk_ids", "topk_weights"), ("w1", "b1", "w2", "b2")


def whole_layer():
    torch.manual_seed(0)
    inputs = moe_inputs(TOKENS, EXPERTS, bias=True, dtype=torch.float32, router_dtype=torch.float32)
    inputs = {name: tensor.cpu() for name, tensor in inputs.items()}
    inputs["topk_ids"][::9, 0] = -1
    inputs["topk_ids"][4] = EXPERTS
    inputs["topk_ids"][10:20, 1] = inputs["topk_ids"][10:20, 2]
    return inputs, torch.randn(TOKENS, HIDDEN)


def compare(group, inputs, grad, ends, wrap=lambda op: op, trained=None, ask=False, **how):
    """Rank r has the tokens up to ``ends[r]``. With `ask`, gradients come from autograd.grad."""
    rank, share = group.rank(), EXPERTS // group.size()
    tokens = slice([0, *ends][rank], ends[rank])
    mine = dict.fromkeys(BY_TOKEN, tokens)
    mine |= dict.fromkeys(BY_EXPERT, slice(rank * share, (rank + 1) * share))
    local = {name: tensor[mine[name]] for name, tensor in inputs.items()}
    expected = evaluate(partial(ops.moe, **how), inputs, grad)
    for name in ("x", "topk_weights", *BY_EXPERT) if trained is None else trained:
        local[name].requires_grad_()
    out = wrap(partial(ops.moe, group=group, **how))(**local)
    leaves = {name: tensor for name, tensor in local.items() if tensor.requires_grad}
    if ask:
        grads = torch.autograd.grad(out, list(leaves.values()), grad[tokens])
        got = dict(zip(leaves, grads, strict=True))
    else:
        out.backward(grad[tokens])
        got = {name: tensor.grad for name, tensor in leaves.items()}
    for name, value in (got | {"out": out}).items():
        torch.testing.assert_close(value, expected[name][mine[name]], msg=lambda m, n=name: n + m)


def checkpointed(op):
    return partial(checkpoint, op, use_reentrant=False)


def scenarios(group):
    rank, ranks = group.rank(), group.size()
    inputs, grad = whole_layer()
    uneven = [7, 30, 31, TOKENS][-ranks:]
    compare(group, inputs, grad, uneven)
    compare(group, inputs, grad, uneven, checkpointed)
    compare(group, inputs, grad, uneven, recipe="fp8")

    # Rank 0 has no tokens, and then also nothing that it wants a gradient for.
    compare(group, inputs, grad, [0, *uneven[1:]])
    compare(group, inputs, grad, [0, *uneven[1:]], trained=None if rank else ())
    compare(group, inputs, grad, uneven, trained=BY_EXPERT if rank else ())

    # The ranks want different gradients, where autograd could let one skip an exchange.
    compare(group, inputs, grad, uneven, checkpointed, trained=BY_EXPERT if rank else ())
    compare(group, inputs, grad, uneven, trained=None if rank else BY_EXPERT, ask=True)
    compare(group, inputs, grad, uneven, trained=["topk_weights" if rank else "x"], ask=True)

    # The last rank receives no tokens, and then no rank does.
    inputs["topk_ids"] %= EXPERTS - EXPERTS // ranks
    compare(group, inputs, grad, uneven)
    compare(group, inputs, grad, [0] * (ranks - 1) + [TOKENS])
    compare(group, inputs | {"topk_ids": torch.full_like(inputs["topk_ids"], -1)}, grad, uneven)

    compare(group, inputs, grad, uneven, partial(torch.compile, backend="eager"))

    assert hybrid.explain(ops.moe, **inputs, group=group).backend == "torch"

    unequal = {name: inputs[name][: 2 + (rank == 1)] for name in BY_EXPERT}
    with pytest.raises(ValueError, match=r"experts in w1 differs between rank 0 and ranks \[1\]"):
        ops.moe(**inputs | unequal, group=group)


def quantized_weights(group):
    rank, share = group.rank(), EXPERTS // group.size()
    inputs, _ = whole_layer()
    inputs |= {name: ops.quantize(inputs[name], "mxfp4") for name in ("w1", "w2")}
    tokens = slice(rank * 10, rank * 10 + 10)
    local = {
        name: value[rank * share : (rank + 1) * share] if name in BY_EXPERT else value[tokens]
        for name, value in inputs.items()
    }
    torch.testing.assert_close(ops.moe(**local, group=group), ops.moe(**inputs)[tokens])


def worker(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 4)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=4, timeout=timedelta(minutes=2)
    )
    pair, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for group in (dist.group.WORLD, pair):
        scenarios(group)
        quantized_weights(group)
        (folder / f"{rank} in a group of {group.size()}.passed").touch()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.offline
@pytest.mark.timeout(300)
def test_two_and_four_ranks_equal_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.set_forkserver_preload([__name__, "torch._dynamo"])  # imports them once
    torch.multiprocessing.start_processes(worker, (tmp_path,), 4, start_method="forkserver")
    assert len(list(tmp_path.glob("*.passed"))) == 8


@pytest.mark.gpu
@pytest.mark.timeout(120, method="thread")
def test_one_rank_on_nccl_equals_no_group(tmp_path, monkeypatch, device):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=device)
    try:
        inputs = moe_inputs()
        inputs["topk_ids"][4] = -1
        grad = torch.randn_like(inputs["x"])
        got = evaluate(partial(ops.moe, group=dist.group.WORLD), inputs, grad)
        torch.testing.assert_close(got, evaluate(ops.moe, inputs, grad))
    finally:
        dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.is_available(), reason="gloo exchanges only CPU tensors")
def test_skipped_choices_do_not_count_when_kernels_are_chosen(tmp_path, monkeypatch, launches):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    inputs = moe_inputs(64, top_k=4)
    inputs["topk_ids"][:, 1:] = -1
    try:
        ops.moe(**inputs, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    assert [problem.m for _, problem in launches] == [64, 64]
