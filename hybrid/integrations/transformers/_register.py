"""``experts_implementation="hybrid"``."""

import traceback
import warnings
from functools import cache, wraps
from typing import Any

from ._experts import experts_forward, in_registry


@cache
def register() -> None:
    """Adds ``experts_implementation="hybrid"`` to transformers. Calling it again does no harm."""
    from transformers import PreTrainedModel
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("hybrid", experts_forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register("hybrid", experts_forward)

    # transformers tells an implementation of no model, so these two methods are wrapped.
    built, switch = PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation

    @wraps(built)
    def post_init(self: Any) -> None:
        built(self)
        if self.config._experts_implementation == "hybrid":
            builders = (
                f.f_locals.get("self")
                for f, _ in traceback.walk_stack(None)
                if f.f_code.co_name == "__init__"
            )
            if not any(isinstance(m, PreTrainedModel) and m is not self for m in builders):
                _warn_if_unused(self)  # and not of a part of it, such as a vision tower

    @wraps(switch)
    def set_experts_implementation(self: Any, experts_implementation: Any) -> None:
        switch(self, experts_implementation)
        wanted = experts_implementation
        if "hybrid" in (wanted.values() if isinstance(wanted, dict) else [wanted]):
            _warn_if_unused(self)

    PreTrainedModel.post_init = post_init
    PreTrainedModel.set_experts_implementation = set_experts_implementation


def _warn_if_unused(model: Any) -> None:
    if not any(
        in_registry(type(module)) and module.config._experts_implementation == "hybrid"
        for module in model.modules()
    ):
        warnings.warn(
            f'experts_implementation="hybrid" reaches nothing in {type(model).__name__}, which has '
            "no experts in transformers' registry; use hybrid.integrations.transformers.patch",
            stacklevel=3,
        )
