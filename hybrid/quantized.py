"""`QuantizedTensor`: narrow elements, their scales, and the direction in which blocks run."""

import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ._autograd import light
from ._autograd.modes import needs_grad, refuse_backward
from ._core.checks import check_shape, check_tensor
from ._core.formats import FORMATS, Format, check_blocks, check_format
from ._core.operands import FLOATS
from ._core.torch_internals import GetAttrKey, register_pytree_node
from ._plan.dispatch import light_backend


class QuantizedTensor:
    """A matrix, or a batch of them, whose values are element × scale (× global_scale).

    It shares memory with the tensors that it wraps, so it sees every in-place write to them, and no
    assignment to their ``.data``. The shapes below are for ``dim=-1``.

    Args:
        data: (..., rows, K) elements, or (..., rows, K/2) for fp4, in uint8 or PyTorch's own dtype.
            It may also be split into blocks, as gpt-oss's (..., rows, K/32, 16) is.
        scales: (..., blocks of rows, blocks of K). Where a block is a whole row or matrix, those
            dimensions of size 1 may be left out. An fp8_* format's last blocks may be partial.
        format: the name of a format, such as "mxfp4".
        global_scale: for nvfp4, one fp32 element or one per matrix. None stands for 1.
        dim: -1 or -2, the dimension along which blocks run and fp4 is packed.
    """

    # The tensors are kept as kernels take them: in their raw dtypes, with K last, and with the
    # whole batch shape. `_transposed` says that the user sees K first, so `.T` touches no tensor.
    # `_history` is None, or a tensor through which autograd reaches whatever this was made from.
    __slots__ = (
        "_data",
        "_dtypes",
        "_format",
        "_global_scale",
        "_history",
        "_scales",
        "_transposed",
    )
    _data: Tensor
    _scales: Tensor
    _global_scale: Tensor | None
    _history: Tensor | None
    _format: str
    _transposed: bool
    _dtypes: tuple[torch.dtype, torch.dtype]  # in which `data` and `scales` are shown

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        format: str,
        global_scale: Tensor | None = None,
        *,
        dim: int = -1,
    ) -> None:
        spec = check_format("format", format)
        check_tensor("data", data, (spec.element.native, spec.element.raw))
        check_tensor("scales", scales, (spec.scale.native, spec.scale.raw), data.device)
        self._format = format
        self._transposed = blocks_run_down("data", data, dim)
        self._dtypes = (data.dtype, scales.dtype)
        # Every part is an alias of its own, so that assigning `.data` cannot replace just some.
        elements, factors = data.detach(), scales.detach().resolve_neg()
        self._data = _checked_data(_as(elements, spec.element.raw), scales, spec, self._transposed)
        self._scales = _checked_scales(_as(factors, spec.scale.raw), self, spec)
        self._global_scale = _checked_global_scale(global_scale, self._data, spec)
        self._history = history_of("QuantizedTensor", data, scales, global_scale)

    @property
    def data(self) -> Tensor:
        """The elements: of this tensor's shape, but for fp4, which halves `dim`."""
        return _as(self._data.mT if self._transposed else self._data, self._dtypes[0])

    @property
    def scales(self) -> Tensor:
        """One scale per block, with as many dimensions as `data`, in the same order."""
        return _as(self._scales.mT if self._transposed else self._scales, self._dtypes[1])

    @property
    def global_scale(self) -> Tensor | None:
        """nvfp4's second scale, of the batch's shape."""
        return self._global_scale

    @property
    def format(self) -> str:
        return self._format

    @property
    def block_dim(self) -> int:
        """-1 or -2: the dimension along which the blocks run, which a GEMM needs to be K."""
        return -2 if self._transposed else -1

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        *batch, rows, width = self._data.shape
        k = width * FORMATS[self._format].element.per_byte
        return torch.Size([*batch, k, rows] if self._transposed else [*batch, rows, k])

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def mT(self) -> "QuantizedTensor":
        """A view with the last two dimensions swapped."""
        return self._with(self._data, self._scales, self._global_scale, not self._transposed)

    @property
    def T(self) -> "QuantizedTensor":
        """A view of a single matrix, transposed."""
        if self._data.ndim != 2:
            raise ValueError(
                f".T of shape {tuple(self.shape)}; expected 2 dimensions. Use .mT for a batch"
            )
        return self.mT

    def to(
        self, device: torch.device | str | int, *, non_blocking: bool = False
    ) -> "QuantizedTensor":
        """The same values on `device`."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device is {device!r}; expected a device. For a dtype, use dequantize")
        data, scales, global_scale = (
            None if tensor is None else tensor.to(device, non_blocking=non_blocking)
            for tensor in (self._data, self._scales, self._global_scale)
        )
        return self._with(data, scales, global_scale, self._transposed)

    def dequantize(
        self, dtype: torch.dtype = torch.bfloat16, *, backend: str | None = None
    ) -> Tensor:
        """The values, computed in fp32 and rounded to `dtype`, in the memory order of `data`."""
        if dtype not in (*FLOATS, torch.float64):
            raise TypeError(
                f"dtype is {dtype!r}; expected torch.bfloat16, float16, float32 or float64"
            )
        computed = torch.float32 if dtype == torch.float64 else dtype
        scales, backend = (self._scales, self._global_scale), light_backend(self.device, backend)
        with torch.no_grad():
            values = light.dequantize(self._data, self._format, computed, *scales, backend)
        what = "QuantizedTensor.dequantize"
        values = refuse_backward(what, values.to(dtype), self._history, *scales)
        return values.mT if self._transposed else values

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["QuantizedTensor"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "QuantizedTensor":
        """Some matrices of a batch, by ints, slices or tensors of indices."""
        index = index if isinstance(index, tuple) else (index,)
        used = sum(_dimensions_used(part) for part in index)
        if used > self.ndim - 2:
            raise IndexError(
                f"index covers {used} dimensions of shape {tuple(self.shape)}; expected at most "
                f"{self.ndim - 2}, since only batch dimensions can be indexed"
            )
        global_scale = None if self._global_scale is None else self._global_scale[index]
        return self._with(self._data[index], self._scales[index], global_scale, self._transposed)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        """Only leaves can be copied, so the copy keeps none of the graph. Backward still raises."""
        leaves, context = _flatten(self)
        return _unflatten(
            [deepcopy(t.detach(), memo).requires_grad_(t.requires_grad) for t in leaves], context
        )

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor({self._format}, shape={tuple(self.shape)}, "
            f"block_dim={self.block_dim}, device={self.device})"
        )

    def _with(
        self, data: Any, scales: Any, global_scale: Tensor | None, transposed: bool
    ) -> "QuantizedTensor":
        return assemble(
            data, scales, global_scale, self._format, transposed, self._history, self._dtypes
        )


def assemble(
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    format: str,
    transposed: bool = False,
    history: Tensor | None = None,
    dtypes: tuple[torch.dtype, torch.dtype] | None = None,
) -> QuantizedTensor:
    """A `QuantizedTensor` of parts that are already as it keeps them. Nothing is checked."""
    q = object.__new__(QuantizedTensor)
    q._data = data
    q._scales = scales
    q._global_scale = global_scale
    q._format = format
    q._transposed = transposed
    q._history = history
    q._dtypes = dtypes or (FORMATS[format].element.stored, FORMATS[format].scale.stored)
    return q


def history_of(what: str, *sources: Any) -> Tensor | None:
    """Bytes cannot require a gradient, so an empty tensor does so for them if `sources` do."""
    if not needs_grad(*sources):
        return None
    return refuse_backward(what, sources[0].new_empty(0, dtype=torch.float32), *sources)


def raw_parts(name: str, q: QuantizedTensor, k_dim: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """A GEMM operand's elements, scales and global scale, oriented as the caller sees it."""
    if q.block_dim != k_dim and not FORMATS[q._format].square:
        remedy = "dim=-1" if k_dim == -1 else "dim=-2, or pass an (N, K) weight as w.mT"
        raise ValueError(
            f"{name} has {q._format} blocks that run along dimension {q.block_dim} of its shape "
            f"{tuple(q.shape)}; expected them along K, dimension {k_dim}. Quantize it with {remedy}"
        )
    data, scales = (q._data.mT, q._scales.mT) if q._transposed else (q._data, q._scales)
    return data, scales, q._global_scale


