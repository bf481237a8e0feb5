"""The tuning knobs of a GEMM."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """How a GEMM runs. The backend's heuristic fills in every field that is left as None.

    Attributes:
        tile_m, tile_n: the output tile of one CTA. On Blackwell, a tile_m of 256 is shared by two
            CTAs that make one MMA.
        tile_k: the K of one pipeline stage.
        cluster_m, cluster_n: CTAs per cluster along M and N, which share loads by multicast.
        pingpong: whether two warpgroups take alternate tiles, or else split each tile's rows.
        persistent: whether CTAs loop over tiles, or else there is one CTA per tile.
        dynamic: whether persistent CTAs draw tiles from an atomic counter, or else by a stride.
            Blackwell's dense and batched calls draw them by cluster launch control.
        raster: the dimension along which tiles advance, "m" or "n"; None chooses by shape.
        swizzle: how many clusters wide a band of the raster is, for L2 reuse.
        split_k: the number of slices of K that are computed apart and summed in a fixed order.
            Hopper splits only its last wave of tiles, into as many of these as fill it.
        swap_ab: whether Hopper computes the transposed product, so that the knobs above have M and
            N exchanged. It does not if any of those is given and this is None.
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
    swap_ab: bool | None = None

    def __post_init__(self) -> None:
        for name in ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "swizzle", "split_k"):
            size = getattr(self, name)
            if size is not None and (isinstance(size, bool) or not isinstance(size, int)):
                raise TypeError(f"GemmConfig.{name} is {size!r}; expected an int or None")
            if size is not None and size < 1:
                raise ValueError(f"GemmConfig.{name} is {size}; expected at least 1")
        for name in ("pingpong", "persistent", "dynamic", "swap_ab"):
            flag = getattr(self, name)
            if flag is not None and not isinstance(flag, bool):
                raise TypeError(f"GemmConfig.{name} is {flag!r}; expected a bool or None")
        if self.raster not in (None, "m", "n"):
            raise ValueError(f"GemmConfig.raster is {self.raster!r}; expected 'm', 'n' or None")
        if self.dynamic and self.persistent is False:
            raise ValueError("GemmConfig.dynamic is True; expected persistent to be True or None")
