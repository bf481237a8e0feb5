"""A model-sized call of each kernel family, as a function of its row and group counts."""

from functools import partial

import torch

from hybrid import GemmConfig, ops

H, I = 4096, 1536  # noqa: E741
x = partial(torch.empty, dtype=torch.bfloat16)
fp32 = partial(torch.empty, dtype=torch.float32)
ints = partial(torch.empty, dtype=torch.int32)


def _gathered(m, g):
    return {"cu_seqlens_m": ints(g + 1), "a_idx": ints(m)}


FAMILIES = {
    "dense": lambda m, g: ops.gemm(x(m, H), x(H, H).T),
    "accumulate": lambda m, g: ops.gemm(x(m, H).T, x(m, H), c=fp32(H, H), out_dtype=torch.float32),
    "act": lambda m, g: ops.gemm_act(x(m, H), x(8 * I, H).T, "swiglu", bias=x(8 * I)),
    "dact": lambda m, g: ops.gemm_dact(x(m, H), x(H, 8 * I), x(m, 16 * I), "swiglu"),
    "symmetric": lambda m, g: ops.gemm_symmetric(x(g, 8 * -(-m // 8), H)),
    "grouped": lambda m, g: ops.gemm(x(m, I), x(g, H, I).mT, cu_seqlens_m=ints(g + 1)),
    "gather_act": lambda m, g: ops.gemm_act(
        x(m, H), x(g, 2 * I, H).mT, "swiglu", amax=fp32(g), **_gathered(m, g)
    ),
    "gather_dact": lambda m, g: ops.gemm_dact(
        x(m, H), x(g, H, I), x(m, 2 * I), "swiglu", row_scale=fp32(m), **_gathered(m, g)
    ),
    "wgrad": lambda m, g: ops.gemm(x(m, H).T, x(m, I), cu_seqlens_k=ints(g + 1)),
    "gather_wgrad": lambda m, g: ops.gemm(
        x(m, H).T, x(m, I), cu_seqlens_k=ints(g + 1), a_idx=ints(m)
    ),
    "masked": lambda m, g: ops.gemm(x(g, m, H), x(g, I, H).mT, masked_m=ints(g), signals=ints(g)),
}


def _quantized(format, *shape):
    return ops.quantize(x(*shape), format)


QUANTIZED = {
    "rows": lambda m, g: ops.gemm(_quantized("fp8_row", m, H), _quantized("fp8_row", H, H).T),
    "swapped_blocks": lambda m, g: ops.gemm(
        _quantized("fp8_1x128", 100, H),
        _quantized("fp8_128x128", 8 * H, H).T,
        config=GemmConfig(swap_ab=True),
    ),
    "grouped_blocks": lambda m, g: ops.gemm(
        _quantized("fp8_1x128", m, I),
        _quantized("fp8_128x128", g, H, I).mT,
        cu_seqlens_m=ints(g + 1),
    ),
    "fp4_weights": lambda m, g: ops.gemm(x(16, H), _quantized("nvfp4", H, H).T),
    "fp4_prefill": lambda m, g: ops.gemm(x(1024, H), _quantized("mxfp4", H, H).T),
    "int4_weights": lambda m, g: ops.gemm(x(16, H), _quantized("int4", H, H).T),
    "fp8_weights": lambda m, g: ops.gemm(x(64, H), _quantized("fp8_128x128", 8 * H, H).T),
    "fp4_experts": lambda m, g: ops.gemm_act(
        x(m, 2880),
        _quantized("mxfp4", g, 2 * I, 2880).mT,
        "swiglu_oai",
        bias=x(g, 2 * I),
        gate_interleave=1,
        **_gathered(m, g),
    ),
    "to_mxfp8": lambda m, g: ops.gemm_act(x(m, H), x(8 * I, H).T, "swiglu", quantize_to="mxfp8"),
    "blocks_to_blocks": lambda m, g: ops.gemm_act(
        _quantized("fp8_1x128", m, H),
        _quantized("fp8_128x128", 8 * I, H).T,
        "swiglu",
        quantize_to="fp8_1x128",
    ),
}
