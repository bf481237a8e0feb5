"""The kernels compile for each GPU, fit it, use its fast instructions, and have few variants."""

import pytest
import torch

from hybrid import GemmConfig, ops

from .offline import DEVICES, compiled

pytestmark = [pytest.mark.offline, pytest.mark.timeout(300)]
N = 4096


def x(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def fp32(*shape):
    return x(*shape, dtype=torch.float32)


def ints(*shape):
    return x(*shape, dtype=torch.int32)


def sizes():
    for m, n, k, groups in [
        (1, 64, 64, 2),
        (16, 72, 8, 16),
        (17, 1024, 4104, 17),
        (5, 8, 48, 4096),
    ]:
        ops.gemm(x(m + 1, k), x(groups, n, k).mT, cu_seqlens_m=ints(groups + 1))
        ops.activation(x(m + 1, 2 * n + 512), "swiglu")
        ops.route(ints(m, 2), groups)


def tma_sizes():
    config = GemmConfig(tile_m=128, tile_n=256, split_k=1)
    for m, n, k, groups in [(1, 8, 8, 1), (129, 264, 72, 16), (N, N, N, 3)]:
        ops.gemm(x(groups, m, k), x(groups, n, k).mT, config=config)


CASES = {
    "plain": lambda: ops.gemm(x(2 * N, N), x(2 * N, N).T),
    "paired": lambda: ops.gemm(
        x(N, N).T, x(N, N), bias=x(N), config=GemmConfig(tile_m=128, tile_n=128)
    ),
    "dense": lambda: ops.gemm(x(2 * N, N), x(2 * N, N).T, c=x(2 * N, 2 * N), bias=x(2 * N)),
    "few_rows": lambda: ops.gemm(x(16, 14336), x(N, 14336).T),
    "dact": lambda: ops.gemm_dact(
        x(N, N), x(8, N, N), x(N, 2 * N), "swiglu", row_scale=fp32(N), amax=fp32(8),
        cu_seqlens_m=ints(9),
    ),
    "fp32": lambda: ops.gemm(fp32(N, N), fp32(N, N).T),
    "wgrad": lambda: ops.gemm(x(N, N).T, x(4 * N, N), cu_seqlens_k=ints(9), a_idx=ints(4 * N)),
    "gather": lambda: ops.gemm_act(
        x(N, N), x(8, N, N), "swiglu", gate_interleave=32, store_preact=False,
        cu_seqlens_m=ints(9), a_idx=ints(4 * N),
    ),
    "alternating": lambda: ops.gemm_act(x(N, N), x(N, N).T, "geglu", gate_interleave=1, bias=x(N)),
    "masked": lambda: ops.gemm(x(8, 512, N), x(8, N, N).mT, masked_m=ints(8), signals=ints(8)),
    "symmetric": lambda: ops.gemm_symmetric(x(2 * N, N)),
    "long_sum": lambda: ops.gemm(x(16 * N, N).T, x(16 * N, N), out_dtype=torch.float32),
    "activation": lambda: [
        (
            ops.activation(x(N, N), "swiglu", gate_interleave=interleave),
            ops.dactivation(x(N, N // 2), x(N, N), "swiglu", gate_interleave=interleave),
        )
        for interleave in (None, 1, 32)
    ],
    "route": lambda: [ops.route(ints(tokens, 8), 128) for tokens in (32, N)],
    "sizes": sizes,
    "tma_sizes": tma_sizes,
}  # fmt: skip
EVERYWHERE = ("plain", "dense", "few_rows", "dact", "fp32", "wgrad")
TUNED = (*EVERYWHERE, "paired", "gather", "alternating", "masked", "symmetric")
TMA_STORES = ("plain", "paired")
TMA_LOADS = (*TMA_STORES, "dense", "alternating", "symmetric")
TMA_LOAD, TMA_STORE = "cp.async.bulk.tensor.3d.shared", "cp.async.bulk.tensor.3d.global"


def reports(target):
    return compiled(target, f"{__name__}:CASES", *(CASES if target == "sm_90" else EVERYWHERE))


def uses(kernel, prefix):
    return [name for name in kernel["instructions"] if name.startswith(prefix)]


@pytest.mark.parametrize("target", DEVICES)
def test_default_configs_fit_in_shared_memory(target):
    for name, kernels in reports(target).items():
        assert kernels, name
        assert max(kernel["shared"] for kernel in kernels) <= DEVICES[target].shared_memory, name


def test_nothing_spills_on_hopper():
    assert not [n for n, kernels in reports("sm_90").items() if any(k["spilled"] for k in kernels)]


@pytest.mark.parametrize("name", TUNED)
def test_hopper_gemms_are_pipelined_and_vectorised(name):
    gemm = next(kernel for kernel in reports("sm_90")[name] if kernel["name"] == "gemm_kernel")
    assert uses(gemm, TMA_LOAD if name in TMA_LOADS else "cp.async.cg")  # which copies 16 bytes
    assert uses(gemm, TMA_STORE if name in TMA_STORES else "st.global.v4")
    assert name == "symmetric" or not uses(gemm, "st.global.b16")
    assert name == "fp32" or uses(gemm, "mma.sync" if name == "few_rows" else "wgmma.mma_async")


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_tma_is_used_from_hopper_on(target):
    (gemm,) = reports(target)["plain"]
    has_tma = DEVICES[target].capability >= (9, 0)
    assert bool(uses(gemm, TMA_LOAD)) == bool(uses(gemm, TMA_STORE)) == has_tma


@pytest.mark.parametrize("name", TMA_STORES)
def test_tiles_and_their_steps_are_one_loop_of_asynchronous_mmas(name):
    (gemm,) = reports("sm_90")[name]
    assert gemm["loops"] == 1
    assert gemm["mmas_in_flight"] == 1


def test_two_small_ctas_share_an_sm():
    (gemm,) = reports("sm_90")["paired"]
    assert 2 * gemm["shared"] + 1024 <= DEVICES["sm_90"].shared_memory  # the driver's, per CTA


def test_activations_move_16_bytes_at_a_time():
    for kernel in reports("sm_90")["activation"]:
        assert kernel["instructions"] == ["ld.global.v4.b32", "st.global.v4.b32"]


@pytest.mark.parametrize(("target", "early"), [("sm_80", False), ("sm_90", True)])
def test_the_schedule_lets_its_gemm_start_early_from_hopper_on(target, early):
    assert bool(uses(reports(target)["dact"][0], "griddepcontrol.launch_dependents")) == early


@pytest.mark.parametrize(("target", "early"), [("sm_80", False), ("sm_90", True), ("sm_120", True)])
def test_split_k_starts_its_sum_early_from_hopper_on(target, early):
    multiply, finish = reports(target)["few_rows"]
    assert (multiply["dependent"], finish["dependent"]) == (False, early)
    assert bool(uses(finish, "griddepcontrol.wait")) == early
    for kernel in (multiply, finish):
        assert bool(uses(kernel, "griddepcontrol.launch_dependents")) == early


def test_new_sizes_and_group_counts_compile_nothing_new():
    kernels = reports("sm_90")["sizes"]
    assert len({kernel["hash"] for kernel in kernels}) == len({k["name"] for k in kernels}) == 4
    assert len({kernel["hash"] for kernel in reports("sm_90")["tma_sizes"]}) == 1
