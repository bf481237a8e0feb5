"""quack. Its autotuner takes minutes, so it gets the best of the configs that usually win there."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from ..case import Inputs, Peer


class Tile(NamedTuple):
    m: int
    n: int
    pingpong: bool = False
    cluster_m: int = 2

    def __str__(self) -> str:
        cluster = " without a cluster" * (self.cluster_m == 1)
        return f"{self.m}×{self.n}{' ping-pong' * self.pingpong}{cluster}"


TILES = (Tile(128, 192, True), Tile(128, 128, True), Tile(128, 256), Tile(256, 128), Tile(256, 192))
_peer = partial(Peer, "quack", needs="quack.gemm_interface", hopper=True, compiles=5)


@cache
def config(tile: Tile) -> Any:
    from quack.gemm_config import GemmConfig

    return GemmConfig(
        tile_m=tile.m,
        tile_n=tile.n,
        pingpong=tile.pingpong,
        cluster_m=tile.cluster_m,
        cluster_n=1,
        is_dynamic_persistent=False,
    )


def interleaved(x: Tensor, dim: int = -1) -> Tensor:
    """Gate and up alternating along `dim`, as quack reads them, from our two halves."""
    dim %= x.ndim
    return x.unflatten(dim, (2, -1)).transpose(dim, dim + 1).flatten(dim, dim + 1)


def in_halves(x: Tensor, dim: int = -1) -> Tensor:
    """Undoes `interleaved`."""
    dim %= x.ndim
    return x.unflatten(dim, (-1, 2)).transpose(dim, dim + 1).flatten(dim, dim + 1)


def _gemm(tile: Tile, a: Tensor, b: Tensor, **groups: Tensor) -> Tensor:
    from quack.gemm_interface import gemm_tuned

    batch = [len(groups["cu_seqlens_k"]) - 1] if "cu_seqlens_k" in groups else []
    out = a.new_empty(*batch, len(a), b.shape[-1])
    gemm_tuned.fn(a, b, out, config=config(tile), **groups)
    return out


def _act(
    tile: Tile, a: Tensor, b: Tensor, activation: str, a_idx: Tensor | None = None, **groups: Tensor
) -> Any:
    from quack.gemm_interface import gemm_act

    name = "gelu_tanh_approx" if activation == "gelu_tanh" else activation
    return gemm_act(a, b, activation=name, A_idx=a_idx, tuned=False, config=config(tile), **groups)


def _dact(tile: Tile, a: Tensor, b: Tensor, preact: Tensor, activation: str, dynamic: bool) -> Any:
    from quack.gemm_interface import gemm_dact

    return gemm_dact(
        a, b, preact, activation, dynamic_scheduler=dynamic, tuned=False, config=config(tile)
    )


def _symmetric(a: Tensor) -> Tensor:
    from quack.gemm_interface import gemm_symmetric

    return gemm_symmetric(a, a.T)


def _interleave_gate(x: Inputs) -> Inputs:
    if "preact" in x:
        return x | {"preact": interleaved(x["preact"])}
    return x | {"b": interleaved(x["b"].mT, -2).mT}


def _restore_gate(result: Any, x: Inputs) -> tuple[Tensor, Tensor]:
    return in_halves(result[0]), result[1]


_GATED: dict[str, Any] = {"prepare": _interleave_gate, "restore": _restore_gate}


def _tiled(function: Callable[..., Any], kernel: str, note: str = "", **more: Any) -> list[Peer]:
    return [_peer(partial(function, t), f"{t}{note}", kernel=kernel, **more) for t in TILES]


def gemm(kernel: str) -> list[Peer]:
    return _tiled(_gemm, kernel)


def act(kernel: str, gated: bool) -> list[Peer]:
    return _tiled(_act, kernel, **(_GATED if gated else {}))


DACT = [  # here alone its default schedule is the dynamic one, so it gets both
    *_tiled(partial(_dact, dynamic=False), "dact", **_GATED),
    *_tiled(partial(_dact, dynamic=True), "dact", " dynamic", **_GATED),
]
SYMMETRIC = _peer(_symmetric, kernel="symmetric")


def _repack_w4(x: Inputs) -> Inputs:
    """It takes our packed values and row-major scales, and knows the formats by our names."""
    from quack.gemm_w4 import prepare_w4_weight

    weight = x["b"].mT
    blob, scales = prepare_w4_weight(weight.data, weight.scales, weight.format)
    return {
        "act": x["a"],
        "blob": blob,
        "sf": scales,
        "tensor_scale": 1.0 if weight.global_scale is None else weight.global_scale.item(),
        "n_out": weight.shape[0],
        "wformat": weight.format,
    }


def _w4a16(**arguments: Any) -> Tensor:
    from quack.gemm_w4 import gemm_w4a16

    return gemm_w4a16(**arguments)


def w4a16(rows: int) -> list[Peer]:
    """Its own choice. Past 256 rows that is always 128×256, so narrower tiles are tried too."""
    tiles = {f"128×{n}": {"tile_m": 128, "tile_n": n} for n in (128, 192) if rows > 256}
    return [
        _peer(partial(_w4a16, **tile), variant, needs="quack.gemm_w4", prepare=_repack_w4)
        for variant, tile in {"gemm_w4": {}, **tiles}.items()
    ]
