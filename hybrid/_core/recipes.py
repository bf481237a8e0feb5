"""The recipes for training in FP8."""

from typing import Any, NamedTuple

from .formats import FORMATS, Format


class Recipe(NamedTuple):
    """The formats of a layer's GEMMs. Each operand's blocks run along that GEMM's K."""

    activations: Format  # and gradients
    weights: Format
    quantizes_wgrad: bool = True


RECIPES = {
    "fp8": Recipe(FORMATS["fp8_1x128"], FORMATS["fp8_128x128"]),
    "fp8_16bit_wgrad": Recipe(FORMATS["fp8_1x128"], FORMATS["fp8_128x128"], quantizes_wgrad=False),
    "mxfp8": Recipe(FORMATS["mxfp8"], FORMATS["mxfp8"]),
}


def check_recipe(name: Any) -> Recipe:
    if not isinstance(name, str) or name not in RECIPES:
        known = ", ".join([repr(known) for known in RECIPES])
        raise ValueError(f"recipe is {name!r}; expected None, or one of {known}")
    return RECIPES[name]
