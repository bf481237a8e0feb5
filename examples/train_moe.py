"""Trains a small Qwen3-MoE language model on transformers' experts and on hybrid's.

    python examples/train_moe.py [--steps 30] [--baseline eager] [--recipe fp8] [--plot loss.svg]

--recipe adds a third run, in FP8. All start from the same weights and see the same batches: bytes
of the source of Python's standard library.
The model is bf16 on a GPU. With no GPU it is tiny and fp32, and shows only that the losses agree.
"""

import argparse
import gc
import statistics
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig, get_cosine_schedule_with_warmup

import hybrid

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
BATCH, LENGTH = (16, 1024) if GPU else (4, 64)
HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, LAYERS = (1024, 512, 64, 8, 4) if GPU else (64, 32, 8, 2, 2)


class Run(NamedTuple):
    losses: list[float]
    seconds: list[float]
    peak_bytes: int | None


def build(implementation: str) -> torch.nn.Module:
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=HIDDEN,
        moe_intermediate_size=INTERMEDIATE,
        num_experts=EXPERTS,
        num_experts_per_tok=TOP_K,
        norm_topk_prob=True,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(
            config, dtype=DTYPE, experts_implementation=implementation
        )


def train(batches: torch.Tensor, implementation: str, recipe: str | None = None) -> Run:
    gc.collect()  # so that the last run's model does not count towards this one's peak
    model = build(implementation).train()
    if recipe:
        hybrid.integrations.transformers.patch(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, len(batches) // 10, len(batches))
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    losses, seconds = [], []
    for tokens in batches:
        start = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the step to finish
        seconds.append(time.perf_counter() - start)
    return Run(losses, seconds, torch.cuda.max_memory_allocated() if GPU else None)


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        axes.plot(range(1, len(run.losses) + 1), run.losses, label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="training loss, nats per byte")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--baseline", choices=["grouped_mm", "eager"], default="grouped_mm")
    parser.add_argument("--recipe", choices=["fp8", "fp8_16bit_wgrad", "mxfp8"])
    parser.add_argument("--plot", type=Path, help="a file for the losses; needs matplotlib")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    hybrid.integrations.transformers.register()
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, sources)), dtype=torch.uint8)
    torch.manual_seed(0)
    starts = torch.randint(len(text) - LENGTH, (args.steps, BATCH, 1))
    batches = text[starts + torch.arange(LENGTH)].to(DEVICE, torch.int64)

    where = torch.cuda.get_device_name() if GPU else "the CPU, where hybrid runs plain PyTorch"
    print(f"{LAYERS} layers, top {TOP_K} of {EXPERTS} experts, {BATCH * LENGTH} tokens a step")
    print(f"{DTYPE} on {where}\n")
    runs = {name: train(batches, name) for name in (args.baseline, "hybrid")}
    if args.recipe:
        runs[args.recipe] = train(batches, "hybrid", args.recipe)

    def row(label: str, cells: list[str]) -> None:
        print(f"{label:<20}" + "".join(f"{cell:>16}" for cell in cells))

    row("", list(runs))
    for step in sorted({*range(0, args.steps, max(args.steps // 10, 5)), args.steps - 1}):
        row(f"loss at step {step + 1}", [f"{run.losses[step]:.4f}" for run in runs.values()])
    last = max(args.steps // 10, 1)
    row(
        f"mean of the last {last}",
        [f"{statistics.mean(r.losses[-last:]):.4f}" for r in runs.values()],
    )
    row("median step, ms", [f"{statistics.median(r.seconds) * 1e3:.1f}" for r in runs.values()])
    peaks = [run.peak_bytes for run in runs.values()]
    row("peak GPU memory, MiB", ["-" if peak is None else f"{peak / 2**20:.0f}" for peak in peaks])
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
