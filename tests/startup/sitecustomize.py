"""Patches Triton's interpreter, when a process imports it.

`tests/conftest.py` puts this folder on PYTHONPATH, so Python runs this file at the start of every
process that a test starts. It imports nothing of Triton's itself.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


def patch_loop_bounds(interpreter):
    """Triton 3.6 reads a loop bound by calling int() on a 1-D array, which NumPy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def patch_device_calls(interpreter):
    """Each call of a device function sets up `tl` anew, which takes up to half of a launch."""
    set_up, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}  # of this launch, by module

    def set_up_once(function):
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = set_up(function)
        return scopes[module]

    def launch_afresh(self, *args, **kwargs):
        scopes.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang = set_up_once
    interpreter.GridExecutor.__call__ = launch_afresh


def patch_comparisons(interpreter):
    """A comparison's result has its operands' type, which Triton 3.9 then refuses as a mask."""
    original = interpreter.InterpreterBuilder.binary_op

    def binary_op(self, *args):
        result = original(self, *args)
        if result.data.dtype == bool:
            return interpreter.TensorHandle(result.data, interpreter.tl.int1)
        return result

    interpreter.InterpreterBuilder.binary_op = binary_op


def patch_bf16_dot(interpreter):
    """It multiplies the bits of bf16 operands as integers."""
    original, tl = interpreter.InterpreterBuilder.create_dot, interpreter.tl

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return interpreter.TensorHandle((x.data.astype("uint32") << 16).view("float32"), tl.float32)

    def create_dot(self, a, b, *rest):
        return original(self, widened(a), widened(b), *rest)

    interpreter.InterpreterBuilder.create_dot = create_dot


class PatchingLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        if module.triton.__version__.startswith("3.6."):
            patch_loop_bounds(module)
            patch_device_calls(module)
        patch_comparisons(module)
        patch_bf16_dot(module)


class InterpreterFinder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "triton.runtime.interpreter":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = PatchingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, InterpreterFinder)
