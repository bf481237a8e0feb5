"""Lets plain `torch.load` open saved objects of hybrid's classes."""

import torch


def allow_loading(kind: type) -> None:
    # With its name, or leaving a user's `with safe_globals([kind])` would remove this entry too.
    torch.serialization.add_safe_globals([(kind, f"{kind.__module__}.{kind.__qualname__}")])
