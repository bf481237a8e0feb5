"""``python -m hybrid info``: what a bug report needs to say about the machine."""

import platform
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tabulate import tabulate

from hybrid import __version__, explain, ops
from hybrid._core.device import describe
from hybrid._core.records import versions
from hybrid._core.torch_internals import FakeTensorMode
from hybrid._plan.selftest_record import passed


def machine(device: torch.device) -> str:
    facts = {"device": _describe(device), "python": platform.python_version(), **versions()}
    facts["hybrid-kernels"] = __version__  # of the code that runs, which need not be installed
    return tabulate(facts.items(), tablefmt="plain", disable_numparse=True)


def run(device: torch.device) -> None:
    print(machine(device))
    if device.type == "cuda":
        status = "has passed" if passed(describe(device)) else "has no recorded pass"
        print(f"`python -m hybrid selftest` {status} on this GPU with these versions.")

    rows = []
    notes: dict[str, str] = {}  # each reason is printed once, and the rows give its mark
    for name, call in _typical_calls(device).items():
        backends, reasons = _decision(call)
        marks = [notes.setdefault(reason, f"[{len(notes) + 1}]") for reason in reasons]
        rows.append((name, backends, " ".join(marks)))
    print()
    print(tabulate(rows, headers=("op (bf16 unless marked)", "backend", "why not a better one")))
    print("".join(f"\n{mark} {reason}" for reason, mark in notes.items()))


def _decision(call: Callable[[], Any]) -> tuple[str, list[str]]:
    """The backends that run a call, and why each better one does not."""
    try:
        plan = explain(call)
    except ValueError as error:  # "backend ... is forced, but cannot run <this call>: <reason>"
        return "none", [re.sub(r"(cannot run) [^:]*", r"\1 it", str(error))]
    backends = ", ".join(dict.fromkeys(step.backend for step in plan.steps))
    return backends, [f"{backend}: {why}" for backend, why in plan.declined.items()]


def _describe(device: torch.device) -> str:
    gpu = describe(device)
    if gpu.kind == "cpu":
        return "CPU (no GPU found)"
    return "{}, compute capability {}.{}, {} SMs".format(gpu.name, *gpu.capability, gpu.sm_count)


def _typical_calls(device: torch.device) -> dict[str, Callable[[], Any]]:
    """A model-sized call of each op, on tensors that own no memory."""
    size, groups = 4096, 8
    with FakeTensorMode():
        empty = partial(torch.empty, dtype=torch.bfloat16, device=device)
        x, fp32 = empty(size, size), empty(size, size, dtype=torch.float32)
        w1, w2 = empty(2 * size, size), empty(size, size)
        experts1, experts2 = empty(groups, 2 * size, size), empty(groups, size, size)
        lengths, cu, idx = (empty(n, dtype=torch.int32) for n in (groups, groups + 1, size))
        ids, weights, preact = empty(size, 2, dtype=torch.int32), empty(size, 2), w1.T.contiguous()
    return {
        "gemm": lambda: ops.gemm(x, w1.T),
        "gemm, fp32": lambda: ops.gemm(fp32, fp32.T),
        "gemm, cu_seqlens_m": lambda: ops.gemm(x, experts1.mT, cu_seqlens_m=cu),
        "gemm, a_idx": lambda: ops.gemm(x, experts1.mT, cu_seqlens_m=cu, a_idx=idx),
        "gemm, cu_seqlens_k": lambda: ops.gemm(x.T, x, cu_seqlens_k=cu),
        "gemm, masked_m": lambda: ops.gemm(experts2, experts1.mT, masked_m=lengths),
        "gemm_act": lambda: ops.gemm_act(x, w1.T, "swiglu"),
        "gemm_dact": lambda: ops.gemm_dact(x, w2, preact, "swiglu"),
        "gemm_symmetric": lambda: ops.gemm_symmetric(x),
        "linear": lambda: ops.linear(x, w1),
        "mlp": lambda: ops.mlp(x, w1, w2),
        "grouped_mm": lambda: ops.grouped_mm(x, experts1.mT, offs=lengths),
        "moe": lambda: ops.moe(x, ids, weights, experts1, experts2),
        "activation": lambda: ops.activation(preact, "swiglu"),
        "dactivation": lambda: ops.dactivation(x, preact, "swiglu"),
        "cu_seqlens": lambda: ops.cu_seqlens(lengths),
        "route": lambda: ops.route(ids, groups),
    }
