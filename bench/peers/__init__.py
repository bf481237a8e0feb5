"""The rivals, a file for each library. A peer imports its library only when it is called."""

from importlib.util import find_spec

import torch

from ..case import GPU, Peer


def unavailable(peer: Peer) -> str | None:
    package = peer.needs.partition(".")[0]
    if find_spec(package) is None:
        return f"{package} is not installed"
    if peer.hopper and not (GPU and torch.cuda.get_device_capability() == (9, 0)):
        return "it is set up here for Hopper GPUs"
    return None
