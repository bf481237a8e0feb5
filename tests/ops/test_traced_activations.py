"""`hybrid.Activation`, against its own function under autograd in float64."""

import copy
import io
import math
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import Activation, ops
from tests import reference
from tests.helpers import DEVICE, GPU, HALF, assert_same_bits, randn

from .calls import Case
from .layers import cases
from .traced_activations import GATED, PLAIN, clamped_swiglu, every_primitive, logic, new_gelu

FUNCTIONS = PLAIN | GATED
# The kinks of all the functions, the seams between series and closed forms, and the tails.
SIZES = [1e-12, 1e-6, 1e-3, 0.1, 0.399, 0.4, 0.499, 0.5, 0.8, 1, 1.5, 2, 3, 4.5, 6, 9.9, 10.1, 19]
SIZES += [21, 40, 80, 100, 1e3, 3e4]
POINTS = [0.0, *SIZES, *(-size for size in SIZES)]
# Their definitions do not cancel, so even the smallest values must be right.
RELATIVE = {"quick_gelu", "mish", "softplus", "logsigmoid", "tanh", "elu", "signed_log", "gaussian"}
IN_GEMMS = sorted(RELATIVE - {"quick_gelu", "logsigmoid"})
IN_GEMMS += ["new_gelu", "hardswish", "powers", "clamped_swiglu", "logic", "every_primitive"]


def points(name):
    """(56, 56), or twice as wide with every pair of gate and up."""
    x = F.pad(torch.tensor(POINTS, device=DEVICE), (0, 56 - len(POINTS))).expand(56, 56)
    return torch.cat([x, x.T], 1) if name in GATED else x.contiguous()


def assert_matches_autograd(name, x, value, slopes):
    """Each element, to a few fp32 roundings of it, or of the terms that cancel in it."""
    x = x.double().requires_grad_()
    inputs = x.chunk(2, 1) if name in GATED else [x]
    exact = FUNCTIONS[name](*(t.clone() for t in inputs))
    (exact_slopes,) = torch.autograd.grad(exact.sum(), x)
    terms = math.prod(t.detach().abs().clamp(1, 10 if name in PLAIN else None) for t in inputs)
    for got, expected, slack in [
        (value, exact.detach(), 1e-36 if name in RELATIVE else 1e-6 * terms),
        (slopes, exact_slopes, 4e-6 * terms.repeat(1, len(inputs))),
    ]:
        wrong = ~((got - expected).abs() <= 2e-5 * expected.abs() + slack)
        wrong &= expected.isfinite()
        at = wrong.nonzero()[:4].tolist()
        assert not at, [(x[i, j].item(), got[i, j].item(), expected[i, j].item()) for i, j in at]
        assert expected.isfinite().float().mean() > 0.9


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("light", ["torch", "triton"])
def test_values_and_slopes_at_kinks_and_in_tails(name, light):
    x = points(name).requires_grad_()
    call = partial(ops.activation, x, Activation(FUNCTIONS[name]), backend=light)
    assert hybrid.explain(call).backend == light
    value = call()
    (slopes,) = torch.autograd.grad(value.sum(), x)
    assert_matches_autograd(name, x.detach(), value.detach(), slopes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", IN_GEMMS)
def test_the_same_in_a_gemm_epilogue(name, backend, launches):
    x, eighths = points(name), torch.full((56, 64), 1 / 8, dtype=HALF, device=DEVICE)
    activation = Activation(FUNCTIONS[name])
    slopes, value, _ = ops.gemm_dact(eighths, eighths.T, x, activation, out_dtype=torch.float32)
    assert [ran for ran, _ in launches] == [backend]
    assert_matches_autograd(name, x, value, slopes)


@pytest.fixture
def traced(monkeypatch):
    """Makes an `Activation` that the reference knows too."""

    def make(function):
        activation = Activation(function)
        table = reference.GATED if function in GATED.values() else reference.ELEMENTWISE
        monkeypatch.setitem(table, activation, function)
        return activation

    return make


@pytest.mark.sanitize
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "case",
    [
        Case("gemm_act", "dense", "bias out", new_gelu),
        Case("gemm_act", "cu_seqlens_m", "a_idx row_scale amax", logic, 1),
        Case("gemm_dact", "cu_seqlens_m", "row_scale out", clamped_swiglu),
    ],
    ids=lambda case: f"{case.op}-{case.activation.__name__}",
)
def test_gemms_keep_their_whole_contract(case, traced, backend):
    case.but(activation=traced(case.activation)).check(backend)


