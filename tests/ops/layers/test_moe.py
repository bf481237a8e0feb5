import math

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid._core.problem import Epilogue, Grouping
from tests import reference
from tests.helpers import HALF, assert_same_bits

from . import cases
from .cases import EXPERTS, HIDDEN, INNER, TOKENS, TOP_K, check, evaluate, moe_inputs, normal

GPT_OSS = {"activation": "swiglu_oai", "gate_interleave": 1}


def gpt_oss_inputs(**options):
    inputs = moe_inputs(bias=True, transposed=True, **options) | GPT_OSS
    inputs["x"] *= 3  # reaches the clamps
    # The slope jumps at a clamp, so keep the preactivation exact in every dtype.
    for name, step in (("x", 1), ("w1", 1 / 16), ("b1", 1 / 16)):
        inputs[name].div_(step).round_().mul_(step)
    return inputs


@pytest.mark.sanitize
@pytest.mark.parametrize("router_dtype", [HALF, torch.float32])
def test_output_and_gradients(backend, launches, router_dtype):
    check(ops.moe, cases.moe, moe_inputs(router_dtype=router_dtype))
    assert {name for name, _ in launches} == {backend}
    assert [(p.epilogue, p.grouping, p.layouts.a_idx is not None) for _, p in launches] == [
        (Epilogue.ACT, Grouping.VARLEN_M, True),
        (Epilogue.LINEAR, Grouping.VARLEN_M, False),
        (Epilogue.DACT, Grouping.VARLEN_M, True),
        (Epilogue.LINEAR, Grouping.VARLEN_K, True),
        (Epilogue.LINEAR, Grouping.VARLEN_M, False),
        (Epilogue.LINEAR, Grouping.VARLEN_K, True),
    ]


def test_transposed_interleaved_biased_and_clamped(backend):
    inputs = gpt_oss_inputs()
    got = check(ops.moe, cases.moe, inputs)
    assert [got[w].stride() for w in ("w1", "w2")] == [inputs[w].stride() for w in ("w1", "w2")]


def test_no_gate():
    check(ops.moe, cases.moe, moe_inputs(gated=False) | {"activation": "relu_sq"})


@pytest.mark.sanitize
@pytest.mark.parametrize("make", [moe_inputs, gpt_oss_inputs])
def test_skipped_repeated_and_unweighted_choices(backend, make):
    inputs = make()
    ids, weights = inputs["topk_ids"], inputs["topk_weights"]
    ids[ids == 2] = EXPERTS  # an expert with no tokens
    ids[::7, 0] = -1
    ids[5] = 2**32 + 1  # a token with no experts
    ids[10:20, 1] = ids[10:20, 2]
    weights[20:40, 1] = 0
    skipped = (ids < 0) | (ids >= EXPERTS)
    weights[skipped] = math.nan
    got = check(ops.moe, cases.moe, inputs)
    for zero in (got["out"][5], got["x"][5], got["w1"][2], got["topk_weights"][skipped]):
        assert not zero.any()


def test_a_token_with_no_experts_may_be_nan(backend):
    inputs, grad = gpt_oss_inputs(), normal(TOKENS, HIDDEN)
    inputs["topk_ids"][[0, -1]] = EXPERTS
    clean = evaluate(ops.moe, inputs, grad)
    inputs["x"][[0, -1]] = grad[[0, -1]] = math.nan
    for name, value in evaluate(ops.moe, inputs, grad).items():
        assert_same_bits(value, clean[name], name)


@pytest.mark.parametrize("case", ["no tokens", "no choices", "all skipped"])
def test_nothing_to_compute(backend, launches, case):
    inputs = gpt_oss_inputs(
        tokens=0 if case == "no tokens" else TOKENS, top_k=0 if case == "no choices" else TOP_K
    )
    inputs["topk_ids"].fill_(EXPERTS)
    cases.poison_free_memory()
    for name, value in evaluate(ops.moe, inputs, torch.randn_like(inputs["x"])).items():
        assert value.shape == inputs["x" if name == "out" else name].shape
        assert not value.any(), name
    assert [name for name, _ in launches] == [backend] * (6 if case == "all skipped" else 0)


@pytest.mark.parametrize(
    ("trained", "gemms"),
    [("x", 2), ("w1", 2), ("b1", 1), ("w2", 1), ("b2", 0), ("topk_weights", 1)],
)
def test_computes_only_the_gradient_that_is_needed(launches, trained, gemms):
    check(ops.moe, cases.moe, gpt_oss_inputs(), [trained])
    assert len(launches) == 2 + gemms


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tokens", [17, 32])
def test_inference_stores_no_preactivation(backend, launches, mode, tokens):
    inputs = moe_inputs(tokens)
    inputs["w1"].requires_grad_()
    with mode():
        out = ops.moe(**inputs)
        wide = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
        reference.assert_accurate(out, cases.moe(**wide), cases.moe(**inputs))
    assert [name for name, _ in launches] == [backend] * 2
    assert launches[0][1].layouts.out is None


def test_keeps_the_preactivation_and_the_routing():
    inputs = moe_inputs()
    given = {t.untyped_storage().data_ptr() for t in inputs.values()}
    kept = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = 0 if storage.data_ptr() in given else storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        evaluate(ops.moe, inputs, normal(TOKENS, HIDDEN))
    preact = TOKENS * TOP_K * 2 * INNER * HALF.itemsize
    assert preact <= sum(kept.values()) <= 1.1 * preact


