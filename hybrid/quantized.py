"""`QuantizedTensor`: narrow elements, their scales, and the direction in which blocks run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ._autograd import light
from ._autograd.modes import needs_grad, refuse_backward
from ._core import quantized_parts as parts
from ._core.checks import check_tensor
from ._core.formats import DEFAULT_ZERO_POINT, FORMATS, FP32, check_format, format_of
from ._core.operands import FLOATS, INDICES
from ._core.pickles import allow_loading
from ._core.quantized_parts import viewed_as
from ._core.torch_internals import GetAttrKey, register_pytree_node
from ._plan.dispatch import light_backend


class QuantizedTensor:
    """A matrix, or a batch of them, of values (element - zero point) × scale (× global_scale).

    It shares memory with the tensors that it wraps, so it sees every in-place write to them, and no
    assignment to their ``.data``. The shapes below are for ``dim=-1``.

    Args:
        data: (..., rows, K) elements, or (..., rows, K/2) for 4 bits, as bytes or PyTorch's dtype.
            It may also be split into blocks, as gpt-oss's (..., rows, K/32, 16) is.
        scales: (..., blocks of rows, blocks of K). Where a block is a whole row or matrix, those
            dimensions of size 1 may be left out. An fp8_* format's last blocks may be partial.
            For int4, their shape says whether a block is 32, 64 or 128 values, or a whole row.
        format: the name of a format, such as "mxfp4".
        global_scale: for nvfp4, one element or one per matrix. None stands for 1.
        dim: -1 or -2, the dimension along which blocks run and 4-bit elements are packed.
        zero_points: for int4, uint8 in the shape of `scales`. None stands for 8.
    """

    # The tensors are kept as kernels take them: narrow floats as bytes, K last, and with the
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
        "_zero_points",
    )
    _data: Tensor
    _scales: Tensor
    _global_scale: Tensor | None
    _zero_points: Tensor | None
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
        zero_points: Tensor | None = None,
    ) -> None:
        spec = check_format("format", format)
        parts.check_dtypes(data, scales, spec)
        self._format = format
        self._transposed = down = parts.blocks_run_down("data", data, dim)
        self._dtypes = (data.dtype, scales.dtype)
        # Every part is an alias of its own, so that assigning `.data` cannot replace just some.
        self._data = parts.checked_data(data.detach(), scales, spec, down)
        self._scales = parts.checked_scales(scales.detach().resolve_neg(), self._data, spec, down)
        self._global_scale = parts.checked_global_scale(global_scale, self._data, spec)
        self._zero_points = parts.checked_zero_points(zero_points, self._scales, spec, down)
        self._history = history_of("QuantizedTensor", data, scales, global_scale)

    @property
    def data(self) -> Tensor:
        """The elements: of this tensor's shape, but that 4 bits halve `dim`."""
        return viewed_as(self._data.mT if self._transposed else self._data, self._dtypes[0])

    @property
    def scales(self) -> Tensor:
        """One scale per block, with as many dimensions as `data`, in the same order."""
        return viewed_as(self._scales.mT if self._transposed else self._scales, self._dtypes[1])

    @property
    def global_scale(self) -> Tensor | None:
        """nvfp4's second scale, of the batch's shape."""
        return self._global_scale

    @property
    def zero_points(self) -> Tensor | None:
        """int4's, in the shape of `scales`."""
        zeros = self._zero_points
        return zeros.mT if self._transposed and zeros is not None else zeros

    @property
    def _extra(self) -> Any:
        """The third part, of which no format has two."""
        return self._global_scale if self._zero_points is None else self._zero_points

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
    def dtype(self) -> torch.dtype:
        """That of `data`."""
        return self.data.dtype

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def mT(self) -> "QuantizedTensor":
        """A view with the last two dimensions swapped."""
        return self._with(self._data, self._scales, self._extra, not self._transposed)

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
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def narrow(self, dim: int, start: int, length: int) -> "QuantizedTensor":
        """A view, as `Tensor.narrow` gives. It must not cut a block that has a fixed size.

        A scale of a whole row or matrix is shared with the view, not cut.
        """
        if isinstance(dim, bool) or not isinstance(dim, int):
            raise TypeError(f"dim is {dim!r}; expected an int")
        if not -self.ndim <= dim < self.ndim:
            raise ValueError(f"dim is {dim}; expected a dimension of shape {tuple(self.shape)}")
        dim, extent = dim % self.ndim, self.shape[dim]
        span = (parts.checked_start(start, length, extent), length)
        if dim < self.ndim - 2:
            return self._map(lambda part: part.narrow(dim, *span))
        format = format_of(self._format, self.shape[self.block_dim], self._scales)
        along_k = dim - self.ndim == self.block_dim
        block, packed = (
            (format.block_k, format.element.per_byte) if along_k else (format.block_rows, 1)
        )

        def cut(part: Tensor, block: int | None) -> Tensor:
            return parts.narrow_blocks(part, -1 if along_k else -2, *span, extent, block)

        scales = cut(self._scales, block)
        extra = self._global_scale if self._zero_points is None else cut(self._zero_points, block)
        return self._with(cut(self._data, packed), scales, extra, self._transposed)

    def copy_(self, other: "QuantizedTensor") -> "QuantizedTensor":
        """Overwrites the parts in place with those of `other`, which has the same format and shape.

        Nothing is written unless every part fits. The two may overlap. A scale that this view
        shares with the rest of a row, matrix or batch changes for all of it.
        """
        if not isinstance(other, QuantizedTensor):
            raise TypeError(f"other has type {type(other).__name__}; expected a QuantizedTensor")
        if (other._format, other.shape) != (self._format, self.shape):
            raise ValueError(f"other is {other}; expected the format and shape of {self}")
        if other._transposed != self._transposed:
            raise ValueError(f"other is {other}; expected a block_dim of {self.block_dim}")
        name, default = "global_scale", 1
        if self._format == "int4":
            name, default = "zero_points", DEFAULT_ZERO_POINT
        copies = [("data", self._data, other._data), ("scales", self._scales, other._scales)]
        own, extra = self._extra, other._extra
        if own is not None:
            extra = own.new_full((), default).expand_as(own) if extra is None else extra
            copies.append((name, own, extra))
        elif extra is not None:
            raise ValueError(f"other has {name}; expected none, since this tensor has none")
        with torch.no_grad():
            for target, source in [parts.checked_copy(*copy) for copy in copies]:
                target.copy_(source)
        return self

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Contiguous tensors for `from_state_dict`, with K last. `data` may be this one's memory.

        `format` and `block_dim` are tensors too, so that safetensors saves them.
        """
        scales = {
            "scales": viewed_as(self._scales, self._dtypes[1]),
            "global_scale": self._global_scale,
            "zero_points": self._zero_points,
        }
        state = {
            "data": viewed_as(self._data.contiguous(), self._dtypes[0]),
            # Shards may share these, and safetensors refuses tensors that overlap.
            **{
                key: t.clone(memory_format=torch.contiguous_format)
                for key, t in scales.items()
                if t is not None
            },
            "format": torch.tensor(list(self._format.encode()), dtype=torch.uint8, device="cpu"),
            "block_dim": torch.tensor(self.block_dim, device="cpu"),
        }
        return {prefix + key: tensor.detach() for key, tensor in state.items()}

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor], prefix: str = "") -> "QuantizedTensor":
        """Wraps what `state_dict` gave. Other keys are ignored."""
        keys = [prefix + key for key in ("data", "scales", "format", "block_dim")]
        if missing := [key for key in keys if key not in state]:
            raise ValueError(f"state lacks {missing}; expected what state_dict gives")
        data, scales, format, dim = (state[key] for key in keys)
        check_tensor(keys[2], format, (torch.uint8,), ndim=1)
        check_tensor(keys[3], dim, INDICES)
        if dim.tolist() not in (-1, -2):
            raise ValueError(f"{keys[3]} is {dim.tolist()}; expected -1 or -2")
        outer, zeros = (state.get(prefix + key) for key in ("global_scale", "zero_points"))
        name = bytes(format.tolist()).decode(errors="replace")
        q = QuantizedTensor(data, scales, name, outer, zero_points=zeros)
        return q if dim == -1 else q.mT

    def dequantize(
        self, dtype: torch.dtype = torch.bfloat16, *, backend: str | None = None
    ) -> Tensor:
        """The values, computed in fp32 and rounded to `dtype`, in the memory order of `data`."""
        if dtype not in (*FLOATS, torch.float64):
            raise TypeError(
                f"dtype is {dtype!r}; expected torch.bfloat16, float16, float32 or float64"
            )
        computed = torch.float32 if dtype == torch.float64 else dtype
        scales, backend = _kernel_scales(self), light_backend(self.device, backend)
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
        index = parts.checked_batch_index(index, self.shape)
        return self._map(lambda part: part[index])

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        for name, value in ({"_zero_points": None} | state[1]).items():  # older files lack them
            setattr(self, name, value)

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

    def _with(self, data: Any, scales: Any, extra: Any, transposed: bool) -> "QuantizedTensor":
        return assemble(data, scales, extra, self._format, transposed, self._history, self._dtypes)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        extra = None if self._extra is None else function(self._extra)
        return self._with(function(self._data), function(self._scales), extra, self._transposed)


def assemble(
    data: Tensor,
    scales: Tensor,
    extra: Tensor | None,
    format: str,
    transposed: bool = False,
    history: Tensor | None = None,
    dtypes: tuple[torch.dtype, torch.dtype] | None = None,
) -> QuantizedTensor:
    """A `QuantizedTensor` of parts that are already as it keeps them. Nothing is checked."""
    q = object.__new__(QuantizedTensor)
    q._data = data
    q._scales = scales
    q._global_scale, q._zero_points = (None, extra) if format == "int4" else (extra, None)
    q._format = format
    q._transposed = transposed
    q._history = history
    spec = FORMATS[format]
    q._dtypes = dtypes or (
        spec.element.stored,
        scales.dtype if format == "int4" else spec.scale.stored,
    )
    return q


def history_of(what: str, *sources: Any) -> Tensor | None:
    """Bytes cannot require a gradient, so an empty tensor does so for them if `sources` do."""
    if not needs_grad(*sources):
        return None
    return refuse_backward(what, sources[0].new_empty(0, dtype=torch.float32), *sources)


def raw_parts(name: str, q: QuantizedTensor, k_dim: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """A GEMM operand's elements, scales, and global scale or zero points, as the caller sees it."""
    if q.block_dim != k_dim and not FORMATS[q._format].square:
        remedy = "dim=-1" if k_dim == -1 else "dim=-2, or pass an (N, K) weight as w.mT"
        raise ValueError(
            f"{name} has {q._format} blocks that run along dimension {q.block_dim} of its shape "
            f"{tuple(q.shape)}; expected them along K, dimension {k_dim}. Quantize it with {remedy}"
        )
    scales, extra = _kernel_scales(q)
    if not q._transposed:
        return q._data, scales, extra
    return q._data.mT, scales.mT, extra if q._zero_points is None else q._zero_points.mT


def has_e8m0_blocks(q: QuantizedTensor) -> bool:
    """Whether its type of scale proves that blocks of 128 are scaled by powers of two."""
    return q._format in ("fp8_1x128", "fp8_128x128") and q._scales.element_size() == 1


def _kernel_scales(q: QuantizedTensor) -> tuple[Tensor, Tensor | None]:
    """The scales and the third part. Narrower ones are widened at each call, so never go stale."""
    scales, outer = q._scales, q._global_scale
    if FORMATS[q._format].scale is FP32:
        scales = parts.widened(scales)
    if outer is None:
        return scales, q._zero_points
    return scales, parts.widened(outer)


_TENSORS = ("_data", "_scales", "_global_scale", "_zero_points", "_history")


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
    extra = found.get("_global_scale", found.get("_zero_points"))
    return assemble(
        found["_data"], found["_scales"], extra, format, transposed, found.get("_history"), dtypes
    )


register_pytree_node(QuantizedTensor, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
allow_loading(QuantizedTensor)
