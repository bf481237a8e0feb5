"""DeepGEMM, from SGLang's wheel, with the config that its own heuristic picks.

It is handed its own layouts untimed: transposed scales for `a`, and groups padded to whole tiles.
"""

from functools import partial

import torch
from torch import Tensor

from hybrid import QuantizedTensor

from ..case import DTYPE, Inputs, Peer

Operand = tuple[Tensor, Tensor]  # (values, scales)
_GROUP_ALIGNMENT = 128  # rows
_TMA_ALIGNMENT = 4  # fp32 scales
_peer = partial(Peer, "DeepGEMM", needs="deep_gemm", hopper=True, compiles=8)


def _column_major(scales: Tensor) -> Tensor:
    """In any other layout, each call would start by transposing them."""
    *groups, rows, blocks = scales.shape
    columns = scales.new_zeros(*groups, blocks, rows + -rows % _TMA_ALIGNMENT)
    return columns.mT[..., :rows, :].copy_(scales)


def _operands(x: Inputs) -> Inputs:
    a, b = x["a"], x["b"].mT
    return {"a": (a.data, _column_major(a.scales)), "b": (b.data, b.scales)}


def _dense(a: Operand, b: Operand) -> Tensor:
    import deep_gemm

    out = a[0].new_empty(len(a[0]), len(b[0]), dtype=DTYPE)
    # The grouped calls compile for N and K by default. In this wheel, this one has to be told to.
    deep_gemm.fp8_gemm_nt(a, b, out, compiled_dims="nk")
    return out


def _padded_rows(cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """(where each row goes, the group of each padded row or else -1)."""
    lengths = cu_seqlens.diff().long()
    padding = -lengths % _GROUP_ALIGNMENT
    groups = torch.repeat_interleave(lengths)
    rows = torch.arange(len(groups), device=groups.device) + (padding.cumsum(0) - padding)[groups]
    layout = cu_seqlens.new_full((int((lengths + padding).sum()),), -1)
    layout[rows] = groups.to(layout.dtype)
    return rows, layout


def _pad_groups(x: Inputs) -> Inputs:
    rows, layout = _padded_rows(x["cu_seqlens_m"])

    def padded(t: Tensor) -> Tensor:
        raw = t.view(torch.uint8)  # FP8 tensors cannot be indexed
        return raw.new_zeros(len(layout), raw.shape[1]).index_copy_(0, rows, raw).view(t.dtype)

    a = (padded(x["a"].data), _column_major(padded(x["a"].scales)))
    return _operands(x) | {"a": a, "layout": layout}


def _contiguous(a: Operand, b: Operand, layout: Tensor) -> Tensor:
    import deep_gemm

    out = a[0].new_empty(len(layout), b[0].shape[1], dtype=DTYPE)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, layout)
    return out


def _unpad_groups(out: Tensor, x: Inputs) -> Tensor:
    return out[_padded_rows(x["cu_seqlens_m"])[0]]


def _masked_arguments(x: Inputs) -> Inputs:
    out = torch.zeros_like(x["out"])
    return _operands(x) | {"out": out, "masked_m": x["masked_m"], "expected_m": x["expected_m"]}


def _masked(a: Operand, b: Operand, out: Tensor, masked_m: Tensor, expected_m: int) -> Tensor:
    import deep_gemm

    deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, out, masked_m, expected_m)
    return out


def _live_rows(out: Tensor, x: Inputs) -> Tensor:
    """It writes whole tiles, past the end of a group."""
    dead = torch.arange(out.shape[1], device=out.device) >= x["masked_m"][:, None]
    return out.masked_fill(dead[..., None], 0)


def _each_group_apart(x: Inputs) -> Inputs:
    """It takes one contiguous matrix after another, and the lengths on the host too."""
    lengths = x["cu_seqlens_k"].diff()

    def operand(q: QuantizedTensor) -> Operand:
        groups = q.data.view(torch.uint8).split(lengths.tolist(), 1)
        data = torch.cat([group.flatten() for group in groups]).view(q.data.dtype)
        return data, _column_major(q.scales)

    sizes = {"ks": lengths.tolist(), "lengths": lengths}
    return {"a": operand(x["a"]), "b": operand(x["b"].T), "c": x["c"]} | sizes


def _k_grouped(
    a: Operand, b: Operand, c: Tensor, out: Tensor, ks: list[int], lengths: Tensor
) -> Tensor:
    import deep_gemm

    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a, b, out, ks, lengths, c)
    return out


K_GROUPED = _peer(_k_grouped, prepare=_each_group_apart)
DENSE = _peer(_dense, prepare=_operands)
CONTIGUOUS = _peer(_contiguous, prepare=_pad_groups, restore=_unpad_groups)
MASKED = _peer(_masked, prepare=_masked_arguments, restore=_live_rows)
