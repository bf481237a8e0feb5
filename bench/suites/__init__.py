"""The suites, their cases and their goals. A new suite is one entry in `suites`."""

from functools import cache

from .. import binds
from ..case import Suite
from ..models import FINE_GRAINED, MODELS, Draw
from ..peers import pytorch
from . import drawn, gemms, hard, host, layers, light, modes
from .gemms import FP8_BLOCKS, dense, gemm_case, quantized

__all__ = ["SUITES", "dense", "gemm_case", "quantized", "suites"]

DENSE = [
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 6144, 4096),
    (8192, 28672, 4096),
    (8192, 4096, 14336),
    (16384, 3072, 768),
]
SKINNY = [(128, 28672, 4096), (16, 28672, 4096), (16, 4096, 14336)]
ACT = [
    ("swiglu", 8192, 28672, 4096),
    ("swiglu", 16384, 6144, 1024),
    ("gelu_tanh", 16384, 3072, 768),
]
DACT = [(8192, 14336, 4096), (16384, 3072, 1024)]
SYMMETRIC = [(2048, 2048), (4096, 4096), (4096, 14336), (8192, 8192)]
MASKED = [(32, 4096, 7168), (192, 4096, 7168), (192, 7168, 2048)]
MX = [(4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192)]
MX_FORMATS = ("mxfp8", "mxfp4", "nvfp4")
TRAINED = MODELS | {"fine-grained": FINE_GRAINED}


@cache
def suites(draw: Draw) -> dict[str, Suite]:
    qwen, fp8 = "Qwen3-30B-A3B", "fp8_128x128"
    mx = [quantized(dense(s), f, f, pytorch.CUBLAS_BF16) for f in MX_FORMATS for s in MX]
    first_calls = [dense(DENSE[1]), gemms.gather(qwen), layers.training(qwen, MODELS[qwen])]
    return {
        "dense": Suite(0.98, 1.02, [dense(shape) for shape in DENSE]),
        "dense_drawn": Suite(1.00, 1.04, drawn.dense_drawn(draw)),
        "skinny": Suite(0.85, 1.05, [gemms.skinny(shape) for shape in SKINNY]),
        "act": Suite(0.98, 1.03, [gemms.act(*case) for case in ACT]),
        "dact": Suite(1.03, 1.10, [gemms.dact(*shape) for shape in DACT]),
        "grouped": Suite(0.95, 1.05, [gemms.grouped(m, p) for m in MODELS for p in ("up", "down")]),
        "gather": Suite(1.07, 1.12, [gemms.gather(model) for model in MODELS]),
        "wgrad": Suite(0.95, 1.02, [gemms.wgrad(model) for model in MODELS]),
        "symmetric": Suite(0.95, 1.15, [gemms.symmetric(*shape) for shape in SYMMETRIC]),
        "masked": Suite(0.75, 0.90, [gemms.masked(*case) for case in MASKED]),
        "masked_fp8": Suite(0.75, 0.90, [quantized(gemms.masked(*c), *FP8_BLOCKS) for c in MASKED]),
        "fp8_block": Suite(1.00, 1.08, drawn.fp8_block(draw)),
        "fp8_rowwise": Suite(1.00, 1.05, drawn.fp8_rowwise(draw)),
        "fp8_grouped": Suite(1.00, 1.05, gemms.fp8_grouped()),
        "fp8_wgrad": Suite(0.95, 1.05, [gemms.fp8_wgrad(model) for model in MODELS]),
        "mx": Suite(0.80, 0.92, mx),
        "w4a16": Suite(1.00, 1.10, drawn.w4a16(draw)),
        "moe_train": Suite(1.10, 1.20, [layers.training(*model) for model in TRAINED.items()]),
        "fp8_train": Suite(1.25, 1.50, layers.fp8_training(binds.cached_training)),
        "fp8_train_uncached": Suite(None, None, layers.fp8_training(binds.training)),
        "moe_decode": Suite(0.70, 0.88, [layers.decode(model) for model in MODELS]),
        "serve_bf16": Suite(1.05, 1.15, layers.serving(qwen)),
        "serve_fp8": Suite(
            1.00, 1.15, layers.serving(qwen, fp8) + layers.serving("DeepSeek-V3/8", fp8)
        ),
        "serve_4bit": Suite(
            1.00, 1.15, layers.serving("gpt-oss-20b", "mxfp4") + layers.serving(qwen, "int4")
        ),
        # A cost of 15% in all. Few rows by a narrow weight are known to cost more.
        "batch_invariant": Suite(1 / 1.15, None, modes.batch_invariant(), worst=0.0),
        "hard_cases": Suite(None, None, hard.cases()),
        "light": Suite(0.75, 0.90, light.cases()),
        "fallback": Suite(0.75, 0.90, [dense(s, pytorch.CUBLAS, backend="triton") for s in DENSE]),
        "host": Suite(1.0, None, host.cases(), worst=1.0),
        # These are not timed against a peer: first_call.py holds their first calls to its limits.
        "compile": Suite(1.0, None, first_calls, worst=1.0),
    }


SUITES = suites(Draw())
