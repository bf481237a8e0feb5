"""Global scales, for a kernel that knows only of alpha."""

from functools import reduce

import torch
from torch import Tensor

from ..problem import Operands, Problem, Vector


def folded_vector(problem: Problem) -> Vector | None:
    """What describes `folded_alpha`, or `problem.alpha` itself if there is nothing to fold."""
    if any(scales and scales.global_scale for scales in (problem.a_scales, problem.b_scales)):
        return Vector(torch.float32, 1, 0)
    return problem.alpha


def folded_alpha(x: Operands, groups: int) -> Tensor:
    """alpha times the global scales, contiguous and with one entry for each group."""
    factors = [t.reshape(-1) for t in (x.a_global, x.b_global, x.alpha) if isinstance(t, Tensor)]
    product = reduce(torch.mul, factors).expand(groups)
    if not isinstance(x.alpha, Tensor) and x.alpha != 1:
        product = product * x.alpha
    return product.contiguous()