@pytest.mark.parametrize("layer", ["mlp", "moe"])
def test_layers_and_their_gradients(layer, traced, backend, launches):
    inputs = getattr(cases, f"{layer}_inputs")(bias=True)
    inputs |= {"x": 2 * inputs["x"], "activation": traced(GATED["exact_geglu"])}
    cases.check(getattr(ops, layer), getattr(cases, layer), inputs)
    assert [ran for ran, _ in launches] == [backend] * 6


def test_a_few_tokens_without_gradients(traced):
    inputs = cases.moe_inputs(tokens=1) | {"activation": traced(clamped_swiglu)}
    wide = {k: v.double() if k[0] in "xw" else v for k, v in inputs.items()}
    got = ops.moe(**inputs, backend=None if GPU else "triton")
    reference.assert_accurate(got, cases.moe(**wide), cases.moe(**inputs), depth=cases.HIDDEN)


@pytest.mark.parametrize("name", ["clamped_swiglu", "maxout", "relu6", "tanh", "mish"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("light", ["torch", "triton"])
def test_nan_passes_through(name, light):
    x = torch.tensor([[math.nan, 1.0], [1.0, math.nan]], device=DEVICE)
    expected = FUNCTIONS[name](*(x.chunk(2, 1) if name in GATED else [x]))
    got = ops.activation(x, Activation(FUNCTIONS[name]), backend=light)
    torch.testing.assert_close(got, expected, equal_nan=True)


def test_it_is_identified_by_what_it_computes():
    def limited(limit):
        return Activation(lambda gate, up: F.silu(gate.clamp(max=limit)) * up.clamp(-3, 3))

    commuted = Activation(lambda a, b: torch.clip(b, -3.0, 3.0) * torch.nn.SiLU()(a.clamp(None, 3)))
    assert len({limited(3), commuted, Activation(clamped_swiglu)}) == 1
    assert limited(3) != limited(3.0001)
    x = randn(4, 16, scale=4)
    assert not torch.equal(ops.activation(x, limited(3)), ops.activation(x, limited(1)))


@pytest.mark.parametrize("name", [*reference.ELEMENTWISE, *reference.GATED][1:-1])
def test_a_named_activation_that_is_spelled_out_shares_its_kernels(name):
    function, x = (reference.ELEMENTWISE | reference.GATED)[name], randn(8, 8)
    plans = (hybrid.explain(ops.gemm_act, x, x, a) for a in (Activation(function), name))
    assert len({plan.steps[-1].problem for plan in plans}) == 1


SCALE, BUFFER = torch.tensor(2.0), torch.zeros(3, 4)


def with_hook(hook):
    def function(x):
        x.register_hook(hook)
        return x.tanh()

    return function


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x / x.sum(-1, keepdim=True), "aten.sum"),
        (lambda x: x.softmax(-1), "softmax"),
        (lambda x: F.layer_norm(x, x.shape[-1:]), "layer_norm"),
        (lambda x: x.flip(-1), "aten.flip"),
        (lambda x: x.t().t(), "aten.t"),
        (lambda x: x * torch.arange(x.shape[-1]), "aten.arange"),
        (lambda gate, up: torch.lgamma(gate) * up, "aten.lgamma"),
        (lambda x: x if (x > 0).all() else -x, "aten.all"),
        (lambda x: x.int().float(), "int32"),
        (lambda x: x * ((x > 0) * 3 // 2), "floor_divide"),
        (lambda x: x * SCALE, "aten.mul a parameter"),
        (torch.nn.PReLU(), "a parameter"),
        (torch.nn.Dropout(), "bernoulli"),
        (lambda x: x / x.shape[-1], "shape"),
        (lambda x: x * x.ndim, "shape"),
        (lambda x: x.view(-1, x.shape[-1]), "aten.view, which changes its shape"),
        (lambda x: x / float(x.detach().numpy().max()), "values"),
        (lambda x: x if x > 0 else -x, "Boolean value"),
        (lambda x: BUFFER.copy_(x), "aten.copy_ a parameter"),
        (lambda x: x.to(torch.float8_e4m3fn).float(), "float8_e4m3fn"),
        (lambda x: x.bfloat16().view(torch.float16), "its bits"),
        (lambda x: x * ((x > 0).byte() - 1), "aten.sub, on torch.uint8"),
        (lambda x: x * (-(x > 0).int()).byte(), "to torch.uint8"),
        (lambda x: x * (x > 0).int().masked_fill(x > 1, 2.5), "aten.masked_fill"),
        (lambda x: x * ((x > 0) & (2 * (x > 1))), "bitwise_and"),
        (lambda x: x / (x.abs() + 1e-40), "constant 1e-40"),
        (with_hook(lambda grad: grad.clamp(-1, 1)), "not linear"),
        (with_hook(lambda grad: grad * grad), "not linear"),
        (with_hook(torch.ones_like), "not linear"),
        (torch.mul, "missing 1 required"),
        (lambda x: x > 0, "returns torch.bool"),
        (lambda x: (x, x), "returns tuple"),
        (torch.ones_like, "constant"),
        (lambda x, y, z: x, "one tensor, or two"),
    ],
)
def test_what_cannot_be_fused_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        Activation(function)


@pytest.mark.parametrize("activation", [F.silu, "x: return print(x), 1.0", "x: return x.T, 1.0"])
def test_ops_take_no_bare_function_and_no_code(activation):
    with pytest.raises(ValueError, match=r"activation is .*hybrid\.Activation"):
        ops.activation(randn(2, 2), activation)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
        partial(torch.autograd.set_detect_anomaly, True),
        torch._subclasses.FakeTensorMode,
    ],
)
def test_the_callers_modes_do_not_reach_the_trace(mode):
    with mode():
        inside = Activation(every_primitive)
    assert inside == Activation(every_primitive)


