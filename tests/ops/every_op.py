"""One small call of every public op, for the tests that hold all of them to the same rule."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from hybrid import ops
from tests.helpers import DEVICE, assert_same_bits, indices
from tests.ops.layers.cases import mlp_inputs, moe_inputs, normal

M, K, N, G, TOP_K = 24, 128, 64, 3, 2
PRODUCT = 2 * M * K * N  # FLOPs
SIZES = {"hidden": K, "inner": N}


class Case(NamedTuple):
    function: Callable  # of the inputs, by keyword, to one tensor
    inputs: Callable
    flops: int  # of forward
    differentiable: bool = False


def operands(a=(M, K), b=(K, N), **others):
    return {"a": normal(*a), "b": normal(*b)} | {k: normal(*s) for k, s in others.items()}


def groups(name, total):
    return {name: indices([0, 5, 5, total - 2][name == "offs" :])}


def ragged():
    return operands(b=(G, K, N), bias=(G, N)) | groups("cu_seqlens_m", M)


def with_quantized_weights(layer, format, **options):
    def function(**inputs):
        weights = inputs.keys() & {"weight", "w1", "w2"}
        return layer(**inputs | {k: ops.quantize(inputs[k], format) for k in weights}, **options)

    return function


def gemm_into(a, b):
    out = a.new_empty(M, N)
    ops.gemm(a, b, out=out)
    return out


def masked_fp8(a, b, masked_m):
    quantized = [ops.quantize(t, "mxfp8") for t in (a, b)]
    pairs = [(q.data.permute(1, 2, 0), ops.swizzle_scales(q.scales)) for q in quantized]
    out = a.new_zeros(G, M, N).permute(1, 2, 0)
    types = {"ab_dtype": "float8_e4m3fn", "sf_dtype": "float8_e8m0fnu", "sf_vec_size": 32}
    c_dtype = str(a.dtype).removeprefix("torch.")
    return ops.grouped_gemm_nt_masked(*pairs, out, masked_m, c_dtype=c_dtype, **types)


def sorted_rows():
    rows = torch.randperm(M * TOP_K, device=DEVICE).view(M, TOP_K) - 1
    return {"y": normal(M * TOP_K, K), "rows": rows, "weights": normal(M, TOP_K)}


def linear_inputs():
    return {"x": normal(M, K), "weight": normal(N, K), "bias": normal(N)}


dense_inputs = partial(mlp_inputs, M, bias=True, **SIZES)
expert_inputs = partial(moe_inputs, M, G, TOP_K, bias=True, **SIZES)

CASES = {
    "gemm": Case(ops.gemm, partial(operands, c=(M, N), bias=(N,)), PRODUCT, True),
    "batched": Case(ops.gemm, partial(operands, (G, M, K)), G * PRODUCT, True),
    "ragged": Case(ops.gemm, ragged, PRODUCT, True),
    "gathered": Case(
        ops.gemm, lambda: ragged() | {"a_idx": indices([*range(M)] * 2)}, 2 * PRODUCT, True
    ),
    "ragged_k": Case(ops.gemm, lambda: operands() | groups("cu_seqlens_k", K), PRODUCT),
    "masked": Case(
        ops.gemm, lambda: operands((G, M, K)) | {"masked_m": indices([3, 0, M])}, G * PRODUCT
    ),
    "gemm_into": Case(gemm_into, operands, PRODUCT),
    "gemm_act": Case(lambda a, b: ops.gemm_act(a, b, "swiglu")[1], operands, PRODUCT),
    "gemm_dact": Case(
        lambda a, b, preact: ops.gemm_dact(a, b, preact, "swiglu")[0],
        partial(operands, preact=(M, 2 * N)),
        PRODUCT,
    ),
    "gemm_symmetric": Case(ops.gemm_symmetric, lambda: {"a": normal(M, K)}, 2 * M * M * K),
    "masked_fp8": Case(
        masked_fp8,
        lambda: operands((G, M, K), (G, N, K)) | {"masked_m": indices([3, 0, M])},
        G * PRODUCT,
    ),
    "grouped_m": Case(
        ops.grouped_mm, lambda: operands(b=(G, K, N)) | groups("offs", M), PRODUCT, True
    ),
    "grouped_k": Case(ops.grouped_mm, lambda: operands() | groups("offs", K), PRODUCT, True),
    "grouped_n": Case(
        ops.grouped_mm, lambda: operands((G, M, K)) | groups("offs", N), PRODUCT, True
    ),
    "linear": Case(partial(ops.linear, activation="swiglu"), linear_inputs, PRODUCT, True),
    "mlp": Case(ops.mlp, dense_inputs, 3 * PRODUCT, True),
    "moe": Case(ops.moe, expert_inputs, TOP_K * 3 * PRODUCT, True),
    "linear_fp4": Case(with_quantized_weights(ops.linear, "mxfp4"), linear_inputs, PRODUCT),
    "mlp_fp8": Case(
        with_quantized_weights(ops.mlp, "mxfp8", activation_format="mxfp8"),
        dense_inputs,
        3 * PRODUCT,
    ),
    "moe_fp4": Case(with_quantized_weights(ops.moe, "nvfp4"), expert_inputs, TOP_K * 3 * PRODUCT),
    "activation": Case(lambda x: ops.activation(x, "swiglu"), lambda: {"x": normal(M, K)}, 0, True),
    "dactivation": Case(
        lambda grad, x: ops.dactivation(grad, x, "gelu"),
        lambda: {"grad": normal(M, K), "x": normal(M, K)},
        0,
    ),
    "quantize": Case(
        lambda x: ops.quantize(x, "nvfp4").dequantize(), lambda: {"x": normal(M, K)}, 0
    ),
    "swizzle": Case(
        lambda scales: ops.unswizzle_scales(ops.swizzle_scales(scales), M, 6),
        lambda: {"scales": torch.randint(255, (M, 6), dtype=torch.uint8, device=DEVICE)},
        0,
    ),
    "route": Case(
        lambda topk_ids: ops.route(topk_ids, G)[2],
        lambda: {"topk_ids": torch.randint(G, (M, TOP_K), device=DEVICE)},
        0,
    ),
    "combine": Case(ops.combine, sorted_rows, 0, True),
    "cu_seqlens": Case(ops.cu_seqlens, lambda: {"lengths": indices([3, 0, 9])}, 0),
}
DIFFERENTIABLE = [name for name, case in CASES.items() if case.differentiable]


def results(case, inputs, function=None):
    """The output and, if the case is differentiable, the gradient of each float input."""
    inputs = {
        name: t.detach().requires_grad_(case.differentiable and t.is_floating_point())
        for name, t in inputs.items()
    }
    out = (function or case.function)(**inputs)
    if case.differentiable:
        out.backward(out.detach())
    return {"out": out.detach()} | {name: t.grad for name, t in inputs.items() if t.requires_grad}


def assert_same_results(got, expected):
    assert got.keys() == expected.keys()
    for name, value in got.items():
        assert_same_bits(value, expected[name], name)
