"""Every Blackwell-only instruction that the kernel uses.

An address in tensor memory is an Int32: the lane in its high half, and the column in its low half.
"""

from typing import Any

from cutlass import Float32, Int16, Int32, Int64, Uint32

from ..dsl import ptx
from ..variant import Variant
from . import encoding

LOAD_COLUMNS = 32


def before_sync() -> None:
    """Orders this thread's earlier tcgen05 work before a barrier that it is about to signal."""
    ptx.asm("tcgen05.fence::before_thread_sync;")


def after_sync() -> None:
    """Orders this thread's later tcgen05 work after a barrier that it has just passed."""
    ptx.asm("tcgen05.fence::after_thread_sync;")


def load(address: Any) -> list[Any]:
    """Called by a whole warp. Each thread gets 32 columns of its own lane."""
    # One statement, so that no use of the registers can be moved before the wait.
    text = (
        f"tcgen05.ld.sync.aligned.32x32b.x{LOAD_COLUMNS}.b32 "
        f"{ptx.operands(0, LOAD_COLUMNS)}, [${LOAD_COLUMNS}];\n"
        "tcgen05.wait::ld.sync.aligned;"
    )
    return ptx.asm(text, Int32(address), results=[Float32] * LOAD_COLUMNS)


def descriptor(layout: int, start: Any) -> Any:
    """Completes one of `encoding`'s descriptors with a `field`."""
    return Int64(Uint32(start + (layout & 0xFFFFFFFF))) | Int64(layout >> 32 << 32)


def field(address: Any) -> Any:
    """A shared-memory address as a descriptor holds it. In a cluster, higher bits name the CTA."""
    return (address & 0x3FFFF) >> 4


class TensorCores:
    """The instructions that act for all the CTAs of an MMA."""

    def __init__(self, variant: Variant) -> None:
        self._variant, self._group = variant, f"cta_group::{variant.mma_ctas}"

    def allocate(self, result: Any, columns: int) -> None:
        """Called by one whole warp of each CTA. Leaves the address in shared memory."""
        text = f"tcgen05.alloc.{self._group}.sync.aligned.shared::cta.b32 [$0], {columns};"
        ptx.asm(text, Int32(result))
        ptx.asm(f"tcgen05.relinquish_alloc_permit.{self._group}.sync.aligned;")

    def free(self, address: Any, columns: int) -> None:
        ptx.asm(f"tcgen05.dealloc.{self._group}.sync.aligned.b32 $0, {columns};", Int32(address))

    def copy_atom(self, to: Any, start: Any) -> None:
        """Copies an atom of scales to four columns, in each of the four sets of 32 lanes."""
        source = descriptor(encoding.ATOM_DESCRIPTOR, start)
        ptx.asm(f"tcgen05.cp.{self._group}.32x128b.warpx4 [$0], $1;", Int32(to), source)

    def multiply(
        self,
        acc: Any,
        a: Any,
        b: Any,
        accumulate: Any,
        scales: tuple[Any, ...] = (),
        scale_byte: int = 0,
    ) -> None:
        """Starts ``acc = a @ b``, or ``+=`` if `accumulate`. `scales` are a's and b's."""
        shape = Int32(encoding.instruction_descriptor(self._variant, scale_byte))
        text = (
            "{ .reg .pred p; setp.ne.b32 p, $4, 0;\n"
            f"tcgen05.mma.{self._group}.kind::{encoding.mma_kind(self._variant)} "
            f"[$0], $1, $2, $3, {'[$5], [$6], ' if scales else ''}p;\n}}"
        )
        ptx.asm(text, Int32(acc), a, b, shape, Int32(accumulate), *map(Int32, scales))

    def commit(self, barrier: Any, mask: Any = None) -> None:
        """Once this thread's MMAs are done, arrives in this CTA, or in each CTA of `mask`."""
        name = f"tcgen05.commit.{self._group}.mbarrier::arrive::one.shared::cluster"
        if mask is None:
            ptx.asm(f"{name}.b64 [$0];", Int32(barrier))
        else:
            ptx.asm(f"{name}.multicast::cluster.b64 [$0], $1;", Int32(barrier), Int16(Int32(mask)))
