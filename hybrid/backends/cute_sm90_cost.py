"""A model of the Hopper kernel's run time, in SM cycles."""

from ..cute_kernels.variant import Variant
from ..problem import Grouping, Problem


def cycles(problem: Problem, variant: Variant, split_k: int) -> float:
    rows, cols = variant.tile_m * variant.cluster_m, variant.tile_n * variant.cluster_n
    m, k = problem.m, problem.k / split_k
    blocks: float = -(-m // rows)
    if problem.grouping is Grouping.VARLEN_M:
        blocks = max(m / problem.groups / rows + 0.5, 1)
    if problem.grouping is Grouping.VARLEN_K:
        k /= problem.groups
    tiles = blocks * (blocks + 1) / 2 if problem.symmetric else blocks * -(-problem.n // cols)
    waves = -(-tiles * problem.groups * split_k // (problem.sm_count // variant.cluster_size))
    area = variant.tile_m * variant.tile_n
    loaded = variant.tile_m / variant.cluster_n + variant.tile_n / variant.cluster_m
    mainloop = k * max(area / 2048 + loaded / 150, loaded / 20)
    epilogue = area / 20 * (4 if variant.c else 2 if variant.postact else 1)
    total = waves * max(mainloop, epilogue) + epilogue
    if not variant.pingpong:
        total = waves * (mainloop + epilogue / 2)
    return total + (6000 + split_k * m * problem.n * problem.groups / 200 if split_k > 1 else 0)
