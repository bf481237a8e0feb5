"""Stream-K's fix-up: sums the slices of a tile inside the kernel, in a fixed order.

The CTA with a tile's last slice runs the epilogue. Each other one stores its accumulators in a
global workspace, register by register, and raises a flag. Warps pair off with the warps that hold
the same cells, so no barrier is needed. A CTA waits only for lower work indices, which have started
and wait for nothing.

The workspace needs no clearing. A raised flag is two NaNs that no arithmetic makes, and whoever
reads one lowers it.
"""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from ..dsl import ptx
from ..dsl.control_flow import if_else, loop, when, while_loop
from ..params import Params
from ..schedulers.maps import Share, ceil_div
from ..variant import Variant
from .resources import FLAG_BYTES, fixup_registers, partial_bytes, warps_per_tile

_RAISED = 0x7FA5C3D1_FF9E3779
_QUAD_BYTES = 16 * 32  # four registers of each lane


def _store_quad(address: Any, values: list[Any], live: Any) -> None:
    store = f"st.relaxed.gpu.global.v4.f32 [$0], {ptx.operands(2, 4)};"
    ptx.asm(f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p {store} }}", address, Int32(live), *values)


def _load_quad(address: Any, live: Any) -> list[Any]:
    """Zeros unless `live`."""
    zero = " ".join(f"mov.f32 v{i}, 0f00000000;" for i in range(4))
    keep = " ".join(f"mov.f32 ${i}, v{i};" for i in range(4))
    text = (
        f"{{ .reg .pred p; .reg .f32 v<4>; setp.ne.b32 p, $5, 0; {zero} "
        f"@p ld.relaxed.gpu.global.v4.f32 {{v0, v1, v2, v3}}, [$4]; {keep} }}"
    )
    return ptx.asm(text, address, Int32(live), results=[Float32] * 4)


def _set_flag(address: Any, value: int, condition: Any, semantics: str) -> None:
    store = f"st.{semantics}.gpu.global.b64 [$0], {value};"
    ptx.asm(f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p {store} }}", address, Int32(condition))


def _is_pending(address: Any, condition: Any) -> Any:
    text = (
        f"{{ .reg .pred p; .reg .b64 v; setp.ne.b32 p, $2, 0; mov.b64 v, {_RAISED}; "
        f"@p ld.acquire.gpu.global.b64 v, [$1]; setp.ne.b64 p, v, {_RAISED}; "
        "selp.b32 $0, 1, 0, p; }"
    )
    return ptx.asm(text, address, Int32(condition), results=[Int32])[0] != 0


class Fixup:
    """One consumer warp's part. `warp` counts among the warps that share a tile."""

    def __init__(self, variant: Variant, params: Params, warp: Any) -> None:
        self._variant, self._params, self._warp = variant, params, warp
        self._stride = partial_bytes(variant) * variant.cluster_size  # from slice to slice

    def run(self, share: Share, accumulators: list[tuple[Any, Any]]) -> None:
        """Each accumulator comes with whether this thread has any live row in it."""
        quads = [(acc, i, live) for acc, live in accumulators for i in range(0, cute.size(acc), 4)]
        with when(share.peers != 0):
            stores, sums = if_else(share.peers < 0)
            with stores:
                self._store(self._base(share), quads)
            with sums:
                self._wait(self._base(share), share.peers)
                self._add(self._base(share), share.peers, quads)

    def _base(self, share: Share) -> Any:
        variant = self._variant
        rank = cute.arch.block_idx_in_cluster() if variant.cluster_size > 1 else 0
        warps = warps_per_tile(variant)
        within = (rank * warps + self._warp) * (partial_bytes(variant) // warps)
        return self._params.addresses.partials + Int64(share.partial * self._stride + within)

    def _store(self, base: Any, quads: list[tuple[Any, int, Any]]) -> None:
        lane = cute.arch.lane_idx()
        mine = base + Int64(FLAG_BYTES + 16 * lane)
        for index, (acc, first, live) in enumerate(quads):
            _store_quad(mine + index * _QUAD_BYTES, [acc[first + i] for i in range(4)], live)
        cute.arch.sync_warp()  # so that the release covers every lane's stores
        _set_flag(base, _RAISED, lane == 0, "release")

    def _wait(self, base: Any, peers: Any) -> None:
        """Each lane watches one peer."""
        lane = cute.arch.lane_idx()
        flag, watches = base + Int64(lane * self._stride), lane < peers
        for _ in while_loop(lambda: (cute.arch.vote_any_sync(_is_pending(flag, watches)), []), 0):
            pass
        cute.arch.sync_warp()  # so that one lane's acquire covers the others' loads
        _set_flag(flag, 0, watches, "relaxed")

    def _add(self, base: Any, peers: Any, quads: list[tuple[Any, int, Any]]) -> None:
        """Loads as much at once as the spare registers hold, since each wait costs a round trip."""
        in_flight = fixup_registers(self._variant) // 4
        at_once = min(max(in_flight // len(quads), 1), 8)
        mine = base + Int64(FLAG_BYTES + 16 * cute.arch.lane_idx())
        for step in loop(ceil_div(peers, at_once)):
            first = mine + Int64(step * (at_once * self._stride))
            loads = [
                (first + (peer * self._stride + index * _QUAD_BYTES), step * at_once + peer, *quad)
                for peer in range(at_once)
                for index, quad in enumerate(quads)
            ]
            for start in range(0, len(loads), in_flight):
                batch = [
                    (acc, at, _load_quad(address, live & (peer < peers)))
                    for address, peer, acc, at, live in loads[start : start + in_flight]
                ]
                for acc, at, values in batch:
                    for i, value in enumerate(values):
                        acc[at + i] = acc[at + i] + value
