"""What a layer is, and the cache of its plans.

A pass is planned for a bucket of token counts, and the count itself is a run-time argument. So a
call costs one look-up, and its GEMMs neither check nor look up anything.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid import _backends
from hybrid._core.call import GemmOptions, Shape
from hybrid._core.memory import check_memory
from hybrid._core.operands import Operands
from hybrid._core.settings import allow_tf32
from hybrid._core.torch_internals import current_gpu
from hybrid._plan import cache
from hybrid._plan.autotune import tuning
from hybrid._plan.cache import round_up, tensor_key
from hybrid._plan.dispatch import light_backend
from hybrid._plan.gemm import Gemm, Tokens

from . import prebuild


class LayerOptions(NamedTuple):
    """A layer's arguments that are not tensors."""

    activation: str | None
    gate_interleave: int | None
    backend: str | None
    activation_format: str | None = None
    w1_format: str | None = None
    w2_format: str | None = None
    sorted_rows: int | None = None  # how many choices are not skipped, if the host knows


class LayerInputs(NamedTuple):
    """A layer's tensors. The first PER_TOKEN have a row for each token. `linear` has only w1."""

    x: Any = None
    topk_weights: Any = None
    topk_ids: Any = None
    w1: Any = None
    b1: Any = None
    w2: Any = None
    b2: Any = None
    # A quantized weight is its raw elements and these.
    w1_scales: Any = None
    w1_global: Any = None
    w2_scales: Any = None
    w2_global: Any = None


PER_TOKEN = 3
# Returns the output, and then what backward needs beyond the inputs, the preactivation first.
Forward = Callable[[LayerOptions, LayerInputs], tuple[Tensor, ...]]
# Takes the output's gradient, the inputs and what forward kept, and returns the gradients that are
# needed. Those with a row for each token are contiguous, and the others as `empty_like` lays them
# out. x is None unless w1 needs a gradient, and topk_ids unless there is a b2.
Backward = Callable[[Tensor, LayerInputs, Sequence[Tensor]], LayerInputs]


class Planner:
    """Makes the steps of one pass, for up to `tokens` tokens that make up to `rows` rows."""

    def __init__(self, options: LayerOptions, inputs: LayerInputs, tokens: int) -> None:
        self.options, self.routed = options, inputs.topk_weights is not None
        self.tokens = _capacity(tokens, self.routed)
        self.rows = self.tokens * inputs.topk_weights.shape[1] if self.routed else self.tokens
        if options.sorted_rows is not None:
            self.rows = _capacity(options.sorted_rows, self.routed)
        self.light_backend = light_backend(inputs.w1.device, options.backend)
        self.light = _backends.adapter(self.light_backend)

    def gemm(self, *args: Any, **options: Any) -> Callable[[Operands], None]:
        """The launch of `_gemm`."""
        return self._gemm(*args, **options).run

    def _gemm(self, op: str, axis: str, transposed: tuple[str, ...] = (), **options: Any) -> Gemm:
        """One whose `axis` counts rows, which in an MoE layer are grouped by expert."""
        activation, gate_interleave, backend, *_ = self.options
        if op != "gemm":
            options |= {"activation": activation, "gate_interleave": gate_interleave}
        grouping = f"cu_seqlens_{axis}" if self.routed else "batch"
        tokens = Tokens(axis, self.rows, self.tokens)
        return Gemm(GemmOptions(op, grouping, backend, **options), tokens, transposed)

    def launch(self, what: str, run: Callable[..., Tensor]) -> Callable[..., Any]:
        """A step that is a Triton launch of its own, and that `explain` calls `what`."""
        return run


class Layer(NamedTuple):
    """One kind of layer.

    Attributes:
        check: raises on bad arguments. Sizes may be symbolic, here and in `results`.
        results: the shapes and dtypes of the output, and of what forward keeps if it is told to.
        plan_forward: takes example inputs, and whether to keep what backward needs.
        plan_backward: takes example inputs, an example gradient, and which inputs need theirs.
    """

    name: str
    check: Callable[[LayerOptions, LayerInputs], None]
    results: Callable[[LayerOptions, LayerInputs], list[tuple[Shape, torch.dtype]]]
    plan_forward: Callable[[Planner, LayerInputs, bool], Forward]
    plan_backward: Callable[[Planner, LayerInputs, Tensor, LayerInputs], Backward]


def run_forward(
    layer: Layer, options: LayerOptions, inputs: LayerInputs, keep: bool
) -> tuple[Tensor, ...]:
    try:
        entry = _entry(layer.name, keep, options, inputs, inputs.x)
    except (AttributeError, TypeError, IndexError, RuntimeError):
        layer.check(options, inputs)  # names the argument that is no dense tensor, or has no hash
        raise
    if entry.plan is None:
        layer.check(options, inputs)
        planner = _checked_planner(layer, options, inputs, inputs.x)
        prebuild.start(layer, options, inputs, keep)
        entry.plan = layer.plan_forward(planner, inputs, keep), inputs.x.get_device()
    forward, gpu = entry.plan
    if gpu < 0 or gpu == current_gpu():
        return forward(options, inputs)
    with torch.cuda.device(gpu):
        return forward(options, inputs)


def run_backward(
    layer: Layer,
    options: LayerOptions,
    inputs: LayerInputs,
    grad: Tensor,
    kept: Sequence[Tensor],
    needs: LayerInputs,
) -> LayerInputs:
    # A saved-tensor hook may give the preactivation back with other strides.
    how = (needs, *[tensor_key(t, t.shape[1]) for t in (grad, *kept[:1])])
    entry = _entry(layer.name, how, options, inputs, grad)
    if entry.plan is None:
        check_memory("the gradient", grad)
        planner = _checked_planner(layer, options, inputs, grad)
        entry.plan = layer.plan_backward(planner, inputs, grad, needs)
    if not grad.is_cuda or grad.get_device() == current_gpu():
        return entry.plan(grad, inputs, kept)
    with torch.cuda.device(grad.device):
        return entry.plan(grad, inputs, kept)


@lru_cache(cache.MAX_PLANS)
def _capacity(tokens: int, routed: bool) -> int:
    """A dense GEMM's best tile changes with each row of tiles, and a ragged one's more slowly."""
    if routed:
        return round_up(tokens, 3)
    return round_up(tokens, 4) if tokens <= 2048 else -(-tokens // 128) * 128


def _entry(name: str, how: Any, options: LayerOptions, inputs: LayerInputs, first: Tensor) -> Any:
    tokens, routed = first.shape[0], inputs.topk_weights is not None
    if options.sorted_rows is not None:
        options = options._replace(sorted_rows=_capacity(options.sorted_rows, routed))
    key = [
        name,
        how,
        options,
        type(options.gate_interleave),  # True and 1.0 equal 1, but are refused
        first.dtype is torch.float32 and allow_tf32(),
        tuning.active,
        _capacity(tokens, routed),
    ]
    for index, t in enumerate(inputs):
        if t is not None:
            shape = t.shape
            key += (
                index,
                tensor_key(t, (shape[0] - tokens, shape[-1]) if index < PER_TOKEN else shape),
            )
    return cache.entry(*key)


def _checked_planner(
    layer: Layer, options: LayerOptions, inputs: LayerInputs, first: Tensor
) -> Planner:
    for name, tensor in inputs._asdict().items():
        if tensor is not None:
            check_memory(argument_name(layer.name, name), tensor)
    return Planner(options, inputs, first.shape[0])


def argument_name(layer: str, field: str) -> str:
    """What the layer's caller calls a field of `LayerInputs`."""
    return field.replace("w1", "weight").replace("b1", "bias") if layer == "linear" else field
