import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["ops.md", "dispatch.md", "quantization.md"])
def test_the_examples_run(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    assert names["y"].isfinite().all()
