"""Our own SM100 kernel in the emulator: each block-scaled family, and planted mistakes."""

import struct
from functools import partial
from unittest import mock

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid._cli.dry_run import kernels
from hybrid._core.architectures import ARCHITECTURES
from hybrid._plan import cache
from hybrid.cute_kernels.launch import convert
from hybrid.cute_kernels.operands import Operands, Strides
from hybrid.cute_kernels.params import Fixed
from tests.backends.cute.families import FAMILIES
from tests.backends.cute.sm100_families import QUANTIZED
from tests.helpers import cumulative, factors, indices, randn
from tests.ops.quantized_gemm.cases import check, poison_rows, rows_of, weights
from tests.spies import empty_plan_cache

from . import backend, faults, hopper
from .host import dry_launch

pytestmark = pytest.mark.timeout(120, method="thread")

# Every CTA runs several tiles, and K has more blocks than any config has stages.
FEW_SMS = {"ran": "cute_sm100", "backend": "cute_sm100", "sm_count": 4}
M, N, K = 541, 584, 2336
LENGTHS = [0, 1, 290, 64, 0, 129]
formats = pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])


def emulated(*args, plant=None, modes=(False, True), **kwargs):
    """A checked call, on launch plans of its own so that a planted fault stays here."""
    with mock.patch.object(cache, "entry", empty_plan_cache()), backend.emulating(plant):
        for adversarial in modes:
            if "signals" in kwargs:
                kwargs["signals"].zero_()
            with hopper.checked(adversarial):
                check(*args, **kwargs, **FEW_SMS)


@pytest.mark.gpu
@formats
def test_grouped(format):
    a, w = rows_of(format, sum(LENGTHS) + 5, K), weights(format, len(LENGTHS), N, K)
    poison_rows(a, indices(range(sum(LENGTHS) + 5)) >= sum(LENGTHS))
    emulated(ops.gemm, a, w.mT, cu_seqlens_m=cumulative(LENGTHS))


@pytest.mark.gpu
@formats
def test_masked_with_signals(format):
    lengths = indices(LENGTHS)
    a, w = rows_of(format, len(LENGTHS), 300, K), weights(format, len(LENGTHS), N, K)
    poison_rows(a, indices(range(300)) >= lengths[:, None])
    signals = torch.zeros_like(lengths)
    emulated(ops.gemm, a, w.mT, masked_m=lengths, signals=signals)
    assert signals.tolist() == [FEW_SMS["sm_count"]] * len(LENGTHS)


@pytest.mark.gpu
@formats
def test_gated_forward(format):
    emulated(ops.gemm_act, rows_of(format, M, K), weights(format, 2 * N, K).T, "swiglu")


@pytest.mark.gpu
@formats
def test_gated_backward(format):
    a, w = rows_of(format, M, K), weights(format, N, K)
    emulated(ops.gemm_dact, a, w.T, randn(M, 2 * N), "swiglu", row_scale=factors(M))


def dense(plant, **how):
    config = hybrid.GemmConfig(tile_m=128, tile_n=128, cluster_m=1, cluster_n=1, split_k=1)
    a, w = rows_of("mxfp8", M, K), weights("mxfp8", N, K)
    emulated(ops.gemm, a, w.T, config=config, plant=plant, **how)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", faults.WRONG_RESULTS)
def test_a_planted_fault_fails_the_op_test(fault):
    dense(None)
    with pytest.raises(AssertionError) as caught:
        dense(faults.WRONG_RESULTS[fault])
    assert not isinstance(caught.value, hopper.KernelFault)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", faults.RACES)
def test_a_planted_race_fails_only_in_the_adversarial_mode(fault):
    plant, words = faults.RACES[fault]
    dense(plant, modes=[False])
    with pytest.raises(AssertionError, match=words) as caught:
        dense(plant, modes=[True])
    assert isinstance(caught.value, hopper.KernelFault) == bool(words)


@pytest.mark.offline
@pytest.mark.parametrize(("family", "ctas"), [("dense", 1), ("gather_dact", 2), ("nvfp4", 2)])
def test_our_host_code_loads_the_hopper_cubin(family, ctas, tmp_path):
    call = partial((FAMILIES | QUANTIZED)[family], 512, 8)
    variant = next(
        v for v in kernels(call, ARCHITECTURES["sm_100a"], any_size=True) if v.mma_ctas == ctas
    )
    kernel = backend.kernel(variant)
    code, _ = kernel.for_hopper()
    assert code.count(hopper.MARKERS) == 1
    addresses = [0] * len(variant.operands.present())
    arguments = *addresses, 1.0, 1.0, 512, 512, 512, convert(Fixed(512, 1, Operands())), 0
    binary, _, _ = dry_launch(code, kernel.ptx, tmp_path, *arguments)
    assert (binary[:4], binary[49]) == (b"\x7fELF", 90)


@pytest.mark.offline
def test_one_fixed_argument_serves_any_row_count(tmp_path):
    call = partial(FAMILIES["grouped"], 512, 8)
    variants = kernels(call, ARCHITECTURES["sm_100a"], any_size=True)
    variant = next(v for v in variants if (v.mma_ctas, v.tile_n) == (2, 128))
    kernel, n, k, groups = backend.kernel(variant), 384, 64, 5
    a, b, out = Strides(0, 2 * k, 2), Strides(2 * n * k, 2, 2 * k), Strides(0, 2 * n, 2)
    fixed = convert(Fixed(n, groups, Operands(a, b, out), max_clusters=66))
    for m, clusters in [(1, 3), (3, 9), (257, 18), (10**6, 66)]:
        (folder := tmp_path / str(m)).mkdir()
        arguments = *[1 << 40] * 4, 1.0, 1.0, m, k, 0, fixed, 0
        _, maps, ctas = dry_launch(kernel.host, kernel.ptx, folder, *arguments)
        assert ctas == 2 * clusters
        assert struct.unpack_from("3q", maps[0], 16) == (k, m, groups)
        # Bit 85 stays only where 128 KiB lie behind the base, which a ragged store's is not.
        second_words = [struct.unpack_from("q", each, 8)[0] for each in maps[:3]]
        assert second_words == [-1 if m == 10**6 else ~(1 << 21), -1, ~(1 << 21)]
