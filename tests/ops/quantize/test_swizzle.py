"""The M32x4 layout, against its formula and against PyTorch's `to_blocked`."""

import ast
import itertools
from pathlib import Path

import pytest
import torch

from hybrid import ops
from tests.helpers import DEVICE, assert_same_bits, indices


def pytorchs_to_blocked():
    """Importing its module would need PyTorch's own test dependencies, and change global flags."""
    path = Path(torch.__file__).parent / "testing/_internal/common_quantized.py"
    body = ast.parse(path.read_text()).body
    wanted = [node for node in body if getattr(node, "name", None) in ("to_blocked", "ceil_div")]
    namespace = {"torch": torch}
    exec(compile(ast.Module(wanted, []), path, "exec"), namespace)
    return namespace["to_blocked"]


to_blocked = pytorchs_to_blocked()


def scales_of(*shape):
    """Never zero, which is the padding."""
    return torch.randint(1, 256, shape, dtype=torch.uint8, device=DEVICE)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (129, 5), (300, 90), (256, 64)])
def test_equals_to_blocked_and_back(backend, shape):
    scales = scales_of(2, *shape)
    swizzled = ops.swizzle_scales(scales)
    assert swizzled.shape == (2, -(-shape[0] // 128), -(-shape[1] // 4), 32, 4, 4)
    assert torch.equal(swizzled.flatten(1), torch.stack([to_blocked(s) for s in scales]))
    assert torch.equal(ops.unswizzle_scales(swizzled, *shape), scales)
    assert torch.equal(ops.unswizzle_scales(to_blocked(scales[1]), *shape), scales[1])


@pytest.mark.parametrize("dtype", [torch.float8_e8m0fnu, torch.float8_e4m3fn])
def test_byte_addresses_with_views_and_native_dtypes(backend, dtype):
    scales = scales_of(3, 2, 7, 140).mT.transpose(0, 1)
    swizzled = ops.swizzle_scales(scales.view(dtype))
    e, r, c = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in (6, 140, 7)), indexing="ij")
    address = ((e * 2 + r // 128) * 2 + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    assert torch.equal(swizzled.view(torch.uint8).flatten()[address], scales.flatten(0, 1))
    assert_same_bits(ops.unswizzle_scales(swizzled[:, 1], 140, 7), scales[:, 1].view(dtype))


def test_empty(backend):
    for shape in [(0, 4), (5, 0), (0, 5, 4)]:
        swizzled = ops.swizzle_scales(scales_of(*shape))
        assert swizzled.numel() == 0 and ops.unswizzle_scales(swizzled, *shape[-2:]).shape == shape


@pytest.mark.parametrize(
    "offsets",
    [[0, 400], [0, 0, 1, 1, 130, 258, 258, 390], [0, 128, 256, 400, 400], [140, 141, 399]],
)
def test_each_group_is_padded_on_its_own(backend, offsets):
    scales, cu_seqlens = scales_of(400, 6), indices(offsets)
    expected = scales.new_zeros(4 + len(offsets) - 2, 2 * 512)
    for group, (start, end) in enumerate(itertools.pairwise(offsets)):
        if end > start:
            strips = to_blocked(scales[start:end]).view(-1, 2 * 512)
            expected[start // 128 + group :][: len(strips)] = strips
    swizzled = ops.swizzle_scales(scales, cu_seqlens_m=cu_seqlens)
    assert torch.equal(swizzled.flatten(1), expected)

    scales[: offsets[0]] = scales[offsets[-1] :] = 0
    assert torch.equal(ops.unswizzle_scales(swizzled, 400, 6, cu_seqlens_m=cu_seqlens), scales)


def test_bad_offsets_read_nothing_outside(backend):
    buffer = torch.full((1200, 6), 255, dtype=torch.uint8, device=DEVICE)
    scales = buffer[400:800].fill_(1)
    for offsets in ([-50, 300, 2**31 - 1], [390, 10, 200, -7, 500]):
        assert ops.swizzle_scales(scales, cu_seqlens_m=indices(offsets)).max() == 1
