"""The wheel, built through an sdist as an index would have it, works away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest

import hybrid

ROOT = Path(__file__).parents[1]
FOLDERS = ("hybrid", "cute_kernels", "triton_kernels")
NVIDIA_ONLY = {"nvidia-cutlass-dsl", "apache-tvm-ffi"}

USE = """
import sys, torch, hybrid
assert hybrid.__file__.startswith(sys.argv[1]), hybrid.__file__
x = torch.randint(-4, 4, (32, 32)).half()
for backend in ("torch", "triton"):
    assert torch.equal(hybrid.ops.gemm(x, x, backend=backend), x @ x)
"""

# A module that is None in sys.modules cannot be imported.
WITHOUT = """
import sys, torch
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import hybrid.__main__
from hybrid import ops

x, w = torch.randint(-2, 2, (8, 32)).float(), torch.randint(-2, 2, (1, 32, 32)).float()
ids, weights = torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1)
with hybrid.use_backend(None if "triton" in sys.argv else "triton"):
    y = ops.moe(x, ids, weights, w, w, activation="relu")
assert torch.equal(y, (x @ w[0].T).relu() @ w[0].T)
"""


def python(*arguments, cwd, **environment):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.offline
def test_wheel_holds_only_hybrid_and_runs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in (*FOLDERS, "tests"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=ignore)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)

    (path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(site)
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"hybrid"}
    assert "hybrid/py.typed" in names
    (installed,) = distributions(path=[str(site)])
    assert installed.version == hybrid.__version__
    needs = {re.match(r"[\w-]+", line)[0] for line in installed.requires if "extra ==" not in line}
    # NVIDIA's packages come by default, and Triton only through PyTorch, which knows the vendor.
    assert "triton" not in needs and needs > NVIDIA_ONLY
    manual = (ROOT / "docs/getting-started.md").read_text()
    assert f"pip install {' '.join(sorted(needs - NVIDIA_ONLY - {'torch'}))}\n" in manual
    for folder in FOLDERS:
        for file in (source / folder).rglob("*.py"):
            name = file.relative_to(source).as_posix()
            assert (name if folder == "hybrid" else f"hybrid/{name}") in names

    python("-c", USE, site, cwd=site, TRITON_INTERPRET="1")


@pytest.mark.offline
@pytest.mark.parametrize("missing", [(), ("triton",)], ids=["as on ROCm", "as with CPU-only torch"])
def test_ops_run_without_nvidias_packages(missing):
    python("-c", WITHOUT, "cutlass", "tvm_ffi", "cuda", *missing, cwd=ROOT, TRITON_INTERPRET="1")
