"""FSDP2, tensor parallelism and LoRA on two gloo ranks, against the model's own code in one."""

import copy
import warnings
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hybrid.integrations.transformers import patch
from tests import ranks
from tests.spies import log_launches
from tests.test_docs import run_examples

from .test_transformers import VOCABULARY, build

pytestmark = [pytest.mark.offline, pytest.mark.timeout(300)]
# A dense MLP in the first layer, and experts in the second.
qwen = partial(build, "qwen3_moe", mlp_only_layers=[0], num_experts=4)


def assert_trains_alike(model, reference, mesh, split_batch, fused, tolerance=1e-4):
    """Two steps, so that the second sees updated weights. `fused` modules must run on hybrid."""
    pairs = list(zip(model.named_parameters(), reference.parameters(), strict=True))
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference)]
    mine = slice(2 * mesh.get_rank(), 2 * mesh.get_rank() + 2) if split_batch else slice(None)
    for tokens in torch.randint(VOCABULARY, (2, 4, 9)):
        with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings():
            warnings.filterwarnings("error" if fused == 2 else "ignore", ".*its own code")
            launches = log_launches(monkeypatch, run=True)
            got = model(tokens[mine], labels=tokens[mine])
            got.loss.backward()
        assert sum(problem.epilogue.value == "dact" for _, problem in launches) == fused
        expected = reference(tokens, labels=tokens)
        expected.loss.backward()
        assert_near(got.logits, expected.logits[mine], tolerance, "logits")
        for (name, ours), theirs in pairs:
            if theirs.requires_grad:
                assert_near(ours.grad, theirs.grad, tolerance, name)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def assert_near(got, expected, tolerance, name):
    bound = tolerance * expected.norm()
    if isinstance(got, DTensor):
        expected = distribute_tensor(expected, got.device_mesh, got.placements, src_data_rank=None)
        got, expected = got.to_local(), expected.to_local()
    assert (got - expected).norm() < bound, name


def shard(model, mesh, kinds=("DecoderLayer",)):
    for module in reversed(list(model.modules())):
        if type(module).__name__.endswith(kinds):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def fsdp(mesh, patch_first, kinds):
    model = qwen("eager")
    reference = copy.deepcopy(model)
    steps = [patch, partial(shard, mesh=mesh, kinds=kinds)]
    for step in steps if patch_first else steps[::-1]:
        step(model)
    assert_trains_alike(model, reference, mesh, split_batch=True, fused=2)


def fsdp_with_a_recipe(mesh):
    """Its weight gradients are not quantized, so they do not depend on how a batch is split."""
    patch(model := qwen("eager"), "fp8_16bit_wgrad")
    reference = copy.deepcopy(model)
    assert_trains_alike(shard(model, mesh), reference, mesh, True, 2, tolerance=0.1)


def tensor_parallel_mlp(mesh):
    """As the manual has it."""
    model = qwen("eager")
    reference = copy.deepcopy(model)
    patch(model)
    run_examples("docs/training.md", "cpu")["tensor_parallel"](model.model.layers[0].mlp, mesh)
    assert_trains_alike(model, reference, mesh, split_batch=False, fused=2)


def pytorchs_styles(mesh):
    """They hook the linear layers, so the MLP around them goes back to its own code."""
    model = qwen("eager")
    reference = copy.deepcopy(model)
    patch(model)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    assert_trains_alike(model, reference, mesh, split_batch=False, fused=1)


def transformers_plan(mesh, folder):
    import transformers
    from transformers.distributed import DistributedConfig

    reference = qwen("eager")
    # In later versions, experts are sharded only by a plan of their own.
    own_plan = {"ep_size": 2} if hasattr(DistributedConfig, "efsdp_size") else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        distributed_config=DistributedConfig(tp_size=2, **own_plan),
        device_mesh=mesh,
        experts_implementation="hybrid",
    )
    assert isinstance(model.model.layers[1].mlp.experts.down_proj, DTensor)
    assert_trains_alike(model.train(), reference, mesh, split_batch=False, fused=1)


def lora(mesh, implementation):
    import peft

    def adapted(model):
        torch.manual_seed(1)
        targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(
            r=2, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    model = qwen(implementation)
    if implementation == "eager":
        patch(model)
    model, reference = shard(adapted(model), mesh), adapted(qwen("eager"))
    assert sum("experts" in n and p.requires_grad for n, p in model.named_parameters()) == 4
    assert_trains_alike(model, reference, mesh, True, fused=1 + (implementation == "eager"))


@pytest.fixture(scope="module")
def tracebacks(tmp_path_factory):
    """All checks share two processes, since importing transformers takes longer than they do."""
    folder, parts = tmp_path_factory.mktemp("ranks"), ("DecoderLayer", "MLP", "Experts")
    qwen("eager").save_pretrained(folder / "model")
    checks = {
        "fsdp after patch": partial(fsdp, patch_first=True, kinds=parts[:1]),
        "fsdp of each part, after patch": partial(fsdp, patch_first=True, kinds=parts),
        "fsdp of each part, before patch": partial(fsdp, patch_first=False, kinds=parts),
        "fsdp with a recipe": fsdp_with_a_recipe,
        "tensor parallel mlp": tensor_parallel_mlp,
        "tensor parallel styles": pytorchs_styles,
        "tensor parallel plan": partial(transformers_plan, folder=folder / "model"),
    }
    if find_spec("peft"):
        checks |= {f"lora, {i}": partial(lora, implementation=i) for i in ("eager", "hybrid")}
    return ranks.run(checks, folder)


@pytest.mark.parametrize("kind", ["fsdp", "tensor parallel", "lora"])
def test_on_two_ranks(kind, tracebacks):
    if kind == "lora":
        pytest.importorskip("peft")
    ranks.assert_none_failed({n: text for n, text in tracebacks.items() if n.startswith(kind)})
