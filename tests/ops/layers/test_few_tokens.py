"""Inference on very few tokens, which runs as two launches of matrix-vector products."""

import gc
import math
import weakref
from unittest import mock

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid._core.architectures import ARCHITECTURES
from hybrid.triton_kernels.launch import Launcher
from tests import reference
from tests.helpers import DEVICE, GPU, HALF, assert_same_bits, randn
from tests.ops.quantized_gemm.cases import values, weights
from tests.spies import forget_plans, pretend_to_be_on

from . import cases
from .cases import mlp_inputs, moe_inputs, normal, poison_free_memory

EXPERTS = 6
# No size is whole blocks or whole steps. The interpreter takes a while over each program.
TOKENS, SMALL = 3 if GPU else 2, {"hidden": 24, "inner": 8}
SIZES = {"hidden": 4256, "inner": 1184} if GPU else SMALL
BLOCKS = SIZES if GPU else {"hidden": 160, "inner": 32}


@pytest.fixture(autouse=True)
def _triton():
    with hybrid.use_backend(None if GPU else "triton"):
        yield


def run(op, inputs):
    """The op's result, which must come from two launches of the kernel."""
    poison_free_memory()
    with mock.patch.object(
        Launcher, "__call__", autospec=True, side_effect=Launcher.__call__
    ) as spy:
        out = op(**inputs)
    assert [call.args[0].kernel.__name__ for call in spy.call_args_list] == ["gemv_kernel"] * 2
    return out


def expected(dtype, x, w1, w2, topk_ids=None, topk_weights=None, activation_format=None, **options):
    """Computed in `dtype`. An activation is rounded to that of x before it is quantized."""

    def project(a, w, bias):
        if activation_format:
            a = values(ops.quantize(a.to(x.dtype), activation_format, backend="torch"))
        return cases.linear(a.to(dtype), values(w).to(dtype), bias)

    def mlp(w1, w2, b1, b2):
        gating = options.get("activation", "swiglu"), options.get("gate_interleave")
        return project(reference.activation(project(x, w1, b1), *gating), w2, b2)

    parameters = w1, w2, options.get("b1"), options.get("b2")
    if topk_ids is None:
        return mlp(*parameters)
    out = torch.zeros_like(x, dtype=dtype)
    for e in range(w1.shape[0]):
        share = topk_weights.where(topk_ids == e, 0).sum(-1, keepdim=True).to(dtype)
        out += share * mlp(*[None if t is None else t[e] for t in parameters])
    return out


def check(op, inputs):
    got, exact = run(op, inputs), expected(torch.float64, **inputs)
    assert got.dtype == inputs["x"].dtype
    if inputs.get("activation_format"):  # PyTorch's errors would move values to other e4m3 codes
        reference.assert_accurate(got, exact, exact.to(torch.bfloat16))
    else:
        reference.assert_accurate(got, exact, expected(got.dtype, **inputs))
    return got


def quantize_weights(inputs, w1_format, w2_format):
    formats = {"w1": w1_format, "w2": w2_format}
    return inputs | {name: weights(f, *inputs[name].shape) for name, f in formats.items() if f}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("activation", "gate_interleave"),
    [("swiglu", None), ("swiglu_oai", 1), ("geglu", 32), ("relu_sq", None)],
)
def test_activations_and_gate_layouts(activation, gate_interleave):
    sizes = SIZES | ({"inner": 64} if gate_interleave == 32 else {})
    inputs = moe_inputs(TOKENS, EXPERTS, 2, gated="glu" in activation, bias=True, **sizes)
    check(ops.moe, inputs | {"activation": activation, "gate_interleave": gate_interleave})


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("w1_format", "w2_format", "activation_format"),
    [
        ("fp8_128x128", "fp8_1x128", None),
        ("fp8_128x128", "fp8_128x128", "fp8_1x128"),
        ("fp8_row", "fp8_tensor", "fp8_row"),
        ("mxfp4", "mxfp4", None),
        ("mxfp8", "mxfp4", "mxfp8"),
        ("nvfp4", "nvfp4", None),
        (None, "mxfp8_e5m2", None),
        ("int4 32 float16 zeros", "int4 row bfloat16", None),
    ],
)
def test_formats(w1_format, w2_format, activation_format):
    inputs = moe_inputs(2 if GPU else 1, EXPERTS, 3, bias=True, **BLOCKS)
    inputs["topk_ids"][0, 1] = -1
    inputs = quantize_weights(inputs, w1_format, w2_format)
    check(ops.moe, inputs | {"activation_format": activation_format})


@pytest.mark.sanitize
@pytest.mark.parametrize("activation_format", [None, "fp8_1x128"])
def test_mlp(activation_format):
    inputs = mlp_inputs(2, bias=True, **BLOCKS)
    inputs |= {"w2": inputs["w2"][:40], "b2": inputs["b2"][:40]}
    if activation_format:
        inputs = quantize_weights(inputs, "fp8_128x128", "fp8_128x128")
    check(ops.mlp, inputs | {"activation_format": activation_format})


@pytest.mark.sanitize
def test_strides_and_other_dtypes():
    inputs = moe_inputs(TOKENS, EXPERTS, 3, bias=True, dtype=torch.float16, **SIZES)
    for name in ("x", "w1", "w2"):
        inputs[name] = torch.nn.functional.pad(inputs[name], (8, 8), value=math.nan)[..., 8:-8]
    dtypes = {"topk_ids": torch.int32, "topk_weights": torch.float32, "b1": torch.float32}
    for name, dtype in (dtypes | {"b2": torch.float16}).items():
        inputs[name] = inputs[name].to(dtype).T.contiguous().T
    check(ops.moe, inputs)


