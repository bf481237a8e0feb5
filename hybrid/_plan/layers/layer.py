"""What a layer is: its arguments, and the `Planner` that makes the steps of its passes."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid import _backends
from hybrid._core.call import GemmOptions, Shape
from hybrid._core.operands import Operands
from hybrid._plan import cache
from hybrid._plan.cache import round_up
from hybrid._plan.dispatch import light_backend
from hybrid._plan.gemm import Gemm, Tokens


class LayerOptions(NamedTuple):
    """A layer's arguments that are not tensors."""

    activation: str | None
    gate_interleave: int | None
    backend: str | None
    activation_format: str | None = None
    sm_count: int | None = None
    recipe: str | None = None
    out_dtype: torch.dtype | None = None
    grouping: str = "batch"  # what `extents` is: "cu_seqlens_m" or "masked_m"
    expected_m: int | None = None
    x_format: str | None = None
    w1_format: str | None = None
    w2_format: str | None = None
    sorted_rows: int | None = None  # how many choices are not skipped, if the host knows
    batch_invariant: bool = False


# A matrix as a GEMM takes it: its elements and, if it is quantized, its scales and its global
# scale or zero points.
Parts = tuple[Any, Any, Any]


class LayerInputs(NamedTuple):
    """A layer's tensors. `linear` has only w1.

    A call that has only the first few, at least COMMON, may pass just those and save host time.
    """

    x: Any = None
    topk_weights: Any = None
    topk_ids: Any = None
    w1: Any = None
    b1: Any = None
    w2: Any = None
    b2: Any = None

    # With ``w1=(gate, up)``, the fields of w1 and b1 hold the gate half, and UP_FIELDS the other.
    w1_up: Any = None
    b1_up: Any = None
    out: Any = None  # contiguous, but in `linear`. An operator takes one only in `precompile`
    row_scale: Any = None
    extents: Any = None
    expert_map: Any = None
    # A quantized tensor is its raw elements and these.
    x_scales: Any = None
    x_global: Any = None
    w1_scales: Any = None
    w1_global: Any = None
    w1_up_scales: Any = None
    w1_up_global: Any = None
    w2_scales: Any = None
    w2_global: Any = None
    # For fuse_wgrad_accumulation. In a call, the parameter that the weight is, or is a view or a
    # cast of. In a backward pass, that parameter's main_grad, viewed as the weight is.
    w1_main: Any = None
    w1_up_main: Any = None
    w2_main: Any = None

    @property
    def w1_parts(self) -> Parts:
        return self.w1, self.w1_scales, self.w1_global

    @property
    def w2_parts(self) -> Parts:
        return self.w2, self.w2_scales, self.w2_global

    @property
    def up_half(self) -> "LayerInputs":
        """With the up half in the gate's place."""
        return as_inputs(_up_half(self))

    @property
    def preact_width(self) -> int:
        return self.w1.shape[-2] * (1 if self.w1_up is None else 2)


COMMON, PAIRED = 7, 9  # how many fields a usual call has, and one with a pair
WEIGHTS = ("w1", "w1_up", "w2")
UP_FIELDS = {field.replace("_up", ""): field for field in LayerInputs._fields if "_up" in field}
PER_TOKEN = ("x", "topk_weights", "topk_ids", "out", "row_scale", "x_scales")  # have a row for each
_ABSENT = tuple(LayerInputs())
_up_half = attrgetter(*(UP_FIELDS.get(field, field) for field in LayerInputs._fields))
# Returns the output, and then what backward needs beyond the inputs, the preactivation first.
Forward = Callable[[LayerOptions, LayerInputs], tuple[Tensor, ...]]
# Takes the output's gradient, the inputs and what forward kept, and returns the gradients that are
# needed. Those with a row for each token are contiguous, and the others as `empty_like` lays them
# out. x is None unless w1 needs a gradient, and topk_ids unless there is a b2.
Backward = Callable[[Tensor, LayerInputs, Sequence[Tensor]], LayerInputs]


def as_inputs(values: tuple[Any, ...]) -> LayerInputs:
    """``LayerInputs(*values)``, with less host time."""
    return tuple.__new__(LayerInputs, values + _ABSENT[len(values) :])


