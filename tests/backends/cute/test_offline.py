"""The Hopper kernels compile with no GPU, to good code, and have few variants."""

import random
import re
import subprocess
from functools import partial

import pytest
import torch
import triton

from hybrid import GemmConfig, explain, ops
from hybrid._backends.cute import sm90 as cute_sm90
from hybrid._cli.dry_run import kernels, problems
from hybrid._core.architectures import ARCHITECTURES
from hybrid._core.operands import Operands
from hybrid.cute_kernels.sm90.resources import is_mixed_input, sums_in_two_levels, uses_warp_mma

from .families import FAMILIES, QUANTIZED, ints, x

pytest.importorskip("cutlass")
pytestmark = [pytest.mark.offline, pytest.mark.filterwarnings("error::DeprecationWarning")]
HOPPER = ARCHITECTURES["sm_90a"]
each_family = pytest.mark.parametrize("family", FAMILIES)


def dump(option, cubin):
    command = [triton.knobs.nvidia.cuobjdump.path, option, cubin]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def assert_good_code(variant, folder):
    from hybrid.cute_kernels.launch import compile_kernel

    compile_kernel(variant, "sm_90a", f"--keep-cubin --dump-dir {folder}")
    (cubin,) = folder.glob("*.cubin")
    sass = dump("-sass", cubin)
    # When ptxas cannot prove that the accumulators are left alone, it waits after every WGMMA.
    multiplies, waits = len(re.findall(r"\b[HQ]GMMA\.", sass)), sass.count("WARPGROUP.DEPBAR")
    # Each of the mixed-input loop's two paths also waits at the end of a stage.
    most = max(multiplies // 2, 2) + (2 if is_mixed_input(variant) else 0)
    assert ("HMMA" in sass) == uses_warp_mma(variant) == (waits == 0)
    assert waits <= most, f"{variant}: {waits} waits, {multiplies} WGMMAs"
    assert "UTMALDG" in sass and "UTMASTG" in sass
    spilled = int(re.search(r"STACK:(\d+)", dump("-res-usage", cubin))[1])
    assert not spilled, f"{spilled} bytes spill in {variant}"


@each_family
@pytest.mark.parametrize("rows", [16, 8192])
def test_the_chosen_kernel_neither_spills_nor_serialises(family, rows, tmp_path):
    (variant,) = kernels(partial(FAMILIES[family], rows, 8), HOPPER, any_size=False)
    assert_good_code(variant, tmp_path)


@pytest.mark.parametrize("family", QUANTIZED)
@pytest.mark.usefixtures("always_fused")
def test_the_chosen_quantized_kernel_neither_spills_nor_serialises(family, tmp_path, monkeypatch):
    monkeypatch.setattr("hybrid._core.device.describe", lambda device: HOPPER.example)
    gemm = explain(QUANTIZED[family], 8192, 8).steps[-1]
    assert gemm.backend == "cute_sm90" and (gemm.problem.b_format or gemm.problem.quantize_to)
    assert_good_code(cute_sm90.variant(gemm.problem, gemm.config), tmp_path)


def test_a_long_sum_neither_spills_nor_serialises(tmp_path):
    def call():
        ops.gemm(x(8192, 2**16), x(6144, 2**16).T, out_dtype=torch.float32)

    (variant,) = kernels(call, HOPPER, any_size=False)
    assert sums_in_two_levels(variant)
    assert_good_code(variant, tmp_path)


class Requested(Exception):
    pass


def requested_kernel(problem):
    """What a launch of the real plan asks the cache for."""
    config = next(cute_sm90.candidates(problem, HOPPER.example, GemmConfig()))
    meta = ints(1, device="meta")
    operands = Operands(meta, meta, c=ints(1), out=ints(1), drow_scale=meta)
    with pytest.raises(Requested) as request:
        cute_sm90.plan(problem, HOPPER.example, config)(operands, problem.sizes)
    return request.value.args[0]


@each_family
def test_new_sizes_and_group_counts_need_no_new_kernel(family, monkeypatch):
    def load_kernel(variant, arch):
        raise Requested(variant)

    monkeypatch.setattr("hybrid._backends.cute.launch.load_kernel", load_kernel)
    fixed = kernels(partial(FAMILIES[family], 512, 8), HOPPER, any_size=True)
    assert len(fixed) <= 40

    rng = random.Random(0)
    sizes = [(round(2 ** rng.uniform(1, 15)), round(2 ** rng.uniform(0, 8))) for _ in range(60)]
    found = problems(lambda: [FAMILIES[family](*size) for size in sizes], HOPPER.example)
    assert len(found) == len(sizes)
    assert {requested_kernel(problem) for problem in found} <= set(fixed)
