"""Loads emulated kernels on the GPU, and reads the faults that they record."""

import contextlib
import struct
import tempfile
from collections import defaultdict
from functools import cache

import torch

from .build import SYMBOL, replace_once

# These four mirror device/runtime.cu.
MARKERS = struct.pack("<2Q", 0xA7E4A0DD7E55C0DE, 0x106A0DD7E55C0DE5)
_ARENA_BYTES = 136 << 20
_RECORD = struct.Struct("<3Q3I124s")
_RECORDS = 1024

_sites = {}


class KernelFault(AssertionError):
    """An emulated kernel broke a rule of the instruction set, or deadlocked."""


@cache
def memory():
    """The arena, which holds tensor memory, and the log, which the host can read after a trap."""
    arena = torch.zeros(_ARENA_BYTES, dtype=torch.uint8, device="cuda")
    log = torch.zeros(_RECORDS * _RECORD.size, dtype=torch.uint8, pin_memory=True)
    torch.cuda.synchronize()
    return arena, log


def load(kernel):
    """A function that takes the arguments of the compiled one, and runs it on Hopper."""
    from cutlass import cute

    code, sites = kernel.for_hopper()
    _sites.update(sites)
    addresses = struct.pack("<2Q", *(tensor.data_ptr() for tensor in memory()))
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        file.write(replace_once(code, MARKERS, addresses))
        file.flush()
        return cute.runtime.load_module(file.name, enable_tvm_ffi=True)[SYMBOL]


def describe(log, sites):
    """One entry for each kind of fault at each instruction, with its first occurrence in full."""
    kinds = defaultdict(list)
    for *values, site, cta, thread, text in _RECORD.iter_unpack(log):
        if text := text.rstrip(b"\0").decode():
            kinds[site, text].append((cta, thread, values))
    entries = []
    for (site, text), found in kinds.items():
        cta, thread, values = min(found)
        ctas = sorted({cta for cta, _, _ in found})
        warps = sorted({thread // 32 for _, thread, _ in found})
        entries.append(
            f"{text.format(*values)}\n  CTA {cta}, thread {thread}; {len(found)} times, "
            f"in CTAs {ctas[:8]} and warps {warps}\n  {sites.get(site, site)!s:.200}"
        )
    return "\n".join(entries)


@contextlib.contextmanager
def checked(adversarial=False):
    """Waits for the kernels that the block launched, and raises what they recorded."""
    arena, log = memory()
    arena[4] = adversarial
    torch.cuda.synchronize()
    try:
        yield
    finally:
        try:
            torch.cuda.synchronize()
        finally:  # a deadlock ends in a trap, whose own error says nothing
            if faults := describe(log.numpy().tobytes(), _sites):
                log.zero_()
                with contextlib.suppress(RuntimeError):
                    arena[:4].zero_()  # the count of faults
                raise KernelFault(faults)
