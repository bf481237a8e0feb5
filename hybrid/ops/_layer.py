"""What `linear`, `mlp` and `moe` share: from their arguments to a layer's call."""

from typing import Any

import torch
from torch import Tensor

from hybrid._autograd import main_grad
from hybrid._autograd.autocast import autocast
from hybrid._autograd.layer import Differentiable
from hybrid._autograd.modes import (
    needs_grad,
    plain_eager,
    refuse_backward,
    traced,
    unwritable_reason,
)
from hybrid._autograd.precompile import precompiling
from hybrid._core.checks import check_tensor
from hybrid._core.formats import FORMATS
from hybrid._core.memory import check_memory
from hybrid._core.operands import FLOATS
from hybrid._core.settings import is_batch_invariant
from hybrid._core.subclasses import PLAIN_TYPES, is_dtensor
from hybrid._core.torch_internals import any_autocast_enabled
from hybrid._plan.layers.dense import live_rows
from hybrid._plan.layers.layer import WEIGHTS, LayerInputs, LayerOptions, argument_name
from hybrid._plan.layers.run import run_forward
from hybrid._plan.overlap import check_output
from hybrid.quantized import QuantizedTensor, assemble, raw_parts

from ._layer_checks import check_rows

Pair = tuple[Any, Any]  # (gate, up)


def run_layer(
    op: Differentiable,
    options: LayerOptions,
    common: tuple[Any, ...],
    fuse: Any,
    more: dict[str, Any] | None,
) -> Tensor:
    """Runs a layer on its user's arguments.

    Args:
        common: the first COMMON of the `LayerInputs`, where w1 and b1 may be pairs.
        more: any others, by name. With None, a plain eager call takes the shortest way.
        fuse: `fuse_wgrad_accumulation`.
    """
    x = common[0]
    if isinstance(common[3], (tuple, list)) and op.layer.name != "linear":
        common = _with_halves(*common)
    if type(x) is not Tensor and is_dtensor(x):
        return _on_shards(op, options, common, fuse, more)
    if is_batch_invariant():
        options = options._replace(batch_invariant=True)
    if getattr(x, "ndim", 2) != 2 and options.grouping == "batch":
        return _over_rows(op, options, common, fuse, more)
    if more is None and fuse is False:
        keep = plain_eager(common)
        if keep is not None and x is not None and not x.is_meta:
            if keep:
                return op.apply(options, *common)
            return run_forward(op.layer, options, common, False)[0]
    return _run(op, options, _fields(common, more), fuse)


def _fields(common: tuple[Any, ...], more: Any) -> dict[str, Any]:
    """The arguments by their names in `LayerInputs`."""
    return dict(zip(LayerInputs._fields, common, strict=False), **more or {})


def _on_shards(
    op: Differentiable, options: LayerOptions, common: tuple[Any, ...], fuse: Any, more: Any
) -> Tensor:
    from ._sharding import sharded_layer  # it imports the slow torch.distributed.tensor

    fields = _fields(common, more)
    if fuse is not False or fields.get("out") is not None:
        name = "out" if fuse is False else "fuse_wgrad_accumulation"
        raise ValueError(f"{name} is given and x is a DTensor; expected local tensors with it")

    def run(local: dict[str, Any]) -> Tensor:
        first = tuple([local.pop(name, None) for name in LayerInputs._fields[: len(common)]])
        return run_layer(op, options, first, False, local or None)

    return sharded_layer(op.layer.name, options, fields, run)


def _over_rows(
    op: Differentiable, options: LayerOptions, common: tuple[Any, ...], fuse: Any, more: Any
) -> Tensor:
    """The layer on x (..., H), with the leading dimensions joined into one."""
    x, weights, ids, *parameters = common
    if not isinstance(x, QuantizedTensor):
        check_tensor("x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x has shape (); expected at least one dimension")
    if more or op.layer.name == "moe":
        check_rows(op.layer.name, LayerInputs(*common, **more or {}))
        weights, ids = (None, None) if ids is None else (_flat(weights), _flat(ids))
    elif fuse is False and x.ndim > 2 and plain_eager(common) and not x.is_meta:
        return op.apply_over_rows(options, *common)
    if more and more.get("row_scale") is not None:
        more = more | {"row_scale": more["row_scale"].flatten()}
    common = _flat(x), weights, ids, *parameters
    if more and more.get("out") is not None:
        return _run(op, options, _fields(common, more), fuse, flattened=True)
    result = run_layer(op, options, common, fuse, more)
    return result.view(*x.shape[:-1], result.shape[1])


def _flat(x: Any) -> Any:
    if not isinstance(x, QuantizedTensor):
        return x[None] if x.ndim == 1 else x.flatten(0, -2)
    if FORMATS[x.format].spans_rows:
        raise ValueError(
            f"x has shape {tuple(x.shape)}; expected 2 dimensions, since each matrix in "
            f"{x.format} has scales of its own"
        )
    data, scales, zeros = raw_parts("x", x, k_dim=-1)
    zeros = None if zeros is None else _flat(zeros)
    return assemble(_flat(data), _flat(scales), zeros, x.format, False, x._history)


