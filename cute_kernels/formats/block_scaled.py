"""Elements with a one-byte scale for every 16 or 32 of K: Blackwell's operands, and an output."""

from dataclasses import dataclass
from typing import Any

from .. import dsl
from .base import Format, OutputFormat


@dataclass(frozen=True)
class BlockScaled(Format):
    """The tensor cores apply both operands' scales, which `sm100.scales` brings to them by TMA."""

    encoding: str  # of the scales: "e8m0" or "e4m3"
    block: int  # how many elements share a scale


class Mxfp8Output(OutputFormat):
    name, block, scale_bytes = "mxfp8", 32, 1

    def scale(self, amax: Any) -> tuple[Any, Any]:
        """The smallest power of two at which nothing exceeds 448, which is 1.75 × 2⁸."""
        bits, where = dsl.ptx.as_word(amax), dsl.control_flow.where
        exponent = ((bits + 0x1FFFFF) >> 23) - 8  # carries if the mantissa is over 1.75
        exponent = where(exponent < 0, 0, exponent)
        return where(bits >= 0x7F800000, 255, exponent), dsl.ptx.as_float((254 - exponent) << 23)
