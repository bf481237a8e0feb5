"""Under `batch_invariant`, a row has the same bits in any batch."""

import threading
from functools import partial

import pytest
import torch

import hybrid
from hybrid import GemmConfig, ops
from hybrid._core.architectures import ARCHITECTURES
from tests import reference
from tests.helpers import DEVICE, GPU, HALF, assert_same_bits
from tests.ops.layers import cases
from tests.ops.layers.cases import normal
from tests.ops.quantized_gemm.cases import quantized
from tests.spies import forget_plans, pretend_to_be_on

# On a GPU, K is long enough that the default mode splits it for few rows.
N, K = (1024, 4096) if GPU else (40, 256)
COUNTS = (1, 2, 7, 16, 33, 100, 300, 1000, 2049, 4096) if GPU else (1, 3, 70)
# The weights' format, and the activations'.
FORMATS = [
    (None, None),
    ("fp8_128x128", "fp8_1x128"),
    ("fp8_tensor", "fp8_row"),
    ("fp8_128x128", None),
    ("mxfp8", "mxfp8"),
    ("mxfp4", None),
    ("nvfp4", None),
]


def weight(format, *shape):
    scale = shape[-1] ** -0.5
    return quantized(format, *shape, scale=scale) if format else normal(*shape, scale=scale)


def assert_invariant(function, *per_row, counts=COUNTS):
    """Each smaller batch is the end of the whole one, so its rows also change their places."""
    with hybrid.batch_invariant():
        whole = function(*per_row)
        for count in counts[:-1]:
            part = function(*[t[-count:] for t in per_row])
            assert_same_bits(part, whole[-count:], f"{count} rows")
    return whole


@pytest.mark.parametrize(("format", "of_x"), FORMATS)
def test_a_linear_layer(backend, launches, format, of_x):
    x, w = normal(COUNTS[-1], K), weight(format, N, K)
    got = assert_invariant(partial(ops.linear, weight=w, activation_format=of_x), x)
    assert {name for name, _ in launches} == {backend}
    x = ops.quantize(x, of_x).dequantize(torch.float32) if of_x else x
    w = w.dequantize(torch.float32) if format else w
    own = x.bfloat16() @ w.bfloat16().T if format else x @ w.T
    reference.assert_accurate(got, x.double() @ w.double().T, own, depth=K)


@pytest.mark.parametrize(("format", "of_x"), [*FORMATS[:2], FORMATS[-2]])
def test_a_moe_layer(device, format, of_x):
    """With no backend forced, the default mode has matrix-vector products for few tokens."""
    hidden, inner, counts = (1024, 256, (1, 5, 100, 4096)) if GPU else (128, 128, COUNTS)
    w1, w2 = weight(format, 8, 2 * inner, hidden), weight(format, 8, hidden, inner)
    scores, ids = torch.randn(counts[-1], 8, device=device).softmax(-1).topk(5)
    layer = partial(ops.moe, w1=w1, w2=w2, activation_format=of_x)
    assert_invariant(layer, normal(counts[-1], hidden), ids, scores, counts=counts)


def test_training_gives_the_bits_of_inference():
    inputs, grad = cases.mlp_inputs(), normal(cases.TOKENS, cases.HIDDEN)
    with hybrid.batch_invariant():
        trained = cases.check(ops.mlp, cases.mlp, inputs, grad=grad)["out"]
        assert_same_bits(ops.mlp(**inputs | {"x": inputs["x"][4:5]}), trained[4:5])


def test_odd_sizes_in_fp32():
    """Few rows would otherwise change the backend, and BLAS or a vectorised loop their order."""
    x, w = normal(COUNTS[-1], 1001), normal(1001, 37)
    assert_invariant(lambda x: ops.gemm(x, w, out_dtype=torch.float32), x)
    assert_invariant(lambda x: ops.activation(x, "gelu_tanh"), x.float())


@pytest.mark.parametrize(("format", "of_x"), FORMATS)
def test_hopper_takes_one_path_at_every_size(monkeypatch, format, of_x):
    pytest.importorskip("cutlass")
    pretend_to_be_on(monkeypatch, ARCHITECTURES["sm_90a"].example)
    forget_plans(monkeypatch)

    def path(rows):
        def mlp():
            x, *w = (torch.empty(n, 4096, dtype=torch.bfloat16) for n in (rows, 8192, 4096))
            w = [ops.quantize(each, format) if format else each for each in w]
            ops.mlp(x, *w, activation_format=of_x)

        steps = hybrid.explain(mlp).steps
        gemms = [step.config for step in steps if step.config]
        assert all(config.split_k == 1 and config.tile_m > 16 for config in gemms)
        return [(step.what.split()[0], step.backend) for step in steps]

    with hybrid.batch_invariant():
        assert path(1) == path(200) == path(8192)
    if format == "mxfp4":  # the default mode does differ
        with pytest.raises(AssertionError):
            path(16)


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_128x128", "nvfp4"])
def test_a_format_whose_scales_span_rows_is_refused(format):
    x, w = normal(4, 128), weight(format, 128, 128)
    with hybrid.batch_invariant():
        with pytest.raises(ValueError, match=f"activation_format is '{format}', whose scales"):
            ops.linear(x, w, activation_format=format)
        with pytest.raises(ValueError, match=f"quantize_to is '{format}', whose scales"):
            ops.gemm_act(x, w.T, "relu", quantize_to=format)


def test_split_k_is_refused():
    x = normal(8, 8)
    with hybrid.batch_invariant(), pytest.raises(ValueError, match="split_k is 2; expected 1"):
        ops.gemm(x, x, config=GemmConfig(split_k=2))


@pytest.mark.parametrize("op", [ops.gemm, ops.linear])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_mode_reaches_just_the_calls_in_it(stubs, monkeypatch, op, compiled):
    x = torch.zeros(8, 8, dtype=HALF, device=DEVICE)
    op = torch.compile(op, fullgraph=True, backend="aot_eager") if compiled else op

    def invariant():
        op(x, x)
        return stubs[-1][1].batch_invariant

    assert not invariant()
    with hybrid.batch_invariant():
        assert invariant()
        thread = threading.Thread(target=ops.gemm, args=(x, x))
        thread.start(), thread.join()
        assert not stubs[-1][1].batch_invariant
    assert not invariant()
    monkeypatch.setenv("HYBRID_BATCH_INVARIANT", "1")
    assert invariant()
    with hybrid.batch_invariant(False):
        assert not invariant()


def test_backward_is_left_its_fastest_configs(stubs):
    inputs = {name: t.requires_grad_() for name, t in cases.mlp_inputs().items()}
    with hybrid.batch_invariant():
        ops.mlp(**inputs).sum().backward()
    assert [problem.batch_invariant for _, problem in stubs] == [True] * 2 + [False] * 4


@pytest.mark.gpu
@pytest.mark.timeout(200)
def test_tuned_configs_keep_the_bits(monkeypatch, tmp_path):
    monkeypatch.setattr("hybrid._plan.autotune._MOST_TILES", 2)
    monkeypatch.setattr("hybrid._plan.tuned_configs.store", remember)
    x, w = normal(300, K), weight(None, N, K)
    with hybrid.batch_invariant():
        untuned = ops.linear(x, w)
        with hybrid.autotune():
            assert_same_bits(ops.linear(x[:2], w), untuned[:2])


def remember(key, config):
    """Keeps a tuned config out of the user's cache folder."""
    assert config.split_k == 1
    hybrid._plan.tuned_configs._known[key] = config