def _run(
    op: Differentiable,
    options: LayerOptions,
    fields: dict[str, Any],
    fuse: Any,
    flattened: bool = False,
) -> Tensor:
    """Applies autocast, takes quantized tensors apart, and refuses what has no backward.

    If x was `flattened`, `out` still has its leading dimensions.
    """
    layer, out = op.layer.name, fields.get("out")
    if fuse is not False:
        if fuse is not True:
            raise TypeError(f"fuse_wgrad_accumulation is {fuse!r}; expected a bool")
        fields.update(main_grad.parameters(layer, LayerInputs(**fields)))
    if any_autocast_enabled():
        # A recipe quantizes the weights from the dtype that they have.
        names = ("x", "b1", "b1_up", "b2", *(WEIGHTS if options.recipe is None else ()))
        fields.update(zip(names, autocast(*[fields.get(name) for name in names]), strict=True))
    changes: dict[str, Any] = {}
    sources = []  # through which autograd reaches what quantized tensors were made from
    for name in ("x", *WEIGHTS):
        if isinstance(q := fields.get(name), QuantizedTensor):
            parts = raw_parts(argument_name(layer, name), q, k_dim=-1)
            if name == "x" and q.format == "int4":  # which kernels take only as a weight
                fields[name] = q.dequantize()
                continue
            fields[name], fields[f"{name}_scales"], fields[f"{name}_global"] = parts
            changes[f"{name.removesuffix('_up')}_format"] = q.format
            sources += [q._history, *parts]
    if not isinstance(fields["x"], Tensor):
        check_tensor("x", fields["x"], FLOATS)
    if out is not None:
        check_tensor("out", out, (options.out_dtype,) if options.out_dtype in FLOATS else FLOATS)
        if options.out_dtype is None:
            changes["out_dtype"] = out.dtype
    options, inputs = options._replace(**changes) if changes else options, LayerInputs(**fields)

    what = _inference_only(options, out, sources)
    if what is None or not needs_grad(*inputs, *sources):
        return op.call(options, inputs) if out is None else _write(op, options, inputs, flattened)
    if out is not None and (reason := unwritable_reason(out)):
        raise ValueError(f"out is {reason}; expected it to be written only under torch.no_grad()")
    with torch.no_grad():
        result = op.call(options, inputs) if out is None else _write(op, options, inputs, flattened)
    return refuse_backward(f"ops.{layer} with {what}", result, *inputs, *sources)


def _with_halves(
    x: Any, weights: Any, ids: Any, w1: Any, b1: Any, w2: Any, b2: Any
) -> tuple[Any, ...]:
    """The first `LayerInputs` of a call with ``w1=(gate, up)``: COMMON, and the up halves."""
    b1 = (None, None) if b1 is None else b1
    if not isinstance(b1, (tuple, list)):
        raise TypeError(f"b1 has type {type(b1).__name__}; expected a pair, since w1 is one")
    if len(w1) != 2 or len(b1) != 2:
        name, pair = ("b1", b1) if len(w1) == 2 else ("w1", w1)
        raise ValueError(f"{name} has {len(pair)} items; expected a tensor, or (gate, up)")
    if type(w1[0]) not in PLAIN_TYPES or type(w1[1]) not in PLAIN_TYPES:
        _check_halves(w1)
    return x, weights, ids, w1[0], b1[0], w2, b2, w1[1], b1[1]


def _check_halves(w1: Pair) -> None:
    gate, up = [half.format if isinstance(half, QuantizedTensor) else None for half in w1]
    if up != gate:
        raise ValueError(f"w1[1] has format {up!r}; expected {gate!r}, like w1[0]")
    for index, half in enumerate(w1):
        if up is None and not isinstance(half, Tensor):
            check_tensor(f"w1[{index}]", half, FLOATS)


def _inference_only(options: LayerOptions, out: Any, sources: list[Any]) -> str | None:
    if out is not None:
        return "an output argument"
    if options.grouping == "masked_m":
        return "masked_m"
    if options.x_format:
        return "a quantized x"
    return "quantized weights that require a gradient" if needs_grad(*sources) else None


def _write(
    op: Differentiable, options: LayerOptions, inputs: LayerInputs, flattened: bool
) -> Tensor:
    """Fills `out`: directly, or else from a result, as an operator that mutates nothing has to."""
    out, layer = inputs.out, op.layer.name
    kernels_can_write = out.is_contiguous() or (layer == "linear" and not flattened)
    if flattened:  # if it has no such view, a stand-in is checked
        inputs = inputs._replace(out=_flat(out if kernels_can_write else out.new_empty(out.shape)))
    if not (traced(*inputs) or out.is_meta):
        # An MLP has read all of x before it writes.
        read = inputs._replace(out=None, x=inputs.x if layer == "linear" else None)._asdict()
        check_output(out, {argument_name(layer, n): t for n, t in read.items() if t is not None})
        if kernels_can_write:
            op.call(options, inputs)
            torch.autograd.graph.increment_version(out)
            return out
        check_memory("out", out, may_be_negated=True)
    op.layer.check(options, inputs)
    # The layout of `out` decides which kernels the real call needs.
    planned_out = inputs.out if kernels_can_write and precompiling() else None
    result = op.call(options, inputs._replace(out=planned_out))
    if inputs.extents is not None:
        result = result.where(live_rows(options.grouping, inputs.extents, out.shape[-2]), out)
    return out.copy_(result.view(out.shape))
