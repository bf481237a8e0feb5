"""Compiles a kernel together with the host code that encodes its descriptors and launches it."""

from array import array
from inspect import Parameter, Signature
from itertools import count
from typing import Any, TypeAlias

from cutlass import Float32, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from .memory.tma import TmaOperands
from .operands import Operands, Strides
from .params import Fixed, Params, derive, extent
from .schedulers.maps import FastDivisor
from .sm90.kernel import Sm90Kernel
from .sm100.kernel import Sm100Kernel
from .variant import Variant

KERNELS = {"sm_90a": Sm90Kernel, "sm_100a": Sm100Kernel, "sm_103a": Sm100Kernel}
_Map: TypeAlias = GridConstant[TensorMap]


def _padded(fixed: Fixed) -> Fixed:
    return fixed._replace(strides=Operands(*(each or Strides() for each in fixed.strides)))


class _Address(int):
    words: "array[int]"  # which it keeps alive


def convert(fixed: Fixed) -> int:
    """The `fixed` argument of a compiled function. It suits a variant with or without alpha.

    It is the address of 64-bit words. As a tuple, each would bring its own checks to be compiled.
    """
    words = array("q")
    _cast(_padded(fixed), words.append, words.append)
    address = _Address(words.buffer_info()[0])
    address.words = words
    return address


def load_fixed(address: Any) -> Fixed:
    """The inverse of `convert`, in compiled host code."""
    pointer, indices = cute.make_ptr(Int64, address, assumed_align=8), count()

    def load(_: int) -> Any:
        return cute.make_tensor(pointer + next(indices), cute.make_layout(1))[0]

    return _cast(_padded(Fixed(0, 0, Operands())), load, load)


def _cast(values: Any, narrow: Any = Int32, wide: Any = Int64) -> Any:
    """Casts every integer in nested tuples. Addresses, strides and fast divisors are `wide`."""
    if values is None or isinstance(values, Float32):
        return values
    if not isinstance(values, tuple):
        return narrow(values)
    narrow = wide if isinstance(values, Operands | FastDivisor) else narrow
    return type(values)(*(_cast(value, narrow, wide) for value in values))


def compile_kernel(variant: Variant, arch: str, options: str = "") -> Any:
    """Returns, to be exported, ``f(*addresses, alpha, beta, m, k, source_rows, fixed, stream)``.

    There is an address for each of ``variant.operands.present()``. m and k must be positive, and
    `source_rows` is ignored without a_idx. `fixed` comes from `convert`, and the rest are plain
    numbers, so a call converts nothing. Compiling needs no GPU, and is not thread-safe.
    """
    if arch not in KERNELS:
        raise ValueError(f"there is no CuTe kernel for {arch!r}, only for {', '.join(KERNELS)}")
    kernel: Any = KERNELS[arch](variant)
    copies, names = kernel.tma_copies, variant.operands.present()
    copies = copies._replace(b_up=variant.operands.b_up and copies.b)

    def run(params: Params, *maps: Any) -> None:
        pointers = [Int64(descriptor.get_ptr().toint()) for descriptor in maps]
        used = (copy and pointer for copy, pointer in zip(copies, pointers, strict=False))
        kernel.run(params, TmaOperands(*used), *pointers[len(copies) :])

    @cute.kernel(preprocess=False)
    def hybrid_gemm(
        params: Any, a: _Map, b: _Map, out: _Map, c: _Map, postact: _Map, up: _Map
    ) -> None:
        run(params, a, b, out, c, postact, up)

    @cute.kernel(preprocess=False)
    def hybrid_block_scaled_gemm(
        params: Any,
        a: _Map,
        b: _Map,
        out: _Map,
        c: _Map,
        postact: _Map,
        up: _Map,
        sa: _Map,
        sb: _Map,
    ) -> None:
        run(params, a, b, out, c, postact, up, sa, sb)

    def launch(*arguments: Any) -> None:
        *addresses, alpha, beta, m, k, source_rows, fixed_address, stream = arguments
        fixed = load_fixed(fixed_address)
        operands = Operands(**dict(zip(names, addresses, strict=True)))
        params = derive(variant, operands, alpha, beta, m, k, source_rows, fixed)
        maps = [
            copy and copy.describe(getattr(operands, name), extent(variant, params, name))
            for name, copy in copies._asdict().items()
        ]
        # An absent matrix borrows b's descriptor, which nothing then reads.
        maps = [maps[1] if descriptor is None else descriptor for descriptor in maps]
        scale_maps = kernel.describe_scales(params)
        entry = hybrid_block_scaled_gemm if scale_maps else hybrid_gemm
        entry(_cast(params), *maps, *scale_maps).launch(
            grid=[Int32(params.clusters) * variant.cluster_size, 1, 1],
            block=[kernel.threads, 1, 1],
            cluster=[variant.cluster_size, 1, 1] if variant.cluster_size > 1 else None,
            smem=kernel.shared_memory,
            stream=stream,
            min_blocks_per_mp=kernel.ctas_per_sm,
            # Left to itself, the DSL would ask a GPU, and there may be none.
            preferred_smem_carveout=100 if kernel.ctas_per_sm > 1 else None,
            use_pdl=Int32(fixed.dependent),
        )

    # The host's arithmetic is in 64 bits. These values give the arguments their types, no more.
    symbols = {
        **{f"{name}_address": Int64(0) for name in names},
        **{name: Float32(0) for name in ("alpha", "beta")},
        **{name: Int64(0) for name in ("m", "k", "source_rows", "fixed")},
        "stream": cute.runtime.make_fake_stream(),
    }
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in symbols]
    launch.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return cute.compile(
        cute.jit(preprocess=False)(launch),
        *symbols.values(),
        options=f"--enable-tvm-ffi --gpu-arch {arch} {options}",
        no_jit_engine=True,  # on a GPU host, the DSL would otherwise compile the host code thrice
    )
