"""Programs written for the release keep working: the interface may only grow."""

import json
from pathlib import Path

import pytest

from .interface import breaks, describe, of_callable

RELEASED = json.loads((Path(__file__).parent / "released/interface.json").read_text())


def test_nothing_released_is_broken():
    assert breaks(RELEASED, describe()) == []


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a, b=1, c=2: None, True),
        (lambda a=0, b=1, *, c=2: None, True),
        (lambda a, b=1: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_additions_pass_and_breaks_fail(changed, is_compatible):
    old = {"f": of_callable(lambda a, b=1, *, c=2: None)}
    new = {"f": of_callable(changed), "g": of_callable(lambda a: None)}
    assert (breaks(old, new) == []) == is_compatible


def test_a_removed_name_fails():
    assert breaks({"f": []}, {}) == ["f is gone"]
