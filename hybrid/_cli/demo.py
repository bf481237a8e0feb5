"""``python -m hybrid demo``: a SwiGLU MLP, forward and backward, through hybrid and PyTorch."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor

from hybrid import explain, ops
from hybrid._core.device import describe

from .accuracy import worst_row_error

_RESULTS = ("output", "grad x", "grad w1", "grad w2")
_ROUNDS, _STEPS_PER_ROUND = 7, 3


def hybrid_step(x: Tensor, w1: Tensor, w2: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    """The six kernels that `ops.mlp` and its backward come to, written out."""
    preact, hidden = ops.gemm_act(x, w1.T, "swiglu")
    assert preact is not None
    y = ops.gemm(hidden, w2.T)
    dpreact, hidden, _ = ops.gemm_dact(dy, w2, preact, "swiglu")
    return y, ops.gemm(dpreact, w1), ops.gemm(dpreact.T, x), ops.gemm(dy.T, hidden)


def pytorch_step(x: Tensor, w1: Tensor, w2: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    inputs = x, w1, w2 = [t.detach().requires_grad_() for t in (x, w1, w2)]
    gate, up = (x @ w1.T).chunk(2, dim=-1)
    y = (torch.nn.functional.silu(gate) * up) @ w2.T
    return y.detach(), *torch.autograd.grad(y, inputs, dy)


def run(device: torch.device, tokens: int | None) -> None:
    if device.type == "cpu":
        tokens, hidden, inner = tokens or 256, 256, 896
        print("No GPU found: running a small MLP on the CPU, whose times say nothing of a GPU's.")
    else:
        tokens, hidden, inner = tokens or 8192, 4096, 14336
        print(f"The MLP of Llama-3-8B on {describe(device).name}.")
    print(f"{tokens} tokens, hidden {hidden}, intermediate {inner}, bf16, forward and backward.")

    torch.manual_seed(0)
    randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
    w1, w2 = randn(2 * inner, hidden) / hidden**0.5, randn(hidden, inner) / inner**0.5
    inputs = randn(tokens, hidden), w1, w2, randn(tokens, hidden)
    backends = dict.fromkeys(step.backend for step in explain(hybrid_step, *inputs).steps)
    print(f"Backend: {', '.join(backends)}. On a GPU, the first run compiles kernels.", flush=True)

    contenders = {"hybrid": hybrid_step, "PyTorch eager": pytorch_step}
    exact = pytorch_step(*(t.float() for t in inputs))
    errors = {
        name: [worst_row_error(*pair) for pair in zip(step(*inputs), exact, strict=True)]
        for name, step in contenders.items()
    }
    del exact
    print("\nRelative error of the worst row, against fp32:")
    print(tabulate({"": _RESULTS, **errors}, headers="keys", floatfmt=".2e"))
    # Written so that NaN fails.
    if not all(ours <= 2 * theirs for ours, theirs in zip(*errors.values(), strict=True)):
        raise SystemExit("hybrid's error is more than twice PyTorch's. Please report this.")

    seconds = _median_seconds([partial(step, *inputs) for step in contenders.values()], device)
    operations = 18 * tokens * hidden * inner
    rows = [
        (name, 1e3 * elapsed, operations / elapsed / 1e12, seconds[-1] / elapsed)
        for name, elapsed in zip(contenders, seconds, strict=True)
    ]
    print(f"\nTime for one step, median of {_ROUNDS} alternating rounds:")
    print(tabulate(rows, headers=("", "ms", "TFLOP/s", "speed-up"), floatfmt=".2f"))


def _median_seconds(steps: list[Callable[[], object]], device: torch.device) -> list[float]:
    """Times the steps in turn, so that a GPU that warms up and slows down treats them alike."""
    wait = torch.get_device_module(device).synchronize
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(_ROUNDS):
        for step, times in zip(steps, samples, strict=True):
            wait()
            start = time.perf_counter()
            for _ in range(_STEPS_PER_ROUND):
                step()
            wait()
            times.append((time.perf_counter() - start) / _STEPS_PER_ROUND)
    return [statistics.median(times) for times in samples]
