"""What ``python -m hybrid selftest`` found on this GPU model with this software."""

import json
import os

from hybrid._core.device import Device
from hybrid._core.problem import Grouping, Problem
from hybrid._core.records import record_path

_FEW_ROWS = 64


def family_of(problem: Problem) -> str:
    """Products whose speed one timing stands for."""
    gathered = "gathered " if problem.layouts.a_idx else ""
    if format := problem.b_format:
        scales = "per row" if format.block_k is None else f"per {format.block_k}"
        along_k = " under cu_seqlens_k" if problem.grouping is Grouping.VARLEN_K else ""
        bits = 8 // format.element.per_byte
        return f"{bits}-bit products with {format.scale.name} scales {scales}{along_k}"
    if problem.quantize_to:
        return f"products that are quantized to {problem.quantize_to.name}"
    if problem.grouping is Grouping.VARLEN_M and gathered:
        return f"gathered {'backward' if problem.epilogue.value == 'dact' else 'forward'} products"
    if problem.grouping is not Grouping.BATCH:
        return f"{gathered}products under {problem.grouping.value}"
    if problem.symmetric:
        return "symmetric products"
    if problem.m <= _FEW_ROWS and not problem.batch_invariant:
        return "products of few rows"
    if problem.epilogue.value != "linear":
        return f"dense gemm_{problem.epilogue.value} products"
    return (
        f"dense products with a {'row' if problem.layouts.a.col_stride == 1 else 'column'}-major a"
    )


def passed(device: Device) -> bool:
    return os.path.isfile(record_path("selftest", device))


def slower_reason(device: Device, problem: Problem) -> str | None:
    """Why the timings leave `problem` to Triton, or None."""
    try:
        slower = json.loads(record_path("selftest", device).read_bytes())["slower"]
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError):
        return "the record of `python -m hybrid selftest` is damaged; run it again"
    family = family_of(problem)
    return f"the selftest found Triton faster for {family}" if family in slower else None


def record_pass(device: Device, report: str, slower: tuple[str, ...] = ()) -> None:
    """`slower` holds results of `family_of`."""
    path = record_path("selftest", device)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"slower": slower, "report": report}))


def forget_pass(device: Device) -> None:
    record_path("selftest", device).unlink(missing_ok=True)