def blocks_run_down(name: str, tensor: Tensor, dim: Any) -> bool:
    """Whether `dim` is the first of the tensor's two matrix dimensions rather than the last."""
    if tensor.ndim < 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected at least 2 dimensions")
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim is {dim!r}; expected an int")
    if dim not in (-1, -2, tensor.ndim - 1, tensor.ndim - 2):
        raise ValueError(
            f"dim is {dim}; expected one of the last two dimensions of {name}, "
            f"which has shape {tuple(tensor.shape)}"
        )
    return dim in (-2, tensor.ndim - 2)


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _dimensions_used(index: Any) -> int:
    if index is Ellipsis:
        raise IndexError("index holds ...; expected indices of batch dimensions only")
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        return index.ndim
    return 0 if index is None else 1


def _checked_data(data: Tensor, scales: Tensor, format: Format, transposed: bool) -> Tensor:
    per_byte = format.element.per_byte
    if transposed:
        data = data.mT
    elif format.block_k and scales.ndim >= 2:
        split = (*scales.shape, format.block_k // per_byte)
        if data.ndim == len(split) and tuple(data.shape) == split:
            data = data.flatten(-2)
    check_blocks("data", data.shape[-1] * per_byte, format)
    return data


def _checked_scales(scales: Tensor, q: QuantizedTensor, format: Format) -> Tensor:
    *batch, rows, width = q._data.shape
    down, across = format.scale_shape(rows, width * format.element.per_byte)
    shapes = [(*batch, across, down) if q._transposed else (*batch, down, across)]
    if format.block_k is None:
        shapes.append((*batch, rows) if format.block_rows else tuple(batch))
    if format.block_rows is None and scales.numel() == 1:
        return scales.reshape(()).expand(*batch, 1, 1)
    check_shape(f"scales, for {format.name} values of shape {tuple(q.shape)},", scales, *shapes)
    if scales.ndim != q.ndim:
        scales = scales.reshape(shapes[0])
    return scales.mT if q._transposed else scales


def _checked_global_scale(scale: Tensor | None, data: Tensor, format: Format) -> Tensor | None:
    if scale is None:
        return None
    if not format.two_level:
        raise ValueError(f"global_scale is given; expected None, since {format.name!r} has none")
    check_tensor("global_scale", scale, (torch.float32,), data.device)
    batch, scale = tuple(data.shape[:-2]), scale.detach().resolve_neg()
    if scale.numel() == 1:
        return scale.reshape(()).expand(batch)
    check_shape("global_scale", scale, batch, (*batch, 1, 1), (math.prod(batch),), ())
    return scale.reshape(batch)


_TENSORS = ("_data", "_scales", "_global_scale", "_history")


def _flatten(q: QuantizedTensor) -> tuple[list[Tensor], Any]:
    """Absent tensors are left out, since CUDA graph helpers want every leaf to be a tensor."""
    names = tuple(name for name in _TENSORS if getattr(q, name) is not None)
    return [getattr(q, name) for name in names], (names, q._format, q._transposed, q._dtypes)


def _flatten_with_keys(q: QuantizedTensor) -> tuple[list[tuple[Any, Tensor]], Any]:
    leaves, context = _flatten(q)
    return list(zip(map(GetAttrKey, context[0]), leaves, strict=True)), context


def _unflatten(leaves: Iterable[Any], context: Any) -> QuantizedTensor:
    names, format, transposed, dtypes = context
    found = dict(zip(names, leaves, strict=True))
    parts = (found["_data"], found["_scales"], found.get("_global_scale"))
    return assemble(*parts, format, transposed, found.get("_history"), dtypes)


register_pytree_node(QuantizedTensor, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
