"""Mistakes to plant in any kernel's PTX, to show that the emulator does not hide them."""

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
DEADLOCK = _without("tcgen05.commit")
