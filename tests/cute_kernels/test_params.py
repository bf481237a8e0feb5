"""What the host code derives from m and k. This is the source that it is compiled from."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from hybrid import GemmConfig
from hybrid._backends import adapter
from hybrid._cli.dry_run import problems
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.architectures import ARCHITECTURES
from hybrid.cute_kernels.operands import Operands, Storage, Strides
from hybrid.cute_kernels.params import ONE_PER_TILE, Fixed, derive, extent, split_slices
from hybrid.cute_kernels.variant import Variant
from tests.backends.cute.families import FAMILIES

HALF = Storage("bfloat16")
PLAIN = Variant(Operands(HALF, HALF, HALF), ACTIVATIONS[None], 128, 192, 64, cluster_m=2)
ADDRESSES = Operands(0, 0, 0)


def derived(variant, m, k, fixed):
    return derive(variant, ADDRESSES, 1.0, 1.0, m, k, 0, fixed)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_extents_are_those_of_the_tensors(family):
    launch = pytest.importorskip("hybrid._backends.cute.launch")
    device, backend = ARCHITECTURES["sm_90a"].example, adapter("cute_sm90")
    (problem,) = problems(partial(FAMILIES[family], 1000, 3), device)
    if problem.layouts.a_idx:  # a gather's source need not be as long as its index
        problem = problem.resized((problem.m, problem.k, 777))
    config = next(backend.candidates(problem, device, GemmConfig(split_k=1)))
    variant = backend.variant(problem, config)
    fixed = launch.fixed_arguments(problem, variant, config, device)
    params = derive(variant, variant.operands, 1.0, 1.0, *problem.sizes, fixed)
    for name in ("a", "b", "out", "c", "postact"):
        if matrix := getattr(problem.layouts, name):
            pitch, size = max(matrix.row_stride, matrix.col_stride), matrix.dtype.itemsize
            expected = matrix.rows, matrix.cols, problem.groups, pitch * size
            assert extent(variant, params, name) == (*expected, matrix.group_stride * size), name


def test_slices_cover_k_and_none_is_empty():
    for k in range(1, 2000, 7):
        for splits in (1, 2, 3, 16):
            slice_k, slices = split_slices(k, splits, 64)
            assert slice_k % 64 == 0 and slices <= splits
            assert (slices - 1) * slice_k < k <= slices * slice_k


def test_partial_products_are_packed():
    variant = replace(PLAIN, split_k=True)
    params = derived(variant, 10, 130, Fixed(24, 2, Operands(out=Strides(row=96)), splits=8))
    assert extent(variant, params, "out") == (10, 24, 2 * 3, 96, 960)
    assert params.clusters == 2 * 3


def test_a_column_major_symmetric_result_is_stored_by_rows():
    variant = replace(PLAIN, symmetric=True)
    params = derived(variant, 64, 64, Fixed(64, 1, Operands(out=Strides(0, 2, 160))))
    assert extent(variant, params, "out").pitch == 160


def test_one_cluster_per_tile_is_enough_for_any_row_groups():
    variant, rng = replace(PLAIN, grouping="cu_seqlens_m"), random.Random(0)
    for _ in range(200):
        lengths = [rng.choice((0, 1, 256, 257, 600)) for _ in range(rng.randint(1, 9))] + [1]
        params = derived(variant, sum(lengths), 64, Fixed(200, len(lengths), Operands()))
        assert params.clusters >= 2 * sum(-(-length // 256) for length in lengths)


@pytest.mark.parametrize(("m", "k"), [(0, 64), (64, 0)])
def test_a_size_of_zero_gives_no_clusters(m, k):
    assert derived(replace(PLAIN, split_k=True), m, k, Fixed(8, 1, Operands())).clusters == 0


def leaves(values):
    if isinstance(values, tuple):
        return [leaf for value in values for leaf in leaves(value)]
    return [values]


@pytest.mark.offline
@pytest.mark.parametrize(
    "mode", [{}, {"split_k": True}, {"symmetric": True}, {"grouping": "cu_seqlens_m"}], ids=str
)
def test_the_compiled_arithmetic_agrees_with_python(mode):
    cutlass = pytest.importorskip("cutlass")
    from hybrid.cute_kernels import launch

    variant, wide = replace(PLAIN, **mode), cutlass.Int64

    def numbers(params):
        return leaves((params.slice_k, params.slices, params.clusters, params.grid))

    @cutlass.cute.jit(preprocess=False)
    def traced(m, k, fixed, results):
        params = derive(variant, ADDRESSES, None, None, m, k, 0, launch.load_fixed(fixed))
        for i, value in enumerate(numbers(launch._cast(params))):
            results[i] = wide(value)

    blank = Fixed(1, 1, Operands())
    results = torch.zeros(len(numbers(derived(variant, 1, 1, blank))), dtype=torch.int64)
    view = cutlass.cute.runtime.from_dlpack(results, enable_tvm_ffi=True)
    symbols = wide(0), wide(0), wide(0), view
    compiled = cutlass.cute.compile(traced, *symbols, options="--enable-tvm-ffi --gpu-arch sm_90a")
    rng = random.Random(0)
    for _ in range(500):
        m, n, k, groups = (round(2 ** rng.uniform(0, top)) for top in (20, 16, 30, 4))
        schedule = rng.randint(0, 1), rng.randint(1, 20), rng.randint(1, 16)
        fixed = Fixed(n, groups, Operands(), *schedule, rng.choice((66, ONE_PER_TILE)))
        compiled(m, k, launch.convert(fixed), results)
        assert results.tolist() == numbers(derived(variant, m, k, fixed)), (m, k, fixed)


def test_an_unknown_architecture_is_an_error():
    launch = pytest.importorskip("hybrid.cute_kernels.launch")
    with pytest.raises(ValueError, match="no CuTe kernel for 'sm_120a'"):
        launch.compile_kernel(PLAIN, "sm_120a")
