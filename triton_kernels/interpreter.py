"""Whether Triton interprets kernels on the CPU, and the repairs that this needs."""

from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

if INTERPRETED and triton.__version__.startswith("3.6."):
    # This version reads a loop bound by calling int() on a 1-D array, which NumPy 2.4 refuses.
    from triton.runtime import interpreter

    _patch_tensor = interpreter._patch_lang_tensor

    def _patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        _patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_tensor_and_index

if INTERPRETED:
    # A comparison's result is labelled with its operands' type, so a scalar one is broadcast as
    # integers, which Triton 3.9 refuses as a mask.
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    _binary_op = InterpreterBuilder.binary_op

    def _binary_op_with_bools(self: Any, *args: Any) -> Any:
        result = _binary_op(self, *args)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    InterpreterBuilder.binary_op = _binary_op_with_bools
