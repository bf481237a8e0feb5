"""The measure of error that the commands print."""

from torch import Tensor


def worst_row_error(got: Tensor, exact: Tensor) -> float:
    """Relative to the row's norm, or to the typical one: a small row may be all cancellation."""
    norms = exact.norm(dim=-1)
    typical = norms.square().mean().sqrt()
    return ((got - exact).norm(dim=-1) / norms.maximum(typical)).max().item()
