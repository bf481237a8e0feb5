"""Times a training step of a few layers of real models, with and without `patch`.

A step is forward and backward on random weights, with no embedding, LM head or optimizer. Its time
is the wall clock's, so the host's work counts. Peak memory includes weights and their gradients.
"""

import copy
import gc
import os
from argparse import ArgumentParser
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

from hybrid.integrations.transformers import patch

from .case import DEVICE, DTYPE, GPU
from .measure import synchronize
from .report import machine
from .timing import race
from .worker import Worker

LAYERS = 4
SEQUENCE = 1024 if GPU else 8
TOKENS = (SEQUENCE, 8 * SEQUENCE)
_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
_QWEN = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4}
MODELS = {
    "Llama-3-8B": ("llama", _LLAMA),
    "Qwen3-30B-A3B": ("qwen3_moe", _QWEN | {"num_experts": 128, "num_experts_per_tok": 8}),
}


class Contender(NamedTuple):
    patched: bool = False
    recipe: str | None = None
    compiled: bool = False

    def __str__(self) -> str:
        mode = "compiled" if self.compiled else "eager"
        return f"{'patched' if self.patched else 'unpatched'} {self.recipe or 'bf16'}, {mode}"


EAGER = (Contender(), Contender(True), Contender(True, "fp8"))


def _model(name: str, layers: int) -> Any:
    from transformers import AutoConfig, AutoModel

    family, sizes = MODELS[name]
    sizes = sizes | {"num_attention_heads": 32, "head_dim": 128}
    if not GPU:
        sizes = {key: 128 if key.endswith("size") else 2 for key in sizes}
    config = AutoConfig.for_model(
        family, vocab_size=8, num_hidden_layers=layers, use_cache=False, **sizes
    )
    torch.manual_seed(0)
    with DEVICE:
        return AutoModel.from_config(config, dtype=DTYPE)


def _variant(model: Any, contender: Contender) -> Any:
    model = copy.deepcopy(model, {id(p): p for p in model.parameters()})  # on the same weights
    if contender.patched:
        patch(model, contender.recipe)
    for layer in model.layers if contender.compiled else ():
        layer.compile(dynamic=False, backend="inductor" if GPU else "aot_eager")
    return model


def _step(model: Any, x: torch.Tensor, grad: torch.Tensor) -> torch.Tensor:
    model(inputs_embeds=x).last_hidden_state.backward(grad)
    result, x.grad = x.grad, None
    model.zero_grad()
    synchronize()
    return result


def measure(name: str, tokens: int, contenders: Sequence[Contender], timed: bool = True) -> list:
    """For each: ms, peak GiB, and the distance of the input's gradient from the unpatched one's."""
    model = _model(name, LAYERS if timed else 1)
    shape = (2, tokens // SEQUENCE, SEQUENCE, model.config.hidden_size)
    x, grad = torch.randn(shape, dtype=DTYPE, device=DEVICE)
    x = x.detach().requires_grad_()
    steps = {str(c): partial(_step, _variant(model, c), x, grad) for c in contenders}
    expected, found = _step(model, x, grad).float(), {}
    for label, step in steps.items():
        if GPU:
            torch.cuda.reset_peak_memory_stats()
        difference = (step() - expected).norm() / expected.norm()
        found[label] = torch.cuda.max_memory_allocated() / 2**30 if GPU else 0, difference.item()
    timings = race(steps, 0, 1, burst=1) if timed else {}
    return [[name, tokens, key, 1e3 * time.seconds, *found[key]] for key, time in timings.items()]


def _alone(*arguments: Any) -> list:
    """Returns its memory, since the workers share the GPU."""
    rows = measure(*arguments)
    gc.collect()
    torch.cuda.empty_cache()
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser("python -m bench.patched", description=__doc__)
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    parser.add_argument("--out", type=Path, default="bench-results", help="(default: %(default)s)")
    options = parser.parse_args(argv)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers are the parallelism

    # Each compiled contender has a process, which compiles beside the others and is timed alone.
    groups = [EAGER, *([c._replace(compiled=True)] for c in EAGER if not options.eager)]
    jobs = {Worker(400): job for job in product(MODELS, TOKENS, groups)}
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda worker: worker.call(_alone, *jobs[worker], False), jobs))
    rows = []
    for worker, job in jobs.items():
        rows += worker.call(_alone, *job)
        worker.close()
    baselines = {(row[0], row[1]): row[3] for row in rows if row[2] == str(Contender())}
    rows = [[*row, baselines[row[0], row[1]] / row[3]] for row in rows]
    headers = ["model", "tokens", "", "ms", "peak GiB", "gradient's difference", "speedup"]
    table = tabulate(rows, headers, "github", ["", "", "", ".2f", ".2f", ".1%", ".2f"])
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "patched.md").write_text(f"{table}\n\n{LAYERS} layers. {machine()}\n")
    print(table, machine(), sep="\n\n")


if __name__ == "__main__":
    main()
