"""Random low-precision operands as raw bytes, with their values from PyTorch's own decoders."""

from typing import NamedTuple

import torch

from tests.reference import spans

_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Float16": torch.float16,
    "Float8E4M3FN": torch.float8_e4m3fn,
    "Float8E5M2": torch.float8_e5m2,
    "Float8E8M0FNU": torch.float8_e8m0fnu,
}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


class Operand(NamedTuple):
    codes: torch.Tensor  # (rows, K, bytes per value), or (rows, K / 2, 1) for FP4
    scales: torch.Tensor | None  # (rows, K / block) bytes
    exact: torch.Tensor  # (rows, K) in float64, scales included


def operand(rows, k, values, scales=None, block=None):
    if values == "Float4E2M1FN":
        nibbles = torch.randint(16, (rows, k))
        exact = torch.cat([_E2M1, -_E2M1])[nibbles]
        codes = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).byte()[..., None]
    else:
        rounded = torch.randn(rows, k).to(_DTYPES[values])
        exact, codes = rounded.double(), rounded.view(torch.uint8).view(rows, k, -1)
    if not scales:
        return Operand(codes, None, exact)
    factors = (torch.rand(rows, k // block) * 4 - 2).exp2().to(_DTYPES[scales])
    exact = exact * factors.double().repeat_interleave(block, 1)
    return Operand(codes, factors.view(torch.uint8), exact)


def mismatch(got, a, b):
    """Where `got` is further from a @ b.T than sums in fp32 can be, or None."""
    expected = a @ b.T
    wrong = ~((got - expected).abs() <= 1e-5 * (a.abs() @ b.abs().T))
    if not wrong.any():
        return None
    row, column = wrong.nonzero()[0].tolist()
    return (
        f"{wrong.sum()} of {wrong.numel()} values are wrong ({got.isnan().sum()} NaN), in rows "
        f"{spans(wrong.any(1))} and columns {spans(wrong.any(0))}; from [{row}, {column}] on, got "
        f"{got[row, column:][:4].tolist()} for {expected[row, column:][:4].tolist()}"
    )
