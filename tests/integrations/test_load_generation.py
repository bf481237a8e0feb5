"""Generation from loaded mixture-of-experts models on a GPU, eager and from a CUDA graph."""

import copy
import gc

import pytest
import torch

from hybrid.integrations.transformers import load
from tests.conftest import HOPPER
from tests.helpers import DEVICE

transformers = pytest.importorskip("transformers")

from . import checkpoints as c  # noqa: E402
from .test_load import Case, errors  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(180, method="thread")]

BATCH, PROMPT, NEW = 16, 4, 6
SIZES = {"hidden_size": 1024, "intermediate_size": 512, "moe_intermediate_size": 512}
SIZES |= {"initializer_range": 0.03, "layer_types": ["full_attention"]}
QWEN, OSS = SIZES | {"num_experts": 16}, SIZES | {"num_local_experts": 16}
CASES = {
    "fp8_128x128": Case("qwen3_moe", c.FP8, c.fp8, set(), config=QWEN),
    "mxfp4": Case("gpt_oss", c.MXFP4, c.mxfp4, set(), c.STACKED, config=OSS),
    "int4": Case("qwen3_moe", c.compressed(), c.w4a16, set(), config=QWEN),
}


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def decode(model, prompt, prepare):
    """The logits of greedy decoding. After the first, each step runs as `prepare(step)`."""
    length = PROMPT + NEW
    cache = transformers.StaticCache(model.config, max_cache_len=length)
    slots = torch.arange(length, device=DEVICE)

    def forward(tokens, positions):
        mask = torch.where(slots <= positions[:, None], 0, -torch.inf).to(model.dtype)
        inputs = {"attention_mask": mask[None, None], "position_ids": positions[None]}
        return model(tokens, past_key_values=cache, **inputs).logits[:, -1:]

    last, position = forward(prompt, slots[:PROMPT]).clone(), slots[PROMPT : PROMPT + 1].clone()

    def step():
        last.copy_(forward(last.argmax(-1), position))
        position.add_(1)

    logits, run = [last.clone()], step
    for index in range(NEW - 1):
        run = prepare(step) if index == 1 else run
        run()
        logits.append(last.clone())
    return torch.cat(logits, 1)


@torch.no_grad()
@pytest.mark.parametrize("format", CASES)
def test_generation(format, tmp_path, launches):
    path, plain = CASES[format].write(tmp_path)
    gc.collect()
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]  # without the pool's slack
    model = load(path, "cuda", attn_implementation="eager")
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert peak <= 1.1 * (path / "model.safetensors").stat().st_size

    prompt = torch.randint(c.VOCABULARY, (BATCH, PROMPT), device=DEVICE)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(prompt, max_new_tokens=NEW, **options)
    assert {backend for backend, _ in launches} == {"cute_sm90" if HOPPER else "triton"}
    assert {problem.b_format.name for _, problem in launches} == {format}

    eager = decode(model, prompt, lambda step: step)
    assert torch.equal(decode(model, prompt, captured), eager)

    references = plain.to(DEVICE), copy.deepcopy(plain).bfloat16()
    runs = [(generated.sequences[:, PROMPT:], torch.stack(generated.logits, 1))]
    for tokens, logits in [*runs, (eager.argmax(-1), eager)]:
        text = torch.cat([prompt, tokens[:, :-1]], 1)
        exact, own = (each(text).logits[:, -NEW:].double() for each in references)
        # A token whose router is undecided may go to other experts, so the worst are left out.
        ours, theirs = (errors(got.double(), exact).quantile(0.75) for got in (logits, own))
        assert ours < (0.1 if format == "fp8_128x128" else 2 * theirs)  # e4m3 rounds by 3%