def test_the_most_choices_with_repeats():
    ids = torch.randint(EXPERTS, (1, 32), device=DEVICE)
    inputs = moe_inputs(1, EXPERTS, 1, bias=True, **SMALL)
    check(ops.moe, inputs | {"topk_ids": ids, "topk_weights": normal(1, 32)})


@pytest.mark.sanitize
@pytest.mark.parametrize("format", [None, "fp8_row"])
def test_nan_stays_in_its_token_and_skipped_choices_reach_nothing(format):
    inputs = moe_inputs(3, EXPERTS, 3, bias=True, hidden=32, inner=16)
    inputs = quantize_weights(inputs, format, format) | {"activation_format": format}
    inputs["topk_ids"][:] = torch.tensor([[2**32 + 1, 2, -1], [EXPERTS, -1, -(2**32)], [3, -7, -1]])
    clean = check(ops.moe, inputs)
    inputs["x"][1:, 5] = inputs["topk_weights"][1] = inputs["topk_weights"][0, ::2] = math.nan
    for name in ("b1", "b2") if format else ("b1", "b2", "w1", "w2"):
        inputs[name][:2] = math.nan
    got = run(ops.moe, inputs)
    assert_same_bits(got[:2], clean[:2])
    assert got[0].any() and not got[1].any() and got[2].isnan().all()


def test_no_tokens():
    assert run(ops.moe, moe_inputs(0, **SMALL)).shape == (0, SMALL["hidden"])


def test_a_plan_keeps_no_tensor(monkeypatch):
    forget_plans(monkeypatch)
    inputs = moe_inputs(1, bias=True, **SMALL)
    held = [weakref.ref(t.untyped_storage()) for t in (*inputs.values(), ops.moe(**inputs))]
    del inputs
    gc.collect()  # the interpreter leaves cycles
    assert [storage() for storage in held] == [None] * len(held)


def steps(inputs):
    return [step.what.split()[0] for step in hybrid.explain(ops.moe, **inputs).steps]


def test_explain_and_compile():
    inputs = moe_inputs(TOKENS, **SMALL)
    assert steps(inputs) == ["gemv_act", "gemv"]
    assert hybrid.explain(ops.moe, **inputs).backend == "triton"
    compiled = torch.compile(ops.moe, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(**inputs), run(ops.moe, inputs))


def large_weights():
    shapes = {"w1": (1, 2**18, cases.HIDDEN), "w2": (1, cases.HIDDEN, 2**17)}
    return {name: torch.empty(shape, dtype=HALF, device=DEVICE) for name, shape in shapes.items()}


GEMMS = {
    "many tokens": lambda: moe_inputs(17),
    "large experts read twice": lambda: moe_inputs(8, 1, 1) | large_weights(),
    "many choices": lambda: moe_inputs(1, 40, 33),
    "fp32": lambda: moe_inputs(1, dtype=torch.float32),
    "transposed weights": lambda: moe_inputs(1, transposed=True),
    "odd size": lambda: moe_inputs(1, inner=60),
    "misaligned x": lambda: moe_inputs(1) | {"x": randn(1, cases.HIDDEN, offset=1)},
    "shared scales": lambda: (
        quantize_weights(moe_inputs(1), "nvfp4", "nvfp4") | {"activation_format": "nvfp4"}
    ),
    "torch is forced": lambda: moe_inputs(1) | {"backend": "torch"},
}


@pytest.mark.parametrize("case", GEMMS)
def test_other_calls_take_the_gemms(case):
    assert "gemm_act" in steps(GEMMS[case]())


def test_a_forced_cute_backend_is_kept(monkeypatch):
    pytest.importorskip("cutlass")
    pretend_to_be_on(monkeypatch, ARCHITECTURES["sm_90a"].example)
    assert hybrid.explain(ops.moe, **moe_inputs(1), backend="cute_sm90").backend == "cute_sm90"


def test_training_takes_the_gemms(launches):
    cases.check(ops.moe, cases.moe, moe_inputs(1))
    assert len(launches) == 6


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_a_graph_of_layers_that_feed_each_other_replays_with_new_routing(format):
    """The second launch reads the routing before it waits, so that is written as late as can be."""
    inputs = quantize_weights(moe_inputs(2, 32, 4, hidden=2048, inner=512), format, format)

    def layers(step):
        x = inputs["x"]
        for _ in range(4):
            ids = step(x[:, :32].topk(4).indices)
            x = step(ops.moe(**inputs | {"x": step(x / x.std()), "topk_ids": ids + 0}))
            x = step(ops.moe(**inputs | {"x": x, "topk_ids": ids}))
        return x

    def synchronized(result):
        torch.cuda.synchronize()
        return result

    assert steps(inputs) == ["gemv_act", "gemv"]
    layers(synchronized)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = layers(lambda result: result)
    for _ in range(20):
        inputs["x"].normal_()
        graph.replay()
        assert_same_bits(got, layers(synchronized))
    assert got.dtype == HALF and got.isfinite().all() and got.any()


@pytest.mark.gpu
def test_an_expert_past_two_billion_elements():
    inputs = moe_inputs(1, 1, 1, hidden=2048, inner=1024)
    wide = {name: inputs[name].new_empty(1100, *inputs[name].shape[1:]) for name in ("w1", "w2")}
    for name, tensor in wide.items():
        tensor[-1] = inputs[name][0]
    got = run(ops.moe, inputs | wide | {"topk_ids": inputs["topk_ids"] + 1099})
    assert_same_bits(got, check(ops.moe, inputs))
