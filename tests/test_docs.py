"""The README and the manual: examples run, links and paths exist, and no op is left out."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import hybrid

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def run_examples(page, device):
    """Runs the page's Python blocks as one program, and returns its variables."""
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    code = code.replace('"cuda"', f'"{device}"').replace(".cuda()", f'.to("{device}")')
    names = {}
    exec(compile(code, f"<examples of {page}>", "exec"), names)
    return names


@pytest.mark.timeout(300, method="thread")  # on a GPU, a page compiles many kernels
@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if "```python" in text])
def test_the_examples_run(page, device):
    names = run_examples(page, device)
    tensors = {name: value for name, value in names.items() if isinstance(value, torch.Tensor)}
    assert tensors
    assert [name for name, value in tensors.items() if not value.float().isfinite().all()] == []


@pytest.mark.offline
def test_the_expert_parallel_example_runs(monkeypatch):
    names = run_examples("docs/models.md", "cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch.testing.assert_close(names["sharded_moe"](dist.group.WORLD), names["y"])
    finally:
        dist.destroy_process_group()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), f"{page} links to {file}"
        assert not anchor or anchor in anchors(target), f"{page} links to {file}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_exist(page):
    folders = "hybrid|cute_kernels|triton_kernels|tests|bench|scripts|examples|docs"
    paths = re.findall(rf"(?<![\w./-])(?:{folders})/[\w./-]*(?<!\.)", PAGES[page])
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_public_name_is_documented():
    words = set(re.findall(r"\w+", " ".join(PAGES.values())))
    assert {*hybrid.__all__, *hybrid.ops.__all__} <= words
