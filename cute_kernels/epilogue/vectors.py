"""The epilogue's small inputs and its reductions, which bypass TMA."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from ..dsl import ptx
from ..dsl.control_flow import elect_one, when
from ..params import Params
from ..schedulers import table
from ..schedulers.queue import WorkTile
from ..variant import FP8, ITEM_BYTES, Variant


def load_scalar(address: Any, stride: Any, group: Any, otherwise: Any) -> Any:
    """A group's alpha or beta: from the device if there is an address, else the host's value."""
    word = ptx.load_global(address + stride * group, 4, address != 0, ptx.as_word(otherwise))
    return ptx.as_float(word)


def load_item(address: Any, dtype: str, valid: Any) -> Any:
    """One float of any type as Float32, or 0 where it is not `valid`."""
    return ptx.unpack([ptx.load_global(address, ITEM_BYTES[dtype], valid)], dtype)[0]


def reduce_lanes(combine: Callable[[Any, Any], Any], value: Any, lanes: int) -> Any:
    """Reduces each run of `lanes` neighbours, in a fixed order."""
    for bit in range(lanes.bit_length() - 1):
        value = combine(value, cute.arch.shuffle_sync_bfly(value, 1 << bit))
    return value


def atomic_amax(address: Any, magnitude: Any, dtype: str) -> None:
    """Called by a whole warp. Magnitudes order as their bits do, with NaN above them all."""
    rounded = magnitude if dtype == FP8 else ptx.unpack(ptx.pack([magnitude], dtype), dtype)[0]
    bits = cute.arch.warp_redux_sync(Uint32(ptx.as_word(rounded)), "umax")
    with elect_one():
        ptx.asm("red.relaxed.gpu.global.max.s32 [$0], $1;", Int64(address), Int32(bits))


def signal(variant: Variant, params: Params, tile: WorkTile, warp_sets: int) -> None:
    """Counts one part of a tile as done, and signals the group after its last part.

    Called by the thread that issued the part's stores.
    """
    blocks = (tile.rows + variant.cluster_rows - 1) // variant.cluster_rows
    parts = blocks * Int32(params.grid.tiles_n.value) * (variant.cluster_size * warp_sets)
    # The stores must be written, not merely read, and be ordered before the release below.
    cute.arch.cp_async_bulk_wait_group(0)
    cute.arch.fence_proxy("async.global")
    with when(table.finish_part(params, tile.slot, parts)):
        address = params.addresses.signals + params.strides.signals.group * tile.group
        ptx.asm("red.release.gpu.global.add.u32 [$0], $1;", address, params.signal_total)
