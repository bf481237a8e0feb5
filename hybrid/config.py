"""The tuning knobs of a GEMM."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """How a GEMM runs. The backend's heuristic fills in every field that is left as None.

    Attributes:
        tile_m, tile_n: the output tile of one CTA.
        tile_k: the depth of one pipeline stage.
        cluster_m, cluster_n: CTAs per cluster along M and N, which share loads by multicast.
        pingpong: whether two warpgroups take alternate tiles, or else split each tile's rows.
        persistent: whether CTAs loop over tiles, or else there is one CTA per tile.
        dynamic: whether persistent CTAs draw tiles from an atomic counter, or else by a stride.
        raster: the dimension along which tiles advance, "m" or "n"; None chooses by shape.
        swizzle: how many clusters wide a band of the raster is, for L2 reuse.
        split_k: the number of slices of K that are computed apart and summed in a fixed order.
    """

    tile_m: int | None = None
    tile_n: int | None = None
    tile_k: int | None = None
    cluster_m: int | None = None
    cluster_n: int | None = None
    pingpong: bool | None = None
    persistent: bool | None = None
    dynamic: bool | None = None
    raster: Literal["m", "n"] | None = None
    swizzle: int | None = None
    split_k: int | None = None