@pytest.mark.gpu
def test_at_scale_within_the_memory_bound(backend):
    inputs = moe_inputs(4096, 16, 4, hidden=2048, inner=768)
    check(ops.moe, cases.moe, inputs)
    for name in ("x", "w1", "w2", "topk_weights"):
        inputs[name].requires_grad_()
    before = torch.cuda.memory_allocated()
    out = ops.moe(**inputs)
    preact = 4096 * 4 * 2 * 768 * HALF.itemsize
    assert torch.cuda.memory_allocated() - before - out.nbytes <= 1.1 * preact


def test_views_give_the_same_bits_as_clean_tensors(backend):
    inputs = moe_inputs()
    grad = normal(HIDDEN).expand(TOKENS, HIDDEN)
    clean = evaluate(ops.moe, inputs, grad.contiguous())
    views = {
        name: inputs[name].repeat_interleave(2, -1)[:, ::2].unflatten(0, (3, -1))
        for name in ("x", "topk_ids", "topk_weights")
    }
    views["topk_ids"] = views["topk_ids"].int()
    for name, value in evaluate(ops.moe, inputs | views, grad.unflatten(0, (3, -1))).items():
        assert value.shape == (inputs | views)["x" if name == "out" else name].shape
        assert_same_bits(value.reshape(clean[name].shape), clean[name], name)


def test_one_token_with_no_leading_dimension():
    inputs = moe_inputs(1)
    bare = {name: inputs[name][0] for name in ("x", "topk_ids", "topk_weights")}
    assert_same_bits(ops.moe(**inputs | bare), ops.moe(**inputs)[0])


def test_two_backward_passes_agree_whatever_free_memory_holds(backend):
    inputs, grad = gpt_oss_inputs(), normal(TOKENS, HIDDEN)
    inputs["topk_ids"][::3, 1] = EXPERTS
    names = ("x", "topk_weights", "w1", "b1", "w2", "b2")
    leaves = [inputs[name].requires_grad_() for name in names]
    cases.poison_free_memory()
    out = ops.moe(**inputs)
    passes = []
    for poison in (math.nan, 6e4):
        cases.poison_free_memory(poison)
        passes.append(torch.autograd.grad(out, leaves, grad, retain_graph=True))
    assert all(gradient.isfinite().all() for gradient in passes[0])
    assert_same_bits(*passes)


@pytest.mark.gpu
def test_cuda_graph_replays_forward_and_backward_with_new_routing(backend):
    inputs, grad = gpt_oss_inputs(), normal(TOKENS, HIDDEN)
    evaluate(ops.moe, inputs, grad)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = evaluate(ops.moe, inputs, grad)
    for highest in (EXPERTS, 1, 2 * EXPERTS):
        inputs["topk_ids"].random_(highest)
        inputs["x"].normal_()
        graph.replay()
        for name, value in evaluate(ops.moe, inputs, grad).items():
            assert_same_bits(captured[name], value, name)


def test_explain_lists_each_step_and_launches_nothing(backend, launches):
    plan = hybrid.explain(ops.moe, **moe_inputs())
    light = "torch" if backend == "torch" else "triton"
    assert [step.backend for step in plan.steps] == [light, backend, backend, light]
    assert not launches


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("x", lambda x: x.double(), TypeError),
        ("x", lambda x: x[0, 0], ValueError),
        ("topk_ids", lambda ids: ids.float(), TypeError),
        ("topk_ids", lambda ids: ids[1:], ValueError),
        ("topk_ids", lambda ids: ids.tolist(), TypeError),
        ("topk_weights", lambda weights: weights[:, :1], ValueError),
        ("topk_weights", lambda weights: weights.to("meta"), ValueError),
        ("w1", lambda w: w.float(), TypeError),
        ("w1", lambda w: w[0], ValueError),
        ("w1", lambda w: w.mT, ValueError),
        ("w2", lambda w: w[1:], ValueError),
        ("w2", lambda w: w.mT, ValueError),
        ("b1", lambda b: b[0], ValueError),
        ("b2", lambda b: b[:, 1:], ValueError),
        ("activation", lambda _: "swish", ValueError),
        ("gate_interleave", lambda _: 2, ValueError),
        ("backend", lambda _: "cublas", ValueError),
        ("group", lambda _: 0, TypeError),
    ],
)
def test_bad_argument_is_named_before_any_launch(launches, name, change, error):
    inputs = moe_inputs(bias=True)
    with pytest.raises(error, match=rf"^{name} .*expected"):
        ops.moe(**inputs | {name: change(inputs.get(name))})
    assert not launches


@pytest.mark.parametrize("trained", [None, ["w2"]])
def test_small_fp16_activations_and_weights_do_not_underflow(backend, trained):
    inputs = moe_inputs(bias=True, dtype=torch.float16, router_dtype=torch.float32)
    del inputs["b1"]
    inputs["x"] *= 0.03
    inputs["topk_weights"] *= torch.where(inputs["topk_ids"] == 0, 1, 0.002)
    inputs["topk_ids"][::7, 0] = -1
    loss_scaled = normal(TOKENS, HIDDEN, scale=500, dtype=torch.float16)
    got = check(ops.moe, cases.moe, inputs, trained, loss_scaled)
    # Expert 0's gradient is far larger than the others', so each is also judged alone.
    exact, own = (
        evaluate(cases.moe, inputs, loss_scaled, ["w2"], dtype) for dtype in (torch.float64, None)
    )
    for expert in range(EXPERTS):
        reference.assert_accurate(*(found["w2"][expert] for found in (got, exact, own)))
