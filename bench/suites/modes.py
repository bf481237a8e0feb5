"""What batch invariance costs: our own ops under it, against the same calls without it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import hybrid

from .. import binds
from ..case import Case, Peer
from . import drawn, layers

_ROWS = (1, 16, 256, 4096)
_PROJECTIONS = ((6144, 4096), (4096, 14336))  # Llama-3-8B's qkv and down


def _invariantly(op: Callable[..., Any], **x: Any) -> Any:
    with hybrid.batch_invariant():
        return op(**x)


def _against_default(case: Case) -> Case:
    op = update_wrapper(partial(_invariantly, case.op), case.op)
    default = Peer("default mode", case.op)
    return replace(case, op=op, peers=(default,), bind=binds.graph, recorded=None)


def batch_invariant() -> list[Case]:
    products = (
        partial(drawn.product, "forward"),
        drawn.fp8_block_product,
        partial(drawn.w4_product, "mxfp4"),
    )
    dense = [make(m, n, k) for make in products for n, k in _PROJECTIONS for m in _ROWS]
    served = (
        layers.serving("Qwen3-30B-A3B")
        + layers.serving("Qwen3-30B-A3B", "fp8_128x128")
        + layers.serving("gpt-oss-20b", "mxfp4")
    )
    return [_against_default(case) for case in dense + served]
