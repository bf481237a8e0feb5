"""The instructions that the DSL has no stable wrapper for, on raw addresses.

Shared-memory addresses are Int32 and global ones Int64, both in bytes.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int16, Int32, Int64

from ..variant import FP8, FP8_E5M2
from . import private

_CONSTRAINTS = {Int16: "h", Int32: "r", Int64: "l", Float32: "f"}
_HALF_TYPES = {"bfloat16": "bf16", "float16": "f16"}
_BYTE_TYPES = {FP8: "e4m3", FP8_E5M2: "e5m2"}


def asm(text: str, *inputs: Any, results: Sequence[Any] = (), pure: bool = False) -> list[Any]:
    """Inline PTX. ``$0``, ``$1``, ... are the results, then the inputs."""
    constraints = ["=" + _CONSTRAINTS[dtype] for dtype in results]
    constraints += [_CONSTRAINTS[type(value)] for value in inputs]
    constraints += [] if pure else ["~{memory}"]
    return private.inline_asm(text, ",".join(constraints), inputs, results, pure)


def operands(first: int, count: int) -> str:
    """``{$first, $first+1, ...}``"""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _access(size: int) -> str:
    return {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size]


def load_shared(address: Any, size: int) -> list[Any]:
    """`size` bytes, as 32-bit words."""
    count = -(-size // 4)
    text = f"ld.shared.{_access(size)} {operands(0, count)}, [${count}];"
    return asm(text, Int32(address), results=[Int32] * count)


def store_shared(address: Any, words: Sequence[Any], size: int) -> None:
    asm(f"st.shared.{_access(size)} [$0], {operands(1, len(words))};", Int32(address), *words)


def load_global(address: Any, size: int, condition: Any = True, otherwise: Any = 0) -> Any:
    """`size` bytes, zero-extended. The address is not touched unless `condition` holds."""
    dtype, bits = (Int64, 64) if size == 8 else (Int32, 32)
    text = (
        f"{{ .reg .pred p; .reg .b{bits} v; setp.ne.b32 p, $2, 0; mov.b{bits} v, $3; "
        f"@p ld.global.u{8 * size} v, [$1]; mov.b{bits} $0, v; }}"
    )
    return asm(text, Int64(address), Int32(condition), dtype(otherwise), results=[dtype])[0]


def store_global(address: Any, word: Any, size: int) -> None:
    asm(f"st.global.{_access(size)} [$0], $1;", Int64(address), word)


def copy_async(
    destination: Any, source: Any, size: int, valid_bytes: Any, condition: Any = True
) -> None:
    """Starts a copy from global memory that reads `valid_bytes` of `size` and zeroes the rest."""
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {size}, $2;"
    text = f"{{ .reg .pred p; setp.ne.b32 p, $3, 0; @p {copy} }}"
    asm(text, Int32(destination), Int64(source), Int32(valid_bytes), Int32(condition))


def copy_piece_async(destination: Any, origin: Any, piece: Any) -> None:
    """Starts a 16-byte copy from ``origin + 16 * piece``, or of zeros if `piece` is negative."""
    text = (
        "{ .reg .pred p; .reg .b64 at; setp.lt.s32 p, $2, 0; mad.wide.s32 at, $2, 16, $1; "
        "cp.async.cg.shared.global.L2::128B [$0], [at], 16, p; }"
    )
    asm(text, Int32(destination), Int64(origin), Int32(piece))


def force_evaluation(value: Any) -> None:
    """Forces a Float32 to be computed here. ptxas would delay a long sum, and spill its terms.

    Only a side effect pins it: here, a zero-length sleep, predicated on a NaN that never arises.
    """
    asm("{ .reg .pred p; setp.eq.s32 p, $0, -1; @p nanosleep.u32 0; }", as_word(value))


def max_abs(largest: Any, value: Any) -> Any:
    """``max(largest, abs(value))``, or NaN if either is."""
    text = "{ .reg .f32 t; abs.f32 t, $2; max.NaN.f32 $0, $1, t; }"
    return asm(text, Float32(largest), Float32(value), results=[Float32], pure=True)[0]


def as_float(word: Any) -> Any:
    return word.bitcast(Float32)


def as_word(value: Any) -> Any:
    return Float32(value).bitcast(Int32)


def pack(values: Sequence[Any], dtype: str) -> list[Any]:
    """Rounds Float32 values to `dtype` and packs them into words, first value lowest."""
    if dtype == "float32":
        return [as_word(value) for value in values]
    padded = [Float32(value) for value in [*values, 0.0, 0.0, 0.0]]
    if dtype in _BYTE_TYPES:
        convert = f"cvt.rn.satfinite.{_BYTE_TYPES[dtype]}x2.f32"
        text = (
            f"{{ .reg .b16 l, h; {convert} l, $2, $1; {convert} h, $4, $3; mov.b32 $0, {{l, h}}; }}"
        )
        return [
            asm(text, *padded[i : i + 4], results=[Int32], pure=True)[0]
            for i in range(0, len(values), 4)
        ]
    text = f"cvt.rn.{_HALF_TYPES[dtype]}x2.f32 $0, $2, $1;"
    return [
        asm(text, *padded[i : i + 2], results=[Int32], pure=True)[0]
        for i in range(0, len(values), 2)
    ]


def unpack(words: Sequence[Any], dtype: str) -> list[Any]:
    """Every `dtype` value in `words`, as Float32."""
    if dtype == "float32":
        return [as_float(word) for word in words]
    if dtype == "bfloat16":
        return [as_float(half) for word in words for half in (word << 16, word & -65536)]
    text = "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }"
    return [half for word in words for half in asm(text, word, results=[Float32] * 2, pure=True)]