def test_it_may_be_made_inside_a_checkpoint():
    x = randn(4, 8, dtype=torch.float32).requires_grad_()
    made = iter([partial(Activation, new_gelu), partial(copy.copy, Activation(new_gelu))])
    y = checkpoint(lambda x: ops.activation(x, next(made)()), x, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), x) for t in (y, new_gelu(x))))


def test_copies_and_saved_ones_are_equal():
    activation, file = Activation(lambda x: x * torch.tanh(x)), io.BytesIO()
    torch.save(activation, file)
    file.seek(0)
    assert activation == torch.load(file) == copy.deepcopy(activation)


@pytest.mark.offline
def test_another_process_finds_the_same_kernel_in_the_cache():
    """As the processes that compile in the background must."""
    pytest.importorskip("cutlass")
    from hybrid._cli.dry_run import kernels
    from hybrid._core.architectures import ARCHITECTURES
    from hybrid.cute_kernels.cache import entry

    def variant(function):
        x, activation = partial(torch.empty, 256, 256, dtype=torch.bfloat16), Activation(function)
        call = lambda: ops.gemm_act(x(), x().T, activation)  # noqa: E731
        return kernels(call, ARCHITECTURES["sm_90a"], any_size=False)[0]

    script = (
        "import pickle, sys; from hybrid.cute_kernels.cache import entry, load_kernel;"
        "variant = pickle.load(sys.stdin.buffer); load_kernel(variant, 'sm_90a');"
        "print(entry(variant, 'sm_90a'))"
    )
    ours = variant(every_primitive)
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(ours))
    path = entry(ours, "sm_90a")
    assert printed.decode().strip() == str(path) and path.exists()
    assert path != entry(variant(clamped_swiglu), "sm_90a")


@pytest.mark.parametrize("layer", ["mlp", "moe"])
def test_compiled_code_follows_the_activation_that_it_is_given(layer):
    torch.compiler.reset()
    op, inputs = getattr(ops, layer), getattr(cases, f"{layer}_inputs")(bias=True)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="aot_eager")
    grad = torch.randn_like(inputs["x"])
    for name in ("exact_geglu", "clamped_swiglu")[: 1 if GPU and layer == "moe" else 2]:
        inputs["activation"] = Activation(GATED[name])
        got, expected = (cases.evaluate(f, inputs, grad).values() for f in (compiled, op))
        assert_same_bits(tuple(got), tuple(expected))


def test_it_may_be_made_in_compiled_code():
    def run(x):
        activation = Activation(lambda gate, up: torch.tanh(gate) * up)
        return ops.activation(x, activation), ops.gemm_act(x, x.T, activation, backend="torch")[1]

    x = randn(8, 16)
    assert_same_bits(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))
