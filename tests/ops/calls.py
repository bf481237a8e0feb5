"""Describes a GEMM call in a few words, and builds it with NaN wherever nothing may be read."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

from hybrid import ops
from tests import helpers, reference
from tests.helpers import DEVICE, GPU, HALF, cumulative, factors, indices, poisoned, randn

# No size is a multiple of a tile. On a GPU there are more tiles than SMs, and more K blocks than
# stages; without one, Triton's interpreter sets the scale.
M, N, K = (2501, 1352, 456) if GPU else (70, 40, 72)
LENGTHS = (0, 1, 130, 0, 700, 127, 128, 129, 257, 3, 1100, 0) if GPU else (0, 1, 70, 0, 33)
BATCH = 3
MAJORS = {"r": "row", "c": "col"}


@dataclass
class Call:
    op: object
    args: tuple
    kwargs: dict

    def __call__(self, **more):
        return self.op(*self.args, **self.kwargs, **more)

    def check(self, ran, **more):
        dtypes = {getattr(x, "dtype", x) for x in (*self.args, *self.kwargs.values())}
        if ran == "triton" and not GPU and torch.bfloat16 in dtypes:
            pytest.skip("Triton's interpreter gets bf16 wrong")
        return helpers.check(self.op, *self.args, ran=ran, **self.kwargs, **more)

    @property
    def extents(self):
        (name,) = self.kwargs.keys() & {"cu_seqlens_m", "cu_seqlens_k", "masked_m"}
        return self.kwargs[name]

    @property
    def outputs(self):
        return [x for name, x in self.kwargs.items() if name.endswith("out")]


@dataclass(frozen=True)
class Case:
    """One call. `words` names the optional arguments that it has:

    c, bias, bias32, row_scale, amax, a_idx, group_order
    biases: one bias per group
    floats, scalars, per_group: alpha and beta as floats, one-element tensors or one per group
    out: the caller passes the outputs
    in_place: `out` is `c`
    no_preact, int64
    """

    op: str = "gemm"
    grouping: str = "dense"  # or batch, cu_seqlens_m, cu_seqlens_k, masked_m
    words: str = ""
    activation: str | None = None
    interleave: int | None = None
    majors: str | None = None  # "r" or "c" for each of a, b, the outputs and c
    dtype: torch.dtype = HALF
    out_dtype: torch.dtype | None = None
    m: int = M
    n: int = N  # the width after the activation; rounded up to suit the gate layout
    k: int = K
    lengths: tuple = LENGTHS
    spare: int = 37  # rows (or K) past the last group, or past the longest under masked_m

    def __str__(self):
        parts = [self.op, self.grouping, self.activation, self.interleave, self.majors]
        parts += [self.dtype != HALF and self.dtype, self.out_dtype and f"to_{self.out_dtype}"]
        return "-".join(str(p).replace("torch.", "") for p in [*parts, *self.words.split()] if p)

    def but(self, **changes):
        return replace(self, **changes)

    def check(self, ran, **more):
        return self.build().check(ran, **more)

    def has(self, word):
        return word in self.words.split()

    def build(self):
        majors = self.majors or ("crrr" if self.grouping == "cu_seqlens_k" else "rcrr")
        a_major, b_major, out_major, c_major = (MAJORS[letter] for letter in majors)
        gated = self.activation in reference.GATED
        step = (self.interleave or 8) if gated else 1
        narrow = -(-self.n // step) * step
        wide = narrow * (1 + gated)
        # TMA stores whole 16-byte pieces, so the tuned kernel needs outputs whose lines end on one.
        m = -(-self.m // 8) * 8 if out_major == "col" else self.m
        n = narrow if self.op == "gemm_dact" else wide
        a, b, kwargs, outside = self._operands(m, n, a_major, b_major)
        rows, groups = outside.shape, BATCH if self.grouping == "batch" else len(self.lengths)
        groups = 1 if self.grouping == "dense" else groups
        out_dtype = self.out_dtype or self.dtype

        def per_row(dtype, scale=1.0):
            x = randn(*rows, wide, dtype=dtype, major=c_major, scale=scale)
            return x.masked_fill_(outside[..., None], math.nan)

        # swiglu_oai clamps at 7, which unit variance would never reach.
        spread = 4.0 if self.activation == "swiglu_oai" else 1.0
        args = (a, b)
        if self.op == "gemm_dact":
            args += (per_row(self.dtype, spread),)
        else:
            b *= spread
        if self.op != "gemm":
            args += (self.activation,)
        if self.interleave:
            kwargs["gate_interleave"] = self.interleave
        if self.has("c") or self.has("in_place"):
            kwargs["c"] = per_row(out_dtype)
        if self.has("row_scale"):
            kwargs["row_scale"] = (factors(*rows) - 0.8).masked_fill_(outside, math.nan)
        kwargs |= self._per_group(groups, n)

        if self.has("in_place"):
            kwargs["out"] = kwargs["c"]
        elif self.has("out") or out_major == "col":
            widths = {
                "gemm": {"out": wide},
                "gemm_act": {"preact_out": wide, "postact_out": narrow},
                "gemm_dact": {"dpreact_out": wide, "postact_out": narrow},
            }[self.op]
            for name, width in widths.items():
                kwargs[name] = poisoned(*rows, width, dtype=out_dtype, major=out_major)
        if self.out_dtype:
            kwargs["out_dtype"] = self.out_dtype
        if self.has("no_preact"):
            kwargs["store_preact"] = False
            kwargs.pop("preact_out", None)
        return Call(getattr(ops, self.op), args, kwargs)

    def _operands(self, m, n, a_major, b_major):
        """(a, b, the grouping's arguments, which output rows lie outside every group)."""
        index_dtype = torch.int64 if self.has("int64") else torch.int32
        k, groups, used = self.k, len(self.lengths), sum(self.lengths)
        total = used + self.spare
        kwargs = {}

        def make_a(*shape, major=a_major):
            return randn(*shape, dtype=self.dtype, major=major)

        def make_b(*shape, depth=k):
            return randn(*shape, dtype=self.dtype, major=b_major, scale=max(depth, 1) ** -0.5)

        def ragged_rows(width, major):
            kwargs[self.grouping] = cumulative(self.lengths, index_dtype)
            if not self.has("a_idx"):
                a = make_a(total, width, major=major)
                a[used:] = math.nan
                return a
            a = make_a(total // 3 + 3, width, major=major)
            a[0] = a[-1] = math.nan  # where a clamped index would land
            kwargs["a_idx"] = torch.randint(1, len(a) - 1, (total,), device=DEVICE).to(index_dtype)
            kwargs["a_idx"][used:] = 0
            return a

        def none_outside(*shape):
            return torch.zeros(shape, dtype=torch.bool, device=DEVICE)

        if self.grouping == "cu_seqlens_m":
            a, b = ragged_rows(k, a_major), make_b(groups, k, n)
            outside = torch.arange(total, device=DEVICE) >= used
        elif self.grouping == "cu_seqlens_k":
            a = ragged_rows(m, "row" if a_major == "col" else "col").T
            b = make_b(total, n, depth=max(self.lengths))
            b[used:] = math.nan
            outside = none_outside(groups, m)
        elif self.grouping == "masked_m":
            capacity = max(self.lengths) + self.spare
            kwargs["masked_m"] = indices(self.lengths, index_dtype)
            outside = torch.arange(capacity, device=DEVICE) >= kwargs["masked_m"][:, None]
            a = make_a(groups, capacity, k).masked_fill_(outside[..., None], math.nan)
            b = make_b(groups, k, n)
        else:
            batch = (BATCH,) if self.grouping == "batch" else ()
            a, b, outside = make_a(*batch, m, k), make_b(*batch, k, n), none_outside(*batch, m)
        if self.has("group_order"):
            groups = len(b) if b.ndim == 3 else len(self.lengths)
            kwargs["group_order"] = torch.randperm(groups, device=DEVICE).to(index_dtype)
        return a, b, kwargs, outside

    def _per_group(self, groups, n):
        makers = {
            "bias": lambda: {"bias": randn(n, dtype=self.dtype)},
            "bias32": lambda: {"bias": randn(n, dtype=torch.float32)},
            "biases": lambda: {"bias": randn(groups, n, dtype=self.dtype)},
            "floats": lambda: {"alpha": -0.7, "beta": 1.3},
            "scalars": lambda: {"alpha": factors(1), "beta": factors()},
            "per_group": lambda: {"alpha": factors(groups), "beta": -factors(groups)},
            "amax": lambda: {"amax": factors(groups) / 8},
        }
        chosen = (make() for word, make in makers.items() if self.has(word))
        return {name: value for arguments in chosen for name, value in arguments.items()}


def cases(*listed):
    return pytest.mark.parametrize("case", listed, ids=str)


# One call of each kernel family. Tests of scheduling, safety and concurrency share these, since
# every further combination of arguments is another kernel to compile.
DENSE = Case(words="out")
ACT = Case("gemm_act", "dense", "bias out", "swiglu")
DACT = Case("gemm_dact", "dense", "row_scale out", "swiglu", majors="rrrr")
VARLEN = Case("gemm", "cu_seqlens_m", "out")
GATHER_ACT = Case("gemm_act", "cu_seqlens_m", "a_idx amax out", "swiglu")
GATHER_DACT = Case("gemm_dact", "cu_seqlens_m", "a_idx row_scale out", "swiglu", majors="rrrr")
WGRAD = Case("gemm", "cu_seqlens_k", "out", m=M // 6 + 40)
GATHER_WGRAD = WGRAD.but(words="a_idx out")
MASKED = Case("gemm", "masked_m", "out")
GROUPED = [VARLEN, GATHER_ACT, GATHER_DACT, WGRAD, GATHER_WGRAD, MASKED]
FAMILIES = [DENSE, ACT, DACT, *GROUPED]
