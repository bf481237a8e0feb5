"""A call of any GEMM op is its `GemmOptions` and `Operands`. Its checks read only shapes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid.config import GemmConfig

from .checks import check_activation, check_count, check_gate_width, check_shape, check_tensor
from .formats import FORMATS, check_blocks
from .operands import FLOATS, OPERANDS, Operands

Shape = tuple[int, ...]
Allocations = dict[str, tuple[Shape, torch.dtype]]  # by operand


class GemmOptions(NamedTuple):
    """The arguments that are not operands. Formats, activations and groupings go by name."""

    op: str = "gemm"
    grouping: str = "batch"
    backend: str | None = None
    sm_count: int | None = None
    config: GemmConfig | None = None
    out_dtype: torch.dtype | None = None
    activation: str | None = None
    gate_interleave: int | None = None
    quantize_to: str | None = None
    store_preact: bool = True
    a_format: str | None = None
    b_format: str | None = None
    expected_m: int | None = None
    b_blocks_along_n: bool = False
    batch_invariant: bool = False
    e8m0_scales: bool = False

    @property
    def quantized_result(self) -> str:
        return "out" if self.op == "gemm_dact" else "postact"


_ARGUMENT_NAMES = {
    "gemm_act": {"out": "preact_out", "postact": "postact_out"},
    "gemm_dact": {"out": "dpreact_out", "postact": "postact_out", "c": "preact"},
}


def argument_name(options: GemmOptions, operand: str) -> str:
    """What the op's caller calls an operand."""
    if operand == "extents":
        return options.grouping
    return _ARGUMENT_NAMES.get(options.op, {}).get(operand, operand)


def is_swizzled(scales: Tensor | None) -> bool:
    """Only `grouped_gemm_nt_masked` passes such scales."""
    return scales is not None and scales.ndim == 6


def reads_c(options: GemmOptions, operands: Operands) -> bool:
    return isinstance(operands.beta, Tensor) or operands.beta != 0.0 or options.op == "gemm_dact"


def result_dtype(options: GemmOptions, operands: Operands) -> torch.dtype:
    return options.out_dtype or (torch.bfloat16 if options.a_format else operands.a.dtype)


def check_call(options: GemmOptions, x: Operands) -> Allocations:
    """Raises on a wrong type, dtype, device, shape or name. Sizes may be symbolic.

    Returns the results that the op has to allocate.
    """
    _check_tensors(options, x)
    _check_options(options, x)
    activation = check_activation(options.activation, options.gate_interleave)
    groups, product, _ = product_shape(options, x)
    _check_vectors(options, x, groups, product)

    op, rows, n = options.op, product[:-1], product[-1]
    shapes = {"out": product} if options.store_preact else {}
    if op == "gemm_act":
        shapes["postact"] = (*rows, check_gate_width("b", n, activation, options.gate_interleave))
    elif op == "gemm_dact":
        check_tensor("preact", x.c, FLOATS)
        width = 2 * n if activation.gated else n
        check_gate_width("preact", width, activation, options.gate_interleave)
        shapes = {"out": (*rows, width), "postact": product}
        check_shape("preact", x.c, shapes["out"])
    elif op == "gemm_symmetric" and rows[-1] != n:
        raise ValueError(f"b has {n} columns; expected {rows[-1]}, so that a @ b is square")
    if x.c is not None and op != "gemm_dact":
        check_shape("c", x.c, product, product[-2:])

    allocations = {}
    for name, shape in shapes.items():
        if (given := getattr(x, name)) is None:
            allocations[name] = (shape, result_dtype(options, x))
        else:
            check_shape(argument_name(options, name), given, shape)
    if op == "gemm_dact" and x.row_scale is not None:
        allocations["drow_scale"] = (rows, torch.float32)
    if options.quantize_to is not None:
        allocations |= _quantized_allocations(options, x, shapes[options.quantized_result])
    return allocations


def _quantized_allocations(options: GemmOptions, x: Operands, shape: Shape) -> Allocations:
    format, operand = FORMATS[str(options.quantize_to)], options.quantized_result
    name = argument_name(options, operand)
    if getattr(x, operand) is not None:
        raise ValueError(f"{name} is a tensor; expected None, since quantize_to is given")
    check_blocks(name.removesuffix("_out"), shape[-1], format)
    return dict(zip((operand, "out_scales", "out_global"), format.parts(shape), strict=False))


def _check_tensors(options: GemmOptions, x: Operands) -> None:
    check_tensor("a", x.a, (torch.uint8,) if options.a_format else FLOATS, ndim=(2, 3))
    device = x.a.device
    check_tensor("b", x.b, (torch.uint8,) if options.b_format else (x.a.dtype,), device, (2, 3))
    for name, value in x._asdict().items():
        if value is None or name in ("a", "b"):
            continue
        if name in ("alpha", "beta") and not isinstance(value, Tensor):
            continue
        axes, dtypes, _ = OPERANDS[name]
        if name == "out" and is_swizzled(x.b_scales):
            dtypes += (torch.float8_e4m3fn, torch.float8_e5m2)
        check_tensor(
            argument_name(options, name), value, dtypes, device, 1 if axes == "i" else None
        )


