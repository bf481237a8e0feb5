"""Files that the release saved still load, with the same values. `record.py` wrote them."""

import io
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import torch

from hybrid import Activation, GemmConfig, QuantizedTensor, ops
from tests.ops.quantize.reference import raw

FOLDER = Path(__file__).with_name("released")
VALUES = torch.load(FOLDER / "values.pt")
PARTS = torch.load(FOLDER / "parts.pt")
each_tensor = pytest.mark.parametrize("name", VALUES)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def assert_as_released(q, name, device):
    parts, values = PARTS[name], VALUES[name]
    assert type(q) is QuantizedTensor
    assert (q.format, q.block_dim, q.shape) == (parts["format"], parts["dim"], values.shape)
    for part in ("data", "scales"):
        assert getattr(q, part).dtype == parts[part].dtype
        assert torch.equal(raw(getattr(q, part)), raw(parts[part]))
    torch.testing.assert_close(q.global_scale, parts["global_scale"], rtol=0, atol=0)
    q = q.to(device)
    assert torch.equal(q.dequantize(torch.float32).cpu(), values)
    assert torch.equal(q.mT.dequantize(torch.float32).cpu(), values.mT)


@each_tensor
def test_saved_parts_make_the_same_tensor(name, device):
    assert_as_released(QuantizedTensor(**PARTS[name]), name, device)


@each_tensor
def test_a_saved_quantized_tensor_loads_and_saves_again(name, device):
    q = torch.load(FOLDER / "quantized_tensors.pt", weights_only=False)[name]
    assert_as_released(q, name, device)
    assert_as_released(torch.load(saved(q), weights_only=False), name, device)


def test_saved_objects_load_with_weights_only_once_allowed(device):
    with torch.serialization.safe_globals([QuantizedTensor, GemmConfig]):
        tensors, configs = (
            torch.load(FOLDER / f"{f}.pt") for f in ("quantized_tensors", "configs")
        )
    assert_as_released(tensors["nvfp4 batch"], "nvfp4 batch", device)
    assert all(config == GemmConfig(**fields) for config, fields in configs)


@pytest.mark.parametrize(
    "make", [lambda: QuantizedTensor(**PARTS["nvfp4"]), lambda: Activation(torch.tanh)]
)
def test_plain_load_still_works_after_a_program_allowed_the_class_for_a_while(make):
    value = make()
    with torch.serialization.safe_globals([type(value)]):
        pass
    assert repr(torch.load(saved(value))) == repr(value)


def test_the_state_dict_layout_is_fixed():
    state = {
        "data": torch.tensor([[0x21, 0xF0]], dtype=torch.uint8),
        "scales": torch.tensor([[0.5]], dtype=torch.float16),
        "zero_points": torch.tensor([[3]], dtype=torch.uint8),
        "format": torch.tensor(list(b"int4"), dtype=torch.uint8),
        "block_dim": torch.tensor(-2),
    }
    q = QuantizedTensor.from_state_dict(state)
    assert q.dequantize().tolist() == [[-1], [-0.5], [-1.5], [6]]
    torch.testing.assert_close(q.state_dict(), state, rtol=0, atol=0)


def test_a_saved_config_equals_a_new_one():
    for config, fields in torch.load(FOLDER / "configs.pt", weights_only=False):
        new = GemmConfig(**fields)
        assert (config, hash(config), asdict(config)) == (new, hash(new), asdict(new))
        assert replace(config, tile_m=64) == replace(new, tile_m=64)


def test_the_swizzled_order_is_unchanged():
    scales = torch.load(FOLDER / "swizzled_scales.pt")
    assert torch.equal(ops.swizzle_scales(scales["plain"]), scales["swizzled"])


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: QuantizedTensor(**PARTS["nvfp4"]), "hybrid.quantized.QuantizedTensor"),
        (lambda: GemmConfig(tile_m=128), "hybrid.config.GemmConfig"),
    ],
)
def test_new_files_name_the_released_classes(make, name):
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()  # so that every class in the file is listed
    try:
        assert torch.serialization.get_unsafe_globals_in_checkpoint(saved(make())) == [name]
    finally:
        torch.serialization.add_safe_globals(allowed)
