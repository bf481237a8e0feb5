"""The wheel, built through an sdist as an index would have it, works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = ("hybrid", "cute_kernels", "triton_kernels")

USE = """
import sys, torch, hybrid
assert hybrid.__file__.startswith(sys.argv[1]), hybrid.__file__
x = torch.randint(-4, 4, (32, 32)).half()
for backend in ("torch", "triton"):
    assert torch.equal(hybrid.ops.gemm(x, x, backend=backend), x @ x)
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
    for folder in FOLDERS:
        for file in (source / folder).rglob("*.py"):
            name = file.relative_to(source).as_posix()
            assert (name if folder == "hybrid" else f"hybrid/{name}") in names

    python("-c", USE, site, cwd=site, TRITON_INTERPRET="1")
