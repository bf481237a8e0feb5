"""Mistakes to plant in any kernel's PTX, to show that the emulator does not hide them."""

import re

from .translate import Statement, rewrite


def _in_each(opcode, change):
    """`change(operands)` edits them in place, and returns statements to put in front."""

    def replace(statement, line):
        if not statement.opcode.startswith(opcode):
            return None
        operands = list(statement.operands)
        return f"{change(operands)} {Statement(statement.opcode, operands)}"

    def plant(kernel):
        assert opcode in kernel.ptx
        return kernel._replace(ptx=rewrite(kernel.ptx, replace))

    return plant


def _moved(index, distance):
    def change(operands):
        base, _, offset = operands[index].strip("[]").partition("+")
        operands[index] = f"[{base}+{int(offset or 0) + distance}]"
        return ""

    return change


def _swizzle_64_for_128(operands):
    descriptor, operands[1] = operands[1], "planted"
    return f".reg .b64 planted; xor.b64 planted, {descriptor}, {(2 ^ 4) << 61};"


def _always_accumulate(operands):
    operands[-1] = "always"
    return ".reg .pred always; setp.eq.b32 always, 0, 0;"


def _without(opcode):
    def replace(statement, line):
        return "" if statement.opcode.startswith(opcode) else None

    return lambda kernel: kernel._replace(ptx=rewrite(kernel.ptx, replace))


def _released_at_once(kernel):
    """The commit that follows a stage's MMAs becomes a plain arrival. For one CTA."""
    head, mma, rest = kernel.ptx.partition("tcgen05.mma")
    rest = re.sub(r"tcgen05\.commit\S+", "mbarrier.arrive.shared::cta.b64 _,", rest, count=1)
    return kernel._replace(ptx=head + mma + rest)


def _scales_from_two_threads(kernel):
    """Two lanes take turns at copying scales, so nothing orders a copy after the last MMA."""
    head, copy, rest = kernel.ptx.partition("tcgen05.cp")
    *_, elect = re.finditer(r"elect\.sync\s+\S+\|(\S+),[^;]*;", head)
    turns = (
        "{ .reg .b32 lane; bar.warp.sync -1; mov.u32 lane, %laneid; xor.b32 turn, turn, 1; "
        f"setp.eq.b32 {elect[1]}, lane, turn; }}"
    )
    head = head[: elect.start()] + turns + head[elect.end() :]
    declared = head.replace("{", "{ .reg .b32 turn; mov.b32 turn, 0;", 1)
    return kernel._replace(ptx=declared + copy + rest)


# Each needs a block-scaled kernel whose A has the 128-byte swizzle.
WRONG_RESULTS = {
    "scale-offset": _in_each("tcgen05.mma", _moved(4, 1)),
    "swizzle": _in_each("tcgen05.mma", _swizzle_64_for_128),
    "accumulator-not-reset": _in_each("tcgen05.mma", _always_accumulate),
}
# With the words that the emulator must report.
VIOLATIONS = {
    "leak": (_without("tcgen05.dealloc"), "leaked"),
    "foreign-lanes": (_in_each("tcgen05.ld", _moved(1, 32 << 16)), "cannot reach lanes"),
    "past-allocation": (_in_each("tcgen05.ld", _moved(1, 512)), "outside the allocation"),
}
# Only the adversarial mode is sure to show these, in a block-scaled kernel on one CTA. Each has the
# words that the emulator must report, or None if it is the result that must be wrong.
RACES = {
    "no-wait-for-loads": (_without("tcgen05.wait::ld"), "may still be loading"),
    "stage-released-early": (_released_at_once, None),
    "scales-overwritten": (_scales_from_two_threads, "overwrites scales"),
}
DEADLOCK = _without("tcgen05.commit")
