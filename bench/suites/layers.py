"""Cases of `ops.moe`, in training and in serving."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper
from itertools import zip_longest

import torch

from hybrid import ops

from .. import binds, checks, inputs, work
from ..case import GPU, MICROSECONDS, Bind, Case, Inputs, Peer
from ..models import MODELS, SERVED, Model
from ..peers import humming, pytorch, sonic_moe, transformers

_LLAMA_MLP = partial(inputs.mlp, 8192, 4096, 14336)
_TOKENS = (1, 16, 128, 1024, 8192)
# Microseconds at each of those counts, recorded once on an H100 with cold L2 and CUDA graphs: the
# best of vLLM's Triton kernel, Humming and OpenAI's triton_kernels. The routing was another draw.
_RECORDED = {
    ("Qwen3-30B-A3B", None): (39.4, 252, 412, 494, 1624),
    ("Qwen3-30B-A3B", "fp8_128x128"): (28.5, 132, 221, 287, 1081),
    ("DeepSeek-V3/8", "fp8_128x128"): (37.5, 193, 458, 624, 1807),
    ("gpt-oss-20b", "mxfp4"): (47.5, 180, 235, 578, 2789),
}
# The options that checkpoints in each format are served with.
OPTIONS: dict[str, Inputs] = {
    "fp8_128x128": {"activation_format": "fp8_1x128"},
    "mxfp4": {"activation": "swiglu_oai", "gate_interleave": 1},
    "int4": {},
}


def _forward(name: str, model: Model) -> Case:
    make, check = partial(inputs.moe, model), partial(checks.layer, "moe")
    return Case(name, ops.moe, make, check, work.expert_bytes, ())


def _kept_for_backward(op: Callable[..., torch.Tensor], x: Inputs) -> float:
    def held() -> int:
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    gc.collect()  # or garbage freed meanwhile would hide what is kept
    before = held()
    y = op(**binds.leaves(x))
    preact = (x["topk_ids"].numel() if "topk_ids" in x else len(y)) * x["w1"].shape[-2] * y.itemsize
    return (held() - before - y.nbytes) / preact


def training(name: str, model: Model) -> Case:
    return replace(
        _forward(name, model),
        checker=partial(checks.layer, "moe", bind=binds.training),
        work=work.training_flops,
        peers=(transformers.EXPERTS, *sonic_moe.TRAINING),
        bind=binds.training,
        kept=partial(_kept_for_backward, ops.moe) if GPU else None,
    )


def fp8_training(bind: Bind) -> list[Case]:
    """Against our own bf16 layer."""
    layers = [(name, ops.moe, partial(inputs.moe, model)) for name, model in MODELS.items()]
    return [
        Case(
            name,
            update_wrapper(partial(op, recipe="fp8"), op),
            make,
            partial(checks.recipe, op.__name__, "fp8"),
            work.training_flops,
            (Peer("hybrid bf16", op, compiles=30, bind=binds.training),),
            bind=bind,
            kept=partial(_kept_for_backward, partial(op, recipe="fp8")) if GPU else None,
        )
        for name, op, make in [*layers, ("Llama-3-8B MLP", ops.mlp, _LLAMA_MLP)]
    ]


def decode(name: str) -> Case:
    case = _forward(name, MODELS[name]._replace(tokens=32))
    return replace(case, peers=(pytorch.COPY,), unit="TB/s")


def serving(name: str, format: str | None = None) -> list[Case]:
    cases, model = [], SERVED[name]
    rivals = humming.moe(model.hidden, model.intermediate) if format else sonic_moe.SERVING
    for tokens, recorded in zip_longest(_TOKENS, _RECORDED.get((name, format), ())):
        case = _forward(f"{name}, T={tokens}", model._replace(tokens=tokens))
        if format:
            make = partial(inputs.quantized_layer, case.inputs, format, **OPTIONS[format])
            case = replace(case, name=f"{format} {case.name}", inputs=make)
        case = replace(case, peers=tuple(rivals), unit=MICROSECONDS, bind=binds.graph)
        cases.append(replace(case, recorded=recorded and recorded / 1e6))
    return cases
