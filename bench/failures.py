"""What went wrong, in a line, and whether the process can go on."""

import traceback
from pathlib import Path

import torch

from .case import DEVICE

_LENGTH = 600


def summary(error: BaseException) -> str:
    """The message, cut in the middle if it is long, and the innermost frames."""
    message = " ".join(str(error).split())
    if len(message) > _LENGTH:
        message = f"{message[: _LENGTH // 2]} ... {message[-_LENGTH // 2 :]}"
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    places = [f"{'/'.join(Path(f.filename).parts[-2:])}:{f.lineno}" for f in frames]
    return f"{type(error).__name__}: {message} ({' > '.join(places)})"


def gpu_is_usable() -> bool:
    """False after a fault, and after a failed graph capture, which blocks the random generator."""
    try:
        torch.rand(1, device=DEVICE).item()
    except RuntimeError:
        return False
    return True