def compute_dtype(options: LayerOptions, x: Tensor) -> torch.dtype:
    """That of the activations, and by default of the output."""
    return torch.bfloat16 if options.x_format else x.dtype


class Planner:
    """Makes the steps of one pass, for up to `tokens` tokens that make up to `rows` rows.

    Attributes:
        routed: whether the layer sorts the rows by expert, and gathers the tokens as it loads them.
        grouped: whether each expert has its own rows, whoever sorted them.
        masked: whether the rows are a batch, with the same room for each expert. They have no
            bucket, and `tokens` and `rows` say nothing.
        live_rows: how many of the rows are expected to have an expert.
        dtype: that of the activations, or in backward of their gradients.
    """

    def __init__(self, options: LayerOptions, inputs: LayerInputs, first: Tensor) -> None:
        """`first` is x, or in backward the output's gradient."""
        self.options = options = bucketed(options)
        self.dtype = compute_dtype(options, first)
        self.routed, self.masked = inputs.topk_weights is not None, options.grouping == "masked_m"
        self.grouped = self.routed or options.grouping != "batch"
        self.tokens = bucket(first.shape[0], self.grouped)
        self.rows = self.tokens * inputs.topk_weights.shape[1] if self.routed else self.tokens
        if options.sorted_rows is not None:
            self.rows = options.sorted_rows
        self.live_rows: float = self.rows
        self._expected_m = options.expected_m
        if inputs.expert_map is not None and len(inputs.expert_map) > len(inputs.w1):
            self.live_rows *= len(inputs.w1) / len(inputs.expert_map)
            self._expected_m = -(-self.rows // len(inputs.expert_map))
        self.light_backend = light_backend(inputs.w1.device, options.backend)
        self.light = _backends.adapter(self.light_backend)

    def gemm(self, *args: Any, **options: Any) -> Callable[[Operands], None]:
        """The launch of `_gemm`."""
        return self._gemm(*args, **options).run

    def _gemm(
        self,
        op: str,
        axis: str,
        transposed: tuple[str, ...] = (),
        zero_padding: tuple[str, ...] = (),
        padded: bool = False,
        **options: Any,
    ) -> Gemm:
        """One whose `axis` counts rows, which may be grouped by expert.

        `padded` operands have one size for the whole bucket.
        """
        activation, gate_interleave, backend, *_ = self.options
        if op != "gemm":
            options |= {"activation": activation, "gate_interleave": gate_interleave}
        if axis == "m":
            options["expected_m"] = self._expected_m
        grouping, tokens = self.options.grouping, None
        if not self.masked:
            grouping = f"cu_seqlens_{axis}" if self.grouped else "batch"
            tokens = None if padded else Tokens(axis, self.rows, self.tokens)
        how = GemmOptions(op, grouping, backend, self.options.sm_count, **options)
        return Gemm(how, tokens, transposed, zero_padding)

    def launch(self, what: str, run: Callable[..., Any]) -> Callable[..., Any]:
        """A step that is a Triton launch of its own, and that `explain` calls `what`."""
        return run


PlanForward = Callable[[Planner, LayerInputs, bool], Forward]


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
    plan_forward: PlanForward
    plan_backward: Callable[[Planner, LayerInputs, Tensor, LayerInputs], Backward]


@lru_cache(cache.MAX_PLANS)
def bucket(tokens: int, grouped: bool) -> int:
    """A dense GEMM's best tile changes with each row of tiles, and a ragged one's more slowly."""
    if grouped:
        return round_up(tokens, 3)
    return round_up(tokens, 4) if tokens <= 2048 else -(-tokens // 128) * 128


def bucketed(options: LayerOptions) -> LayerOptions:
    rows, expected = (n and bucket(n, True) for n in (options.sorted_rows, options.expected_m))
    return options._replace(sorted_rows=rows, expected_m=expected)


def argument_name(layer: str, field: str) -> str:
    """What the layer's caller calls a field of `LayerInputs`."""
    if layer == "linear":
        return field.replace("w1", "weight").replace("b1", "bias")
    return field.replace("_up", "[1]")
