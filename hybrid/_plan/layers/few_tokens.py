"""Inference of `mlp` and `moe` on very few tokens: two launches of matrix-vector products.

Nothing is routed, so each choice reads its expert's weights for itself. That pays while the time
lost on experts that are chosen twice is less than that of the launches that are saved.
"""


from hybrid._core import device as devices
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.formats import FORMATS

from .layer import Forward, LayerInputs, Planner

MAX_TOKENS = 8
_MAX_REREAD_BYTES = 32 << 20


def _pays(tokens: int, top_k: int, t: LayerInputs) -> bool:
    experts = t.w1.shape[0] if t.w1.ndim == 3 else 1
    distinct = experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)  # under uniform routing
    reread = (tokens * top_k - distinct) * (t.w1.nbytes + t.w2.nbytes) / experts
    return tokens <= MAX_TOKENS and reread <= _MAX_REREAD_BYTES


def plan_few_tokens(planner: Planner, example: LayerInputs, keep: bool) -> Forward | None:
    """The forward pass, or None if the layer is better off with GEMMs."""
    options, x, ids = planner.options, example.x, example.topk_ids
    top_k = 1 if ids is None else ids.shape[1]
    if keep or planner.light_backend != "triton" or options.backend not in (None, "triton"):
        return None
    from hybrid._backends.triton import gemv

    w1_format, w2_format, x_format = (
        FORMATS[name] if name else None
        for name in (options.w1_format, options.w2_format, options.activation_format)
    )
    weights = [(example.w1, w1_format), (example.w2, w2_format)]
    if not (_pays(planner.tokens, top_k, example) and gemv.takes(x, weights, x_format, top_k)):
        return None
    device = devices.describe(x.device)
    first = gemv.Args(x, example.w1, example.w1_scales, example.w1_global, example.b1, ids, None)
    second = gemv.Args(
        x, example.w2, example.w2_scales, example.w2_global, example.b2, ids, example.topk_weights
    )
    up = planner.launch(
        "gemv_act",
        gemv.plan(
            first,
            w1_format,
            x_format,
            ACTIVATIONS[options.activation],
            options.gate_interleave,
            False,
            device,
        ),
    )
    down = planner.launch(
        "gemv", gemv.plan(second, w2_format, x_format, ACTIVATIONS[None], None, True, device)
    )

    def forward(_: object, t: LayerInputs) -> tuple:
        hidden = up(t.x, t.w1, t.w1_scales, t.w1_global, t.b1, t.topk_ids, None)
        return (down(hidden, t.w2, t.w2_scales, t.w2_global, t.b2, t.topk_ids, t.topk_weights),)

    return forward
