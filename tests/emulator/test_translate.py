"""The rewriting of PTX, and the reading of the fault log."""

import struct

import pytest

from .build import assemble, runtime
from .hopper import describe
from .translate import Unsupported, translate

pytestmark = pytest.mark.offline

KERNEL = """
.version 9.4
.target sm_100a
.address_size 64
.visible .entry kernel() .reqntid 512, 1, 1 {{
    .reg .pred %p<2>;
    .reg .b32 %r<4>;
    .reg .b64 %rd<2>;
    {}
    ret;
}}
"""
MMA = "tcgen05.mma.cta_group::1.kind::"


@pytest.mark.parametrize(
    "statement",
    [
        "tcgen05.shift.cta_group::1.down [%r0];",
        "tcgen05.ld.sync.aligned.16x64b.x1.b32 {%r1}, [%r0];",
        "tcgen05.cp.cta_group::1.128x256b [%r0], %rd0;",
        f"{MMA}tf32 [%r0], %rd0, %rd1, %r1, %p0;",
        f"{MMA}f16 [%r0], [%r2], %rd1, %r1, %p0;",
        f"{MMA}f16 [%r0], %rd0, %rd1, %r1, %p0, 2;",
        f"{MMA}f16.collector::a::fill [%r0], %rd0, %rd1, %r1, %p0;",
        f"{MMA}mxf8f6f4.block_scale.block16 [%r0], %rd0, %rd1, %r1, [%r2], [%r3], %p0;",
    ],
)
def test_an_unknown_form_is_refused(statement):
    with pytest.raises(Unsupported, match=r"line 9: tcgen05.* is not emulated"):
        translate(KERNEL.format(statement), "")


def test_ptxas_refuses_the_rest_of_blackwell():
    ptx, _ = translate(KERNEL.format("max.f32 %r0, %r1, %r2, %r3;"), runtime())
    with pytest.raises(RuntimeError, match="max"):
        assemble(ptx)


def test_guards_survive_and_the_runtime_fits_a_large_block():
    guarded = f"@!%p1 {MMA}f16 [%r0+8], %rd0, %rd1, 16, %p0;"
    ptx, sites = translate(KERNEL.format(f"{{ setp.eq.b32 %p1, %r0, 0; {guarded} }}"), runtime())
    assert "@%p1 bra skip" in ptx and "tcgen05" not in ptx
    assert list(sites.values()) == [f"line 9: {guarded[6:]}", "line 10: ret ;"]
    assert assemble(ptx).startswith(b"\x7fELF")


def test_the_log_groups_a_fault_by_instruction():
    records = [struct.pack("<3Q3I124s", 255, 0, 0, 7, cta, 70, b"at {:#x}") for cta in (3, 1)]
    assert describe(b"".join([*records, bytes(160)]), {7: "line 9: exit"}) == (
        "at 0xff\n  CTA 1, thread 70; 2 times, in CTAs [1, 3] and warps [2]\n  line 9: exit"
    )
