"""SonicMoE's layer for a fixed top k, from after its router.

Its GEMMs are quack's, whose autotuner takes minutes. Here they are given a short list of tiles.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..case import Inputs, Peer
from ..timing import fastest
from .quack import TILES, Tile, config, in_halves, interleaved

_SERVING_TILES = (Tile(128, 128, True, cluster_m=1), *TILES[:3])
_COMBINE_CONFIGS = {(512, 8, 4), (1024, 4, 8), (1024, 2, 4), (2048, 1, 4)}  # (columns, k, warps)
_best_tiles: dict[tuple[Any, ...], Tile] = {}
_peer = partial(Peer, "SonicMoE", needs="sonicmoe", hopper=True)


def _on_best_tile(gemm: Callable[..., Any], tiles: tuple[Tile, ...], *args: Any, **kw: Any) -> Any:
    """The first call on operands of each layout races the tiles."""
    key = (gemm, tiles, *((t.shape, t.stride()) for t in args), len(kw.get("A_idx", ())))
    if key not in _best_tiles:
        runs = {str(tile): partial(gemm, *args, config=config(tile), **kw) for tile in tiles}
        for run in runs.values():
            run()
        _best_tiles[key] = tiles[list(runs).index(fastest(runs))]
    return gemm(*args, config=config(_best_tiles[key]), **kw)


@cache
def _shorten_combine_tuning() -> None:
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel as tuner

    tuner.configs = [
        c
        for c in tuner.configs
        if (c.kwargs["BLOCK_H"], c.kwargs["BLOCK_K"], c.num_warps) in _COMBINE_CONFIGS
    ]
    tuner.keys = [*tuner.keys, "T"]  # or the choice for one token would be kept for thousands


def _use_tiles(tiles: tuple[Tile, ...]) -> None:
    from quack.gemm_interface import gemm_act, gemm_dact, gemm_tuned
    from sonicmoe.functional import backward, forward

    _shorten_combine_tuning()
    forward.gemm = backward.gemm = partial(_on_best_tile, gemm_tuned.fn, tiles)
    forward.gemm_gated = partial(_on_best_tile, gemm_act, tiles)
    backward.gemm_dgated = partial(_on_best_tile, gemm_dact, tiles)


def _layer(
    tiles: tuple[Tile, ...],
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w1: Tensor,
    w2: Tensor,
) -> Tensor:
    from sonicmoe import functional as sonic

    _use_tiles(tiles)
    (tokens, top), experts, rows = topk_ids.shape, len(w1), topk_ids.numel()
    counts, offsets = topk_ids.new_empty(experts), topk_ids.new_empty(experts + 1)
    indices = [topk_ids.new_empty(rows) for _ in range(3)]
    sonic.TC_topk_router_metadata_triton(topk_ids, experts, counts, offsets, *indices)
    routing = (top, *indices, None, False, sonic.ActivationType.SWIGLU)  # the same k for all tokens
    inference = not x.requires_grad
    w1, w2 = w1.permute(1, 2, 0), w2.permute(1, 2, 0)
    hidden, preact = sonic._UpProjection.apply(
        x, w1, None, offsets, rows, *routing, inference, False
    )
    return sonic._DownProjection.apply(
        hidden, preact, w2, None, topk_weights, offsets, tokens, *routing
    )


def _arguments(x: Inputs) -> Inputs:
    """The routing has the dtypes that its own router gives."""
    routing = {"topk_ids": x["topk_ids"].int(), "topk_weights": x["topk_weights"].float()}
    return x | routing | {"w1": interleaved(x["w1"], 1)}


def _restore(result: Any, x: Inputs) -> Any:
    if torch.is_tensor(result):
        return result
    *others, dw1, dw2 = result
    return *others, in_halves(dw1, 1), dw2


def _peers(kernel: str, tiles: tuple[Tile, ...], compiles: float) -> list[Peer]:
    """The variants with one tile throughout compile, in parallel, what the last one mixes.

    The Triton kernels around the GEMMs depend on the model, so one variant is warmed for each case.
    """
    peer = partial(_peer, prepare=_arguments, restore=_restore)
    single = [
        peer(partial(_layer, (tile,)), str(tile), compiles=compiles, kernel=kernel)
        for tile in tiles
    ]
    each_case = replace(single[0], compiles=1, kernel=None)
    return [*single, each_case, peer(partial(_layer, tiles), "with the best tile for each GEMM")]


SERVING = _peers("serving", _SERVING_TILES, 12)
TRAINING = _peers("training", TILES, 30)
