"""quack's SM100 GEMMs must be right in the emulator, and wrong once a mistake is planted."""

import math
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from . import faults, hopper, quack_gemms
from .host import dry_launch
from .products import mismatch, operand
from .quack_gemms import GEMMS, M, N

pytestmark = [
    pytest.mark.skipif(not find_spec("quack"), reason="needs quack"),
    pytest.mark.timeout(120, method="thread"),
]
CLUSTERS = 2  # so that each takes several tiles, and reuses its accumulators


def in_m32x4(scales):
    padded = torch.nn.functional.pad(scales, (0, 0, 0, -len(scales) % 128))
    return padded.view(-1, 4, 32, scales.shape[1] // 4, 4).permute(0, 3, 2, 1, 4)


def errors(name, plant=lambda kernel: kernel, adversarial=False):
    gemm, launch = GEMMS[name], hopper.load(plant(quack_gemms.kernel(name)))
    a, b = (operand(rows, gemm.k, gemm.values, gemm.scales, gemm.block) for rows in (M, N))
    tensors = [
        x.codes if k_major else x.codes.transpose(0, 1)
        for x, k_major in zip((a, b), gemm.k_major, strict=True)
    ]
    tensors.append(torch.full((M, N), math.nan))
    tensors += [in_m32x4(x.scales) if gemm.scales else torch.empty(0) for x in (a, b)]
    tensors = [x.contiguous().cuda() for x in tensors]
    torch.cuda.synchronize()
    with hopper.checked(adversarial):
        launch(*(x.data_ptr() for x in tensors), CLUSTERS, torch.cuda.current_stream().cuda_stream)
    return mismatch(tensors[2].cpu(), a.exact, b.exact)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GEMMS)
def test_quack_is_right(name):
    for adversarial in (False, True):
        wrong = errors(name, adversarial=adversarial)
        assert not wrong, f"{adversarial=}: {wrong}"


@pytest.mark.gpu
@pytest.mark.parametrize("fault", faults.RACES)
def test_a_planted_race_fails_in_the_adversarial_mode(fault):
    plant, words = faults.RACES[fault]
    if words is None:
        assert not errors("mxfp8", plant) and errors("mxfp8", plant, adversarial=True)
        return
    with pytest.raises(hopper.KernelFault, match=words):
        errors("mxfp8", plant, adversarial=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", faults.WRONG_RESULTS)
def test_a_planted_fault_shows_in_the_result(fault):
    assert errors("mxfp8", faults.WRONG_RESULTS[fault])


@pytest.mark.gpu
@pytest.mark.parametrize("fault", faults.VIOLATIONS)
def test_a_planted_violation_is_reported(fault):
    plant, words = faults.VIOLATIONS[fault]
    with pytest.raises(hopper.KernelFault, match=words):
        errors("bf16", plant)


@pytest.mark.gpu
def test_a_deadlock_ends_and_names_the_waits():
    """In a process of its own, since the trap ruins the CUDA context."""
    script = f"from {__name__} import errors, faults; errors('bf16', faults.DEADLOCK)"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=100
    )
    assert "KernelFault: deadlock" in done.stderr, done.stderr[-3000:]
    assert "mbarrier.try_wait" in done.stderr


@pytest.mark.offline
@pytest.mark.parametrize(
    ("name", "boxes"),
    [
        ("pair-bf16-mn-major-multicast", [64 * 32 * 2, 64 * 64 * 2, 128 * 32 * 4]),
        ("pair-nvfp4", [128 * 128, 128 * 128, 4 * 512, 4 * 512, 128 * 32 * 4]),
    ],
)
def test_quacks_host_code_loads_the_hopper_cubin(name, boxes, core, tmp_path):
    kernel = quack_gemms.kernel(name)
    code, _ = kernel.for_hopper()
    assert code.count(hopper.MARKERS) == 1
    binary, maps, _ = dry_launch(code, kernel.ptx, tmp_path, *[1 << 40] * 5, CLUSTERS, 0)
    assert (binary[:4], binary[49]) == (b"\x7fELF", 90)  # the SM version, in the ELF flags
    assert [core.box_bytes(tensor_map) for tensor_map in maps] == boxes


@pytest.mark.offline
def test_planted_faults_assemble():
    kernel = quack_gemms.kernel("pair-nvfp4")
    for plant in [*faults.WRONG_RESULTS.values(), *(v[0] for v in faults.VIOLATIONS.values())]:
        kernel = plant(kernel)
    assert (
        faults.DEADLOCK(kernel).for_hopper()[0] != quack_gemms.kernel("pair-nvfp4").for_hopper()[0]
    )
