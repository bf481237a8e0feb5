"""Every use of the DSL's private modules: what its public helpers cannot express.

`cutlass.if_generate` takes its arms as functions, so it cannot back a ``with`` block.
`cutlass.while_generate` passes nothing from its condition to its body, and the detour through
registers compiles to more instructions.
`cute.arch.inline_ptx` cannot mark an instruction as pure. ``--host-target`` excludes TVM FFI.
"""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from cutlass import Boolean, Int32, yield_out
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, scf

_BASELINE_CPUS = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}


@contextmanager
def _inside(block: Any) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        yield_out()


def branch(condition: Any, has_else: bool) -> list[AbstractContextManager[None]]:
    """A context manager for each arm."""
    op = scf.IfOp(Boolean(condition).ir_value(), has_else=has_else)
    return [_inside(op.then_block), *([_inside(op.else_block)] if has_else else [])]


@contextmanager
def while_body(fetch: Callable[[], tuple[Any, Sequence[Any]]], count: int) -> Iterator[list[Any]]:
    """A loop whose condition also hands `count` Int32 values to its body."""
    types = [Int32.mlir_type] * count
    op = scf.WhileOp(types, [])
    with ir.InsertionPoint(op.before.blocks.append()):
        more, values = fetch()
        scf.ConditionOp(Boolean(more).ir_value(), [Int32(value).ir_value() for value in values])
    body = op.after.blocks.append(*types)
    with _inside(body):
        yield [Int32(argument) for argument in body.arguments]


def inline_asm(
    text: str, constraints: str, inputs: Sequence[Any], results: Sequence[Any], pure: bool
) -> list[Any]:
    """`results` are DSL types."""
    types = [dtype.mlir_type for dtype in results]
    packed = len(types) > 1
    returned = llvm.inline_asm(
        llvm.StructType.get_literal(types) if packed else next(iter(types), None),
        [value.ir_value() for value in inputs],
        text,
        constraints,
        has_side_effects=not pure,
    )
    return [
        dtype(llvm.extractvalue(dtype.mlir_type, returned, [i]) if packed else returned)
        for i, dtype in enumerate(results)
    ]


def target_baseline_cpu(compiled: Any) -> None:
    """Makes `export_to_c` emit host code for any CPU of this machine type, not for this one."""
    (cpu, feature), module = _BASELINE_CPUS[platform.machine()], compiled.ir_module
    with module.context:
        for op in module.body.operations:
            if op.operation.name == "llvm.func":
                features = ir.Attribute.parse(f'#llvm.target_features<["{feature}"]>')
                op.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                op.attributes["target_features"] = features