def _check_options(options: GemmOptions, x: Operands) -> None:
    if options.out_dtype is not None:
        if options.out_dtype not in FLOATS:
            raise TypeError(f"out_dtype is {options.out_dtype!r}; expected one of {FLOATS}")
        for name, tensor in (("out", x.out), ("postact", x.postact)):
            if tensor is not None and tensor.dtype != options.out_dtype:
                raise TypeError(
                    f"{argument_name(options, name)} has dtype {tensor.dtype}; "
                    f"expected {options.out_dtype}, which is out_dtype"
                )
    if x.out is not None and not options.store_preact:
        raise ValueError("preact_out is a tensor; expected None, since store_preact is False")
    if options.sm_count is not None:
        check_count("sm_count", options.sm_count, 1)
    if options.expected_m is not None:
        check_count("expected_m", options.expected_m, 0)
        if options.grouping not in ("masked_m", "cu_seqlens_m"):
            raise ValueError("expected_m is given alone; expected it with masked_m or cu_seqlens_m")
    if options.config is not None and not isinstance(options.config, GemmConfig):
        raise TypeError(f"config is {options.config!r}; expected a hybrid.GemmConfig")
    if options.batch_invariant:
        check_batch_invariant("quantize_to", options.quantize_to)
        if options.config and (split_k := options.config.split_k) not in (None, 1):
            raise ValueError(f"config.split_k is {split_k}; expected 1, as batch invariance is on")


def check_batch_invariant(argument: str, format: str | None) -> None:
    """That quantizing activations to this format, if any, keeps their rows independent."""
    if format is not None and FORMATS[format].spans_rows:
        raise ValueError(
            f"{argument} is {format!r}, whose scales depend on several rows; expected a format "
            "that scales each row on its own, since batch invariance is on"
        )


def value_shape(elements: Tensor, format: str | None, k_dim: int) -> Shape:
    """The shape of an operand's values, which for FP4 is not that of its bytes."""
    shape = list(elements.shape)
    shape[k_dim] *= FORMATS[format].element.per_byte if format else 1
    return tuple(shape)


def product_shape(options: GemmOptions, x: Operands) -> tuple[int, Shape, int]:
    """The number of groups, the shape of ``a @ b``, and K. Raises if the operands disagree."""
    a = value_shape(x.a, options.a_format, -1)
    b = value_shape(x.b, options.b_format, -1 if options.b_blocks_along_n else -2)
    if x.b_up is not None:
        b = (*b[:-1], 2 * b[-1])
    (m, k), n, grouping = a[-2:], b[-1], options.grouping

    if grouping in ("batch", "masked_m"):
        if x.a_idx is not None:
            raise ValueError("a_idx is given alone; expected it with cu_seqlens_m or cu_seqlens_k")
        batch = a[:-2] if len(b) == 2 or (len(a) == 3 and b[0] == 1) else b[:1]
        if len(a) == 3 and a[0] != 1:
            check_shape("b", b, (a[0], k, n), (k, n), (1, k, n))
        if grouping == "masked_m":
            if not batch:
                raise ValueError(f"a has shape {(m, k)}; expected (G, M, K), as masked_m is given")
            check_shape("masked_m", x.extents, batch)
        check_shape("b", b, (*b[:-2], k, n))
        return batch[0] if batch else 1, (*batch, m, n), k

    groups = x.extents.shape[0] - 1
    if groups < 0:
        raise ValueError(f"{grouping} is empty; expected one entry more than the groups")
    if len(a) != 2:
        raise ValueError(f"a has shape {a}; expected 2 dimensions, as {grouping} is given")
    if grouping == "cu_seqlens_k":
        k = k if x.a_idx is None else x.a_idx.shape[0]
        check_shape("b", b, (k, n))
        return groups, (groups, m, n), k
    if len(b) == 3:
        check_shape("cu_seqlens_m", x.extents, (b[0] + 1,))
    check_shape("b", b, (groups, k, n))
    return groups, (m if x.a_idx is None else x.a_idx.shape[0], n), k


def _check_vectors(options: GemmOptions, x: Operands, groups: int, product: Shape) -> None:
    if x.bias is not None:
        check_shape("bias", x.bias, product[-1:], (groups, product[-1]))
    if x.row_scale is not None:
        check_shape("row_scale", x.row_scale, product[:-1], product[-2:-1])
    for name, factor in (("alpha", x.alpha), ("beta", x.beta)):
        if isinstance(factor, Tensor) and factor.numel() != 1:
            _check_per_group(name, factor, groups, "1 element, or ")
    if x.amax is not None:
        _check_per_group("amax", x.amax, groups, "")
    if x.group_order is not None:
        if options.grouping == "batch" and len(product) == 2:
            raise ValueError("group_order is given; expected it only with groups or a batch")
        check_shape("group_order", x.group_order, (groups,))
    if x.signals is not None:
        if options.grouping != "masked_m":
            raise ValueError("signals is given alone; expected it with masked_m")
        check_shape("signals", x.signals, (groups,))


def _check_per_group(name: str, tensor: Any, groups: int, alternative: str) -> None:
    if tensor.numel() != groups or sum(1 for size in tensor.shape if size != 1) > 1:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; "
            f"expected {alternative}a vector with one element for each of {groups} groups"
        )
