"""Inference of `mlp` and `moe` on very few tokens: two launches of matrix-vector products.

Nothing is routed, so each choice multiplies its expert's weights for itself.
"""

from typing import Any

from hybrid._core.activations import ACTIVATIONS
from hybrid._core.formats import FORMATS

from .layer import Forward, LayerInputs, LayerOptions, Planner

_MAX_TOKENS = 8
_MAX_EXCESS = 64e6  # bytes, which take as long as the launches that are saved


def _pays(planner: Planner, up: Any, down: Any) -> bool:
    """On an H100, multiplying one weight takes about as long as reading one byte from memory.

    GEMMs would take the time of reading each chosen expert once.
    """
    experts, tokens = 1 if up.args.ids is None else len(up.args.w), max(planner.tokens, 1)
    chance = min(planner.live_rows / tokens / experts, 1)  # under uniform routing
    chosen = experts * (1 - (1 - chance) ** tokens)
    multiplied = planner.live_rows * (up.n * up.k + down.n * down.k)
    read = chosen * (up.args.w.nbytes * (1 + up.pair) + down.args.w.nbytes) / experts
    return multiplied - read <= _MAX_EXCESS


def plan_few_tokens(planner: Planner, example: LayerInputs, keep: bool) -> Forward | None:
    """The forward pass, or None if the layer needs GEMMs or is faster with them."""
    options = planner.options
    on_triton = planner.light_backend == "triton" and options.backend in (None, "triton")
    if keep or planner.tokens > _MAX_TOKENS or not on_triton or options.sm_count:
        return None
    if example.extents is not None or example.row_scale is not None or options.recipe:
        return None
    if options.out_dtype not in (None, example.x.dtype) or options.batch_invariant:
        return None
    from hybrid._backends.triton import gemv

    def first(t: LayerInputs) -> gemv.Args:
        return gemv.Args(t.x, *t.w1_parts, t.b1, t.topk_ids, None, t.expert_map)

    def second(hidden: Any, t: LayerInputs) -> gemv.Args:
        return gemv.Args(hidden, *t.w2_parts, t.b2, t.topk_ids, t.topk_weights, t.expert_map)

    names = options.w1_format, options.w2_format, options.activation_format
    w1_format, w2_format, x_format = (FORMATS[name] if name else None for name in names)
    gating = ACTIVATIONS[options.activation], options.gate_interleave
    plain = ACTIVATIONS[None], None
    pair = example.w1_up is not None
    up = gemv.Projection(first(example), w1_format, x_format, *gating, combines=False, pair=pair)
    down = gemv.Projection(second(example.x, example), w2_format, x_format, *plain, combines=True)
    if not (gemv.takes(up) and gemv.takes(down) and _pays(planner, up, down)):
        return None
    run_up = planner.launch(f"gemv_act {up.n}×{up.k}", gemv.plan(up))
    run_down = planner.launch(f"gemv {down.n}×{down.k}", gemv.plan(down))

    def forward(_: LayerOptions, t: LayerInputs) -> Any:
        hidden = run_up(first(t), first(t.up_half) if pair else None)
        return (run_down(second(hidden, t), None, t.out),)

    return forward
