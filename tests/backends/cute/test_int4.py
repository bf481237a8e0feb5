"""int4 on Hopper's mixed-input kernel."""

from dataclasses import replace

import pytest
import torch

from hybrid import QuantizedTensor, ops
from tests.helpers import cumulative, indices, poisoned, randn
from tests.ops.quantized_gemm.cases import values, weights

from .test_configs import LENGTHS, each, pytestmark  # noqa: F401
from .test_mixed_input import LOOPS, N, decodes, picked

# More stages than any ring holds. An odd number of groups leaves their rows off word boundaries.
K = 43 * 128


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("loop", "format", "split_k"),
    [
        (0, "int4 128 bfloat16 zeros", 5),
        (1, "int4 32 float16", 1),
        (2, "int4 32 float32 zeros", 1),
        (2, "int4 128 bfloat16", 5),
        (2, "int4 row bfloat16 zeros", 1),
    ],
)
def test_product(loop, format, split_k):
    a, w = randn(2, 141, K), weights(format, 2, N, K)
    config = replace(LOOPS[loop], split_k=split_k)
    decodes(ops.gemm, a, w.mT, out=poisoned(2, 141, N), config=config)


@pytest.mark.sanitize
@each(LOOPS[1:])
def test_gathered_experts_with_a_gate(config):
    a, w = randn(97, 1344), weights("int4 64 bfloat16 zeros", len(LENGTHS), 656, 1344)
    groups = {"cu_seqlens_m": cumulative(LENGTHS), "a_idx": indices(range(sum(LENGTHS))) * 7 % 97}
    decodes(ops.gemm_act, a, w.mT, "swiglu", config=config, **groups)


@each(LOOPS[1:])
@pytest.mark.parametrize(
    ("dtype", "has_zeros"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, True)]
)
def test_every_value_is_rounded_once(config, dtype, has_zeros):
    """The scales are a view among NaNs, and span the range that is promised."""
    w = weights("int4 32 bfloat16 zeros", 256, 64)
    low, high = (-24, 11) if dtype is torch.float16 else (-90, 27)
    scales = torch.full((256, 5), torch.nan, dtype=dtype, device="cuda")[:, 1:3]
    scales.copy_(2 ** torch.linspace(low, high, 512).view(256, 2))
    w = QuantizedTensor(w.data, scales, "int4", zero_points=w.zero_points if has_zeros else None)
    assert torch.equal(picked(w, config, dtype), values(w).to(dtype).float().T)
