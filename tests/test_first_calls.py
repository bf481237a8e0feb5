"""Each op works as a process's first call, when no other test has imported or cached anything."""

import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import hybrid
from hybrid import ops
from tests.processes import exit_codes

# A call on x (128, 128), and its value in float64. Quantized operands hold small integers exactly.
CALLS = {
    "activation": (lambda x: ops.activation(x, "relu"), F.relu),
    "dactivation": (lambda x: ops.dactivation(x, x, "relu"), F.relu),
    "traced": (lambda x: ops.activation(x, hybrid.Activation(F.relu6)), F.relu6),
    "gemm_act": (lambda x: ops.gemm_act(x, x, "relu")[1], lambda x: F.relu(x @ x)),
    "quantize": (lambda x: ops.quantize(x, "mxfp4").dequantize(), lambda x: x),
    "mlp": (lambda x: ops.mlp(x, x, x, activation="relu"), lambda x: F.relu(x @ x.T) @ x.T),
    "recipe": (lambda x: ops.linear(x, x, recipe="mxfp8"), lambda x: x @ x.T),
}


def check(name):
    call, expected = CALLS[name]
    x = torch.randint(-2, 3, (128, 128), generator=torch.Generator().manual_seed(0)).float()
    assert torch.equal(call(x).double(), expected(x.double()))


@pytest.mark.timeout(300)
def test_each_op_can_come_first():
    command = [sys.executable, "-m", __name__]
    failed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    assert failed.split() == []


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    print(*(name for name in CALLS if exit_codes(fork, check, (name,), 1) != [0]))
