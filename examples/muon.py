"""Muon's Newton-Schulz iteration, which turns a gradient into a nearly orthogonal update.

Two of each step's three products are symmetric, so `ops.gemm_symmetric` computes half of each.

    python examples/muon.py
"""

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import hybrid
from hybrid import ops

# Each step maps every singular value s to A s + B s^3 + C s^5, which drives it to near 1.
A, B, C = 3.4445, -4.7750, 2.0315


def _start(gradient: Tensor) -> Tensor:
    """In bf16, with no singular value over 1, and wide so that the Gram matrix is small."""
    x = gradient.mT if gradient.shape[-2] > gradient.shape[-1] else gradient
    return (x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)).bfloat16()


def orthogonalize(gradient: Tensor, steps: int = 5) -> Tensor:
    """For a matrix, or a batch of them."""
    x = _start(gradient)
    for _ in range(steps):
        gram = ops.gemm_symmetric(x)
        polynomial = ops.gemm_symmetric(gram, c=gram, alpha=C, beta=B)
        x = ops.gemm(polynomial, x, c=x, beta=A)
    return x if x.shape == gradient.shape else x.mT


def orthogonalize_in_pytorch(gradient: Tensor, steps: int = 5) -> Tensor:
    x = _start(gradient)
    for _ in range(steps):
        gram = x @ x.T
        polynomial = torch.addmm(gram, gram, gram, alpha=C, beta=B)
        x = torch.addmm(x, polynomial, x, beta=A)
    return x if x.shape == gradient.shape else x.mT


def main() -> None:
    gpu = torch.cuda.is_available()
    gradient = torch.randn(4096, 14336, device="cuda") if gpu else torch.randn(64, 224)
    backend = hybrid.explain(orthogonalize, gradient).backend
    print(f"A {tuple(gradient.shape)} gradient on {gradient.device}, through the {backend} backend")
    for name, function in (("hybrid", orthogonalize), ("PyTorch", orthogonalize_in_pytorch)):
        update = function(gradient).float()
        singular = torch.linalg.eigvalsh(update @ update.T).sqrt()
        seconds = Timer("f(g)", globals={"f": function, "g": gradient}).timeit(10).median
        print(
            f"{name:>8}: {seconds * 1e3:.2f} ms, "
            f"singular values from {singular.min():.2f} to {singular.max():.2f}"
        )


if __name__ == "__main__":
    main()
