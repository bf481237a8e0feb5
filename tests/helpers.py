"""Operands in poisoned buffers, and `check`, which holds a GEMM call to its whole contract."""

import inspect
import itertools
import math
from unittest import mock

import torch

import hybrid
from hybrid import _backends
from hybrid._plan import cache

from . import reference
from .spies import empty_plan_cache

GPU = torch.cuda.is_available()
# The 16-bit dtype to test by default. Triton's interpreter gets bf16 wrong.
HALF = torch.bfloat16 if GPU else torch.float16
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
GUARD = 1024  # elements of poison on either side of a tensor

_OUTPUTS = {
    "gemm": ["out"],
    "gemm_symmetric": ["out"],
    "gemm_act": ["preact_out", "postact_out"],
    "gemm_dact": ["dpreact_out", "postact_out", "drow_scale"],
}
_GROUPS = ["cu_seqlens_m", "cu_seqlens_k", "masked_m", "a_idx"]
_VALUES = ["c", "bias", "alpha", "beta", "row_scale", "gate_interleave"]


def poisoned(*shape, dtype=HALF, major="row", offset=0, align=16):
    """A tensor of NaN in a larger buffer of NaN, with a gap after each row (or column).

    The leading stride is a multiple of `align` elements, so by default TMA can address any shape.
    `offset` moves the first element off its 16-byte boundary.
    """
    if major == "col":
        *batch, rows, cols = shape
        return poisoned(*batch, cols, rows, dtype=dtype, offset=offset, align=align).mT
    padded = (*shape[:-1], (shape[-1] // align + 1) * align)
    buffer = torch.full((2 * GUARD + math.prod(padded),), math.nan, dtype=dtype, device=DEVICE)
    return buffer[GUARD + offset :][: math.prod(padded)].view(padded)[..., : shape[-1]]


def randn(*shape, scale=1.0, **layout):
    """Normal values in a `poisoned` buffer."""
    return poisoned(*shape, **layout).copy_(torch.randn(shape, device=DEVICE) * scale)


def operands(m, n, k, *, groups=None, majors=("row", "col"), **layout):
    """(a, b), batched if `groups` is given, whose product has unit variance."""
    batch = () if groups is None else (groups,)
    a = randn(*batch, m, k, major=majors[0], **layout)
    return a, randn(*batch, k, n, major=majors[1], scale=max(k, 1) ** -0.5, **layout)


def factors(*shape):
    """fp32 values in [0.5, 1.5), for alpha, beta and row_scale."""
    return torch.rand(shape, device=DEVICE) + 0.5


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def cumulative(lengths, dtype=torch.int32):
    return indices([0, *itertools.accumulate(lengths)], dtype)


def bits(x):
    """The same memory as integers, which compare equal where NaN does not."""
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def assert_same_bits(got, expected, what="result"):
    """For tensors, or tuples of tensors and None."""
    if isinstance(got, tuple):
        for i, pair in enumerate(zip(got, expected, strict=True)):
            assert_same_bits(*pair, f"{what}[{i}]")
    elif got is not None or expected is not None:
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
        differs = torch.atleast_2d(bits(got) != bits(expected)).flatten(0, -2)
        assert not differs.any(), (
            f"{what}: bits differ in rows {reference.spans(differs.any(1))}; "
            f"columns {reference.spans(differs.any(0))}"
        )


class Guard:
    """Remembers the whole buffer behind a tensor, to show later what was left alone."""

    def __init__(self, tensor, what="output"):
        self.tensor, self.what = bits(tensor), what
        self.buffer = self.tensor.new_empty(0).set_(tensor.untyped_storage())
        self.before = self.buffer.clone()

    def assert_intact(self, writable=True):
        """Nothing changed but the tensor's rows where `writable` is true."""
        changed = self.buffer != self.before
        x = self.tensor
        inside = changed.as_strided(x.shape, x.stride(), x.storage_offset())
        if torch.is_tensor(writable):
            touched = (inside.any(-1) & ~writable).flatten()
            assert not touched.any(), (
                f"{self.what}: wrote rows outside every group, {reference.spans(touched)}"
            )
        inside.zero_()
        assert not changed.any(), (
            f"{self.what} {tuple(x.shape)}, strides {x.stride()}, offset {x.storage_offset()}: "
            f"wrote outside it, at buffer elements {reference.spans(changed)}"
        )


def _describe(value):
    if not torch.is_tensor(value):
        return repr(value)
    if value.ndim == 1 and not value.is_floating_point():
        return f"{value.dtype} ({len(value)},) {value[:20].tolist()}"
    return f"{value.dtype} {tuple(value.shape)} strides {value.stride()}"


def _poison_free_memory(like):
    """Leaves NaN where the allocator will most likely put the next outputs."""
    return [torch.full(x.shape, math.nan, dtype=x.dtype, device=x.device) for x in like]


def _assert_amax(amax, before, output, group):
    """The kernel may take its maximum before or after rounding the output."""
    inside = group >= 0
    peaks = torch.nn.functional.pad(output[inside].abs().float(), (0, 1)).amax(-1)
    expected = before.flatten().scatter_reduce(0, group[inside], peaks, "amax")
    rounding = torch.finfo(output.dtype).eps
    torch.testing.assert_close(amax.flatten(), expected, rtol=rounding, atol=0)


_watched_plans = empty_plan_cache()
_launches = []


def _call_watching(backend, op, args, kwargs):
    """The op's result, and the backends whose launches it made."""
    adapter = _backends.adapter(backend)
    make_plan = adapter.plan

    def plan(*problem):
        launch = make_plan(*problem)
        return lambda *call: (_launches.append(backend), launch(*call))

    _launches.clear()
    with (
        mock.patch.object(cache, "entry", _watched_plans),
        mock.patch.object(adapter, "plan", plan),
    ):
        return op(*args, **kwargs), list(_launches)


def check(op, *args, ran, **kwargs):
    """Calls a GEMM op, checks all that it promises, and returns what it returned.

    `ran` is the backend that must take the call, or None to accept the dispatcher's choice. Every
    output is compared with the float64 reference. Rows outside every group must be zero, or
    untouched in an output that the caller passed, as must the buffer around that output.
    """
    plan = hybrid.explain(op, *args, **kwargs)
    named = inspect.signature(op).bind(*args, **kwargs).arguments
    print(f"{op.__name__} on {plan.backend}, {plan.config}")  # pytest shows this on failure
    print("".join(f"  {name}: {_describe(value)}\n" for name, value in named.items()), end="")
    assert ran in (None, plan.backend), f"expected {ran}, got {plan}"

    a, b = named["a"], named.get("b")
    names = _OUTPUTS[op.__name__]
    passed = {name: kwargs[name] for name in names if kwargs.get(name) is not None}
    dtypes = [
        passed[name].dtype if name in passed else kwargs.get("out_dtype") or a.dtype
        for name in names
    ]
    groups = {name: kwargs[name] for name in _GROUPS if name in kwargs}
    values = {name: kwargs[name] for name in _VALUES if name in kwargs}

    def expect(dtype):
        result = getattr(reference, op.__name__)(*args, **values, **groups, dtype=dtype)
        return result if isinstance(result, tuple) else (result,)

    exact = expect(torch.float64)
    own = {dtype: expect(dtype) for dtype in set(dtypes)}
    group = reference.Product(a, a.mT if b is None else b, torch.float32, **groups).group
    guards = {name: Guard(tensor, name) for name, tensor in passed.items()}
    amax = kwargs.get("amax")
    amax_before = None if amax is None else amax.clone()
    _poison_free_memory(x for x in own[dtypes[0]] if x is not None)

    returned, launches = _call_watching(plan.backend, op, args, kwargs)
    assert launches == [plan.backend] or exact[0].numel() == 0

    outputs = returned if isinstance(returned, tuple) else (returned,)
    assert len(outputs) == len(names)
    inside = group >= 0
    for i, (name, got) in enumerate(zip(names, outputs, strict=True)):
        if exact[i] is None or (name == "preact_out" and not kwargs.get("store_preact", True)):
            assert got is None, name
            continue
        assert got.dtype == (torch.float32 if name == "drow_scale" else dtypes[i]), name
        assert got.shape == exact[i].shape, name
        if name in passed:
            assert got.data_ptr() == passed[name].data_ptr(), f"{name} was not used"
            guards[name].assert_intact(inside)
            got = got.masked_fill(~inside[..., None], 0)
        compared = (got, exact[i], own[dtypes[i]][i])
        if name == "drow_scale":  # sums that cancel, so judged together, as one row
            compared = (x.flatten() for x in compared)
        reference.assert_accurate(*compared, name, depth=a.shape[-1])
        assert not got[~inside].any(), f"{name}: rows outside every group are not zero"
    if amax is not None:
        _assert_amax(amax, amax_before, outputs[op.__name__ == "gemm_act"], group)
    return returned
