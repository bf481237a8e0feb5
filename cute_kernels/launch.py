"""Compiles a kernel together with the host code that encodes its descriptors and launches it.

The compiled function takes ``(a, b, out, the other Addresses, alpha, beta, Geometry, stream)`` as
plain numbers, so that a call converts no tensor. Everything but the `Variant` is symbolic.
"""

from typing import Any, TypeAlias

from cutlass import Float32, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from .arguments import LEADING, Addresses, Arguments, Extent, Params, ScaleStrides, Strides
from .memory.tma import TmaOperands
from .schedulers.maps import FastDivisor
from .sm90.kernel import Sm90Kernel
from .sm100.kernel import Sm100Kernel
from .sm100.scales import describe_scales
from .variant import Variant

_Map: TypeAlias = GridConstant[TensorMap]


def _symbolic(example: Any, dtype: Any = Int32) -> Any:
    """A tuple like `example`, with a typed placeholder for each number."""
    if not isinstance(example, tuple):
        return dtype(0)
    if isinstance(example, Extent | Strides | ScaleStrides | FastDivisor | Addresses):
        dtype = Int64
    return type(example)(*(_symbolic(item, dtype) for item in example))


def compile_kernel(variant: Variant, arch: str, options: str = "") -> Any:
    """Needs no GPU. Not thread-safe."""
    kernel: Any = (Sm90Kernel if arch == "sm_90a" else Sm100Kernel)(variant)
    tma_copies = kernel.tma_copies

    def run(arguments: Any, *maps: Any) -> None:
        pointers = [Int64(descriptor.get_ptr().toint()) for descriptor in maps]
        used = (copy and pointer for copy, pointer in zip(tma_copies, pointers, strict=False))
        kernel.run(arguments, TmaOperands(*used), *pointers[len(tma_copies) :])

    @cute.kernel(preprocess=False)
    def hybrid_gemm(arguments: Any, a: _Map, b: _Map, out: _Map, c: _Map, postact: _Map) -> None:
        run(arguments, a, b, out, c, postact)

    @cute.kernel(preprocess=False)
    def hybrid_block_scaled_gemm(
        arguments: Any, a: _Map, b: _Map, out: _Map, c: _Map, postact: _Map, sa: _Map, sb: _Map
    ) -> None:
        run(arguments, a, b, out, c, postact, sa, sb)

    @cute.jit(preprocess=False)
    def launch(
        a: Int64,
        b: Int64,
        out: Int64,
        others: Any,
        alpha: Float32,
        beta: Float32,
        params: Any,
        stream: Any,
    ) -> None:
        at = Addresses(a, b, out, *others)
        maps = [
            copy and copy.describe(getattr(at, name), getattr(params, name))
            for name, copy in tma_copies._asdict().items()
        ]
        # An absent matrix borrows b's descriptor, which nothing then reads.
        maps = [maps[1] if descriptor is None else descriptor for descriptor in maps]
        entry = hybrid_gemm
        if variant.block_scales:
            entry, maps = hybrid_block_scaled_gemm, maps + describe_scales(variant, at, params)
        entry(Arguments(at, alpha, beta, params), *maps).launch(
            grid=[params.clusters * variant.cluster_size, 1, 1],
            block=[kernel.threads, 1, 1],
            cluster=[variant.cluster_size, 1, 1] if variant.cluster_size > 1 else None,
            smem=kernel.shared_memory,
            stream=stream,
            min_blocks_per_mp=kernel.ctas_per_sm,
            # Left to itself, the DSL would ask a GPU, and there may be none.
            preferred_smem_carveout=100 if kernel.ctas_per_sm > 1 else None,
            use_pdl=params.dependent,
        )

    addresses = _symbolic(Addresses())
    return cute.compile(
        launch,
        *addresses[:LEADING],
        addresses[LEADING:],
        Float32(0),
        Float32(0),
        _symbolic(Params()),
        cute.runtime.make_fake_stream(),
        options=f"--enable-tvm-ffi --gpu-arch {arch} {options}",
    )
