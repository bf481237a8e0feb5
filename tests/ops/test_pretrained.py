"""A real model's MLP, on the activations that it really sees."""

import copy

import pytest
import torch

import hybrid
from hybrid import ops
from tests import reference
from tests.helpers import DEVICE, HALF

pytestmark = pytest.mark.network

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def layer():
    """One of the model's MLPs, and its input for a sentence."""
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    mlp, inputs = model.model.layers[5].mlp, []
    with torch.no_grad(), mlp.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        model(**tokenizer("Most of a model's time goes into matrix products.", return_tensors="pt"))
    return mlp.to(DEVICE, HALF).requires_grad_(False), inputs[0][0].to(DEVICE, HALF)


def test_mlp_matches_transformers(layer, backend):
    mlp, x = layer
    grad = torch.randn_like(x)

    def through_transformers(dtype):
        inputs = x.to(dtype, copy=True).requires_grad_()
        y = copy.deepcopy(mlp).to(dtype)(inputs)
        return y, *torch.autograd.grad(y, inputs, grad.to(dtype))

    w1, w2 = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight
    assert hybrid.explain(ops.gemm_act, x, w1.T, "swiglu").backend == backend
    preact, postact = ops.gemm_act(x, w1.T, "swiglu")
    dpreact, _, _ = ops.gemm_dact(grad, w2, preact, "swiglu")
    ours = ops.gemm(postact, w2.T), ops.gemm(dpreact, w1)

    exact, own = through_transformers(torch.float64), through_transformers(HALF)
    for triple in zip(ours, exact, own, ("output", "input's gradient"), strict=True):
        reference.assert_accurate(*triple)
