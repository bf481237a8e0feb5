"""The Blackwell backend's rules, budgets and encodings, which need neither a GPU nor a compiler."""

from functools import partial

import pytest
import torch

import hybrid
from hybrid import GemmConfig, ops
from hybrid._backends.cute import sm100 as cute_sm100
from hybrid._cli.dry_run import kernels, problems
from hybrid._core.architectures import ARCHITECTURES
from hybrid._plan import dispatch
from hybrid._plan import selftest_record as _selftest_record
from hybrid.cute_kernels.formats.block_scaled import BlockScaled
from hybrid.cute_kernels.memory.layout import operand_layouts
from hybrid.cute_kernels.sm100 import encoding, resources
from tests.spies import pretend_to_be_on

from .families import FAMILIES, x
from .sm100_families import QUANTIZED, q

BLACKWELL = ARCHITECTURES["sm_100a"]
EVERY = FAMILIES | QUANTIZED


def problem_of(call):
    (problem,) = problems(call, BLACKWELL.example)
    return problem


def family(name):
    return partial(EVERY[name], 512, 8)


def kernel_of(call, tile_m, tile_n):
    problem, wanted = problem_of(call), GemmConfig(tile_m=tile_m, tile_n=tile_n, split_k=1)
    return cute_sm100.variant(
        problem, next(cute_sm100.candidates(problem, BLACKWELL.example, wanted))
    )


@pytest.mark.parametrize("name", EVERY)
def test_every_config_that_can_be_chosen_fits_the_sm(name):
    from hybrid.cute_kernels.sm100.kernel import Sm100Kernel

    variants = kernels(family(name), BLACKWELL, any_size=True)
    assert {variant.mma_ctas for variant in variants} == {1, 2}
    for variant in variants:
        kernel, shared = Sm100Kernel(variant), resources.plan_smem(variant)
        assert kernel.shared_memory <= BLACKWELL.example.shared_memory
        assert shared.stages >= 3, variant
        # The queue, the stages and the accumulators have two barriers a slot, and c's slots one.
        barriers = 2 * (2 + shared.stages + 2) + 4 * shared.buffers.load_stages
        assert 8 * barriers + 2 * 32 + 4 <= shared.bytes - shared.control_at
        assert all(layout.bytes % 1024 == 0 for layout in operand_layouts(variant))

        tensor = resources.TensorMemory.of(variant)
        assert tensor.allocated in (128, 256, 512)
        assert 2 * variant.tile_n + (0 if tensor.overlapped else tensor.scales) <= tensor.allocated
        assert bool(tensor.scales) == isinstance(variant.format, BlockScaled)
        assert tensor.scales < variant.tile_n


def m_by_n_major():
    return ops.gemm(x(512, 512).T, x(512, 512))


def k_by_n_major():
    return ops.gemm(x(512, 512), x(512, 512))


K_MAJOR, MN_MAJOR = 0x4000_4040_0001_0000, 0x4000_4040_0200_0000


@pytest.mark.parametrize(
    ("call", "tile", "kind", "instruction", "matrices"),
    [
        (m_by_n_major, (128, 256), "f16", 138511504, [MN_MAJOR, MN_MAJOR]),
        (k_by_n_major, (256, 128), "f16", 270599312, [K_MAJOR, MN_MAJOR]),
        (family("mxfp4"), (128, 128), "mxf4nvf4.block_scale.block32", 144704640, [K_MAJOR] * 2),
        (family("nvfp4"), (256, 256), "mxf4nvf4.block_scale.block16", 272630912, [K_MAJOR] * 2),
    ],
)
def test_descriptors_equal_those_that_the_dsl_makes(call, tile, kind, instruction, matrices):
    """The numbers are from the PTX that quack 0.6.5's GEMMs of the same tiles compile to."""
    variant = kernel_of(call, *tile)
    assert encoding.mma_kind(variant) == kind
    assert encoding.instruction_descriptor(variant) == instruction
    k_major = (variant.operands.a.row_major, not variant.operands.b.row_major)
    assert list(map(encoding.operand_descriptor, operand_layouts(variant), k_major)) == matrices
    assert encoding.ATOM_DESCRIPTOR == 70403103981568


def product(a, b):
    return lambda: ops.gemm(q(a, 256, 512), q(b, 256, 512).T)


@pytest.mark.parametrize(
    ("call", "knobs", "reason"),
    [
        (family("dense"), {"cluster_n": 3}, "must be 1, 2, 4 or 8"),
        (family("dense"), {"cluster_m": 8, "cluster_n": 4}, "at most 16 CTAs"),
        (family("dense"), {"tile_m": 256, "cluster_m": 1}, "cluster_m must be even"),
        (family("dense"), {"tile_m": 64}, "tile_m must be 128, or 256"),
        (family("dense"), {"tile_n": 96}, "tile_n must be"),
        (family("dense"), {"tile_k": 128}, "128 bytes deep"),
        (family("dense"), {"pingpong": True}, "pingpong is for Hopper"),
        (family("gather_act"), {"cluster_n": 2}, "cannot be multicast"),
        (family("symmetric"), {"tile_m": 128, "tile_n": 64, "cluster_n": 1}, "cover a square"),
        (family("mxfp8"), {"cluster_m": 8}, "at most 4 CTAs"),
        (family("mxfp8"), {"tile_n": 192}, "128 or 256 with block scales"),
        (family("mxfp8_act"), {"tile_n": 128}, "must be 256"),
        (product("fp8_1x128", "fp8_128x128"), {"tile_n": 256}, "64 or 128 with fp32"),
        (product("mxfp8", "mxfp4"), {}, "no MMA multiplies mxfp8 by mxfp4"),
        (lambda: ops.gemm(x(64, 512), q("mxfp4", 256, 512).T), {}, "only if both are quantized"),
        (lambda: ops.gemm(q("nvfp4", 64, 48), q("nvfp4", 64, 48).T), {}, "multiple of 16 bytes"),
    ],
)
def test_a_refusal_gives_its_reason(call, knobs, reason):
    assert reason in cute_sm100.decline(problem_of(call), BLACKWELL.example, GemmConfig(**knobs))


@pytest.mark.parametrize("arch", ["sm_100a", "sm_103a"])
def test_it_is_the_default_only_after_a_selftest(arch, monkeypatch, tmp_path):
    device = ARCHITECTURES[arch].example
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    pretend_to_be_on(monkeypatch, device)
    monkeypatch.setattr(dispatch, "_warned", set())
    a = torch.empty(1024, 1024, dtype=torch.bfloat16)

    before = hybrid.explain(ops.gemm, a, a)
    assert before.backend == "triton"
    assert "python -m hybrid selftest" in before.declined["cute_sm100"]
    with pytest.warns(UserWarning) as caught:
        for _ in range(2):
            dispatch.warn_if_slow(before.steps[0], before.steps[0].problem, device)
    assert ["python -m hybrid selftest" in str(each.message) for each in caught] == [True]
    assert hybrid.explain(ops.gemm, a, a, backend="cute_sm100").backend == "cute_sm100"

    _selftest_record.record_pass(device, "")
    after = hybrid.explain(ops.gemm, a, a)
    assert (after.backend, after.declined) == ("cute_sm100", {})
