"""The parts of the light kernels that only larger or stranger inputs reach."""

import pytest
import torch

from hybrid._backends import triton
from hybrid._core.activations import ACTIVATIONS
from hybrid.triton_kernels.route import CHUNK, SPANS
from tests import reference
from tests.helpers import randn


@pytest.mark.parametrize("name", [*reference.ELEMENTWISE, *reference.GATED])
def test_activations_and_their_gradients_hold_to_fp32_accuracy(name):
    x = randn(9, 640, dtype=torch.float32, scale=3)
    y = triton.activation(x, ACTIVATIONS[name], None)
    grad = torch.randn_like(y)
    dx = triton.dactivation(grad, x, ACTIVATIONS[name], None)
    close = {"rtol": 1e-5, "atol": 2e-5, "check_dtype": False}
    torch.testing.assert_close(y, reference.activation(x.double(), name, None), **close)
    exact = reference.dactivation(grad.double(), x.double(), name, None)
    torch.testing.assert_close(dx, exact, **close)


@pytest.mark.parametrize(
    ("tokens", "experts"), [(100, 5), (1100, 300), (SPANS.value * CHUNK.value // 2 + 7, 11)]
)
def test_route_sorts_stably_and_marks_unused_rows(device, tokens, experts):
    """One launch, one chunk per span, and several chunks per span."""
    ids = torch.randint(-1, experts + 1, (tokens, 2), device=device)
    offsets, a_idx, rows = triton.route(ids, experts)
    expected = reference.route(ids, experts)
    assert offsets.tolist() == expected[0]
    assert a_idx.tolist() == expected[1] + [-1] * (2 * tokens - len(expected[1]))
    assert rows.flatten().tolist() == expected[2]


def test_cu_seqlens_clamps_bad_lengths_and_saturates(device):
    lengths = torch.tensor([3, -5, 4, 2**40, 1], device=device)
    assert triton.cu_seqlens(lengths).tolist() == [0, 3, 3, 7, 2**31 - 1, 2**31 - 1]
