"""Bad input raises before any launch, and the message names the argument."""

import re

import pytest
import torch

import hybrid
from hybrid import ops


def z(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def f32(*shape):
    return z(*shape, dtype=torch.float32)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


A, B, A3, B3, CU = z(4, 8), z(8, 6), z(2, 4, 8), z(2, 8, 6), ints(0, 1, 4)
DENSE = {"a": A, "b": B}
BATCH = {"a": A3, "b": B3}
MASKED = {**BATCH, "masked_m": ints(1, 2)}
ROWS = {"a": A, "b": B3, "cu_seqlens_m": CU}
DEPTHS = {**DENSE, "cu_seqlens_k": CU}
ACT = {**DENSE, "activation": "swiglu"}
DACT = {**ACT, "preact": z(4, 12)}
X = {"x": A, "activation": "swiglu"}

# The op, a valid call, the change that spoils it, and how the message starts.
TYPE_ERRORS = [
    (ops.gemm, DENSE, {"a": [[1.0]]}, "a has type list"),
    (ops.gemm, DENSE, {"b": None}, "b has type NoneType"),
    (ops.gemm, DENSE, {"a": A.to_sparse()}, "a is sparse"),
    (ops.gemm, DENSE, {"a": A.double(), "b": B.double()}, "a has dtype torch.float64"),
    (ops.gemm, DENSE, {"b": B.half()}, "b has dtype torch.float16; expected torch.bfloat16"),
    (ops.gemm, DENSE, {"c": 1.0}, "c has type float"),
    (ops.gemm, DENSE, {"bias": z(6).long()}, "bias has dtype"),
    (ops.gemm, DENSE, {"alpha": None}, "alpha is None"),
    (ops.gemm, DENSE, {"alpha": True}, "alpha is True"),
    (ops.gemm, DENSE, {"beta": "1"}, "beta is '1'"),
    (ops.gemm, DENSE, {"alpha": z(1)}, "alpha has dtype torch.bfloat16; expected torch.float32"),
    (ops.gemm, DENSE, {"out_dtype": torch.int8}, "out_dtype is torch.int8"),
    (ops.gemm, DENSE, {"out_dtype": "float32"}, "out_dtype is 'float32'"),
    (ops.gemm, DENSE, {"out": z(4, 6), "out_dtype": torch.float32}, "out has dtype"),
    (ops.gemm, DENSE, {"sm_count": 2.5}, "sm_count is 2.5"),
    (ops.gemm, DENSE, {"config": {"tile_m": 128}}, "config is {"),
    (ops.gemm, ROWS, {"cu_seqlens_m": [0, 1, 4]}, "cu_seqlens_m has type list"),
    (ops.gemm, ROWS, {"cu_seqlens_m": CU.float()}, "cu_seqlens_m has dtype"),
    (ops.gemm, MASKED, {"signals": ints(0, 0).long()}, "signals has dtype"),
    (ops.gemm_act, ACT, {"amax": z(1)}, "amax has dtype"),
    (ops.gemm_act, ACT, {"store_preact": None}, "store_preact is None"),
    (ops.gemm_act, ACT, {"gate_interleave": True}, "gate_interleave is True"),
    (ops.gemm_dact, DACT, {"preact": None}, "preact has type NoneType"),
    (ops.gemm_symmetric, {"a": A}, {"a": 3}, "a has type int"),
    (ops.activation, X, {"x": A.long()}, "x has dtype"),
    (ops.cu_seqlens, {"lengths": CU}, {"lengths": CU.float()}, "lengths has dtype"),
    (ops.route, {"topk_ids": CU[None], "num_experts": 2}, {"num_experts": 2.0}, "num_experts is"),
]
VALUE_ERRORS = [
    (ops.gemm, DENSE, {"a": z(8)}, "a has shape (8,); expected 2 or 3 dimensions"),
    (ops.gemm, DENSE, {"b": z(1, 1, 8, 6)}, "b has shape (1, 1, 8, 6)"),
    (ops.gemm, DENSE, {"b": z(7, 6)}, "b has shape (7, 6); expected (8, 6)"),
    (ops.gemm, DENSE, {"b": z(8, 6, device="meta")}, "b is on meta; expected cpu"),
    (ops.gemm, DENSE, {"bias": z(6, device="meta")}, "bias is on meta"),
    (ops.gemm, BATCH, {"b": z(3, 8, 6)}, "b has shape (3, 8, 6); expected (2, 8, 6)"),
    (ops.gemm, DENSE, {"c": z(6, 4)}, "c has shape (6, 4); expected (4, 6)"),
    (ops.gemm, DENSE, {"bias": z(4)}, "bias has shape (4,); expected (6,)"),
    (ops.gemm, BATCH, {"out": z(4, 6)}, "out has shape (4, 6); expected (2, 4, 6)"),
    (ops.gemm, BATCH, {"alpha": f32(3)}, "alpha has shape (3,)"),
    (ops.gemm, DENSE, {"beta": f32(0)}, "beta has shape (0,)"),
    (ops.gemm, DENSE, {"sm_count": 0}, "sm_count is 0"),
    (ops.gemm, DENSE, {"backend": "cublas"}, "backend is 'cublas'; expected one of cute_sm90"),
    (ops.gemm, DENSE, {"a_idx": CU}, "a_idx is given alone"),
    (ops.gemm, DENSE, {"group_order": ints(0)}, "group_order is given"),
    (ops.gemm, DENSE, {"masked_m": ints(1)}, "a has shape (4, 8); expected (G, M, K)"),
    (ops.gemm, BATCH, {"signals": ints(0, 0)}, "signals is given alone"),
    (ops.gemm, MASKED, {"masked_m": CU}, "masked_m has shape (3,); expected (2,)"),
    (ops.gemm, MASKED, {"signals": CU}, "signals has shape (3,)"),
    (ops.gemm, ROWS, {"cu_seqlens_m": CU[1:]}, "cu_seqlens_m has shape (2,); expected (3,)"),
    (ops.gemm, ROWS, {"cu_seqlens_m": CU[:0]}, "cu_seqlens_m is empty"),
    (ops.gemm, ROWS, {"cu_seqlens_k": CU}, "cu_seqlens_m and cu_seqlens_k are both given"),
    (ops.gemm, ROWS, {"a": A3}, "a has shape (2, 4, 8); expected 2 dimensions"),
    (ops.gemm, ROWS, {"b": B}, "b has shape (8, 6); expected (2, 8, 6)"),
    (ops.gemm, ROWS, {"a_idx": CU[None]}, "a_idx has shape (1, 3)"),
    (ops.gemm, ROWS, {"group_order": CU}, "group_order has shape (3,)"),
    (ops.gemm, DEPTHS, {"a_idx": CU}, "b has shape (8, 6); expected (3, 6)"),
    (ops.gemm_act, ACT, {"activation": "swish"}, "activation is 'swish'; expected one of None"),
    (ops.gemm_act, ACT, {"activation": ["relu"]}, "activation is ['relu']"),
    (ops.gemm_act, ACT, {"b": z(8, 5)}, "b has 5 columns; expected a multiple of 2"),
    (ops.gemm_act, ACT, {"gate_interleave": 32}, "b has 6 columns; expected a multiple of 64"),
    (ops.gemm_act, ACT, {"gate_interleave": 2}, "gate_interleave is 2; expected None, 1 or 32"),
    (ops.gemm_act, ACT, {"activation": "relu", "gate_interleave": 1}, "gate_interleave is 1"),
    (ops.gemm_act, ACT, {"row_scale": f32(6)}, "row_scale has shape (6,); expected (4,)"),
    (ops.gemm_act, ACT, {"postact_out": z(4, 6)}, "postact_out has shape (4, 6); expected (4, 3)"),
    (ops.gemm_act, ACT, {"preact_out": z(4, 6), "store_preact": False}, "preact_out is a tensor"),
    (ops.gemm_act, ACT, {"amax": f32(2)}, "amax has shape (2,)"),
    (ops.gemm_dact, DACT, {"preact": z(4, 6)}, "preact has shape (4, 6); expected (4, 12)"),
    (ops.gemm_dact, DACT, {"dpreact_out": z(4, 6)}, "dpreact_out has shape (4, 6)"),
    (ops.gemm_symmetric, {"a": A}, {"b": B}, "b has 6 columns; expected 4"),
    (ops.activation, X, {"x": z(4, 7)}, "x has 7 columns"),
    (ops.activation, X, {"x": z()}, "x has shape ()"),
    (ops.dactivation, {**X, "grad": z(4, 4)}, {"grad": A}, "grad has shape (4, 8)"),
    (ops.cu_seqlens, {"lengths": CU}, {"lengths": CU[None]}, "lengths has shape (1, 3)"),
    (ops.route, {"topk_ids": CU[None], "num_experts": 2}, {"num_experts": 0}, "num_experts is 0"),
]
CASES = [(TypeError, *case) for case in TYPE_ERRORS] + [(ValueError, *c) for c in VALUE_ERRORS]


@pytest.mark.parametrize(
    ("error", "op", "valid", "change", "message"), CASES, ids=[case[-1] for case in CASES]
)
def test_bad_argument(error, op, valid, change, message, stubs):
    op(**valid)  # so that a cached plan cannot hide the fault
    stubs.clear()
    with pytest.raises(error, match=f"^{re.escape(message)}"):
        op(**{**valid, **change})
    with pytest.raises(error, match=f"^{re.escape(message)}"):
        hybrid.explain(op, **{**valid, **change})
    assert not stubs


def test_unknown_backend_names(monkeypatch):
    with pytest.raises(ValueError, match="backend is 'cute'"), hybrid.use_backend("cute"):
        pass
    monkeypatch.setenv("HYBRID_BACKEND", "Triton")
    with pytest.raises(ValueError, match="HYBRID_BACKEND is 'Triton'"):
        ops.gemm(A, B)


@pytest.mark.parametrize(
    ("error", "knobs"),
    [
        (TypeError, {"tile_m": 128.0}),
        (TypeError, {"split_k": True}),
        (TypeError, {"pingpong": 1}),
        (ValueError, {"cluster_m": 0}),
        (ValueError, {"raster": "M"}),
        (ValueError, {"dynamic": True, "persistent": False}),
    ],
)
def test_bad_config(error, knobs):
    with pytest.raises(error, match=rf"GemmConfig\.{next(iter(knobs))} is"):
        hybrid.GemmConfig(**knobs)


def test_overlap_is_refused_even_when_the_plan_is_cached(stubs):
    buffer = z(200)
    x, y, shifted = (buffer[start : start + 64].view(8, 8) for start in (0, 128, 56))
    other, counts = z(8, 8), ints(1)
    ops.gemm(x, other, out=y)
    stubs.clear()
    calls = {
        "out overlaps a": lambda: ops.gemm(x, other, out=shifted),
        "out overlaps b": lambda: ops.gemm(other, x, out=x),
        "out overlaps c": lambda: ops.gemm(other, other, c=x.T, out=x),
        "out overlaps bias": lambda: ops.gemm(other, other, bias=x[7], out=x),
        "postact_out overlaps preact_out": lambda: ops.gemm_act(
            x, x, "relu", preact_out=y, postact_out=y
        ),
        "postact_out overlaps preact ": lambda: ops.gemm_dact(x, x, y, "relu", postact_out=y),
        "signals overlaps masked_m": lambda: ops.gemm(x[None], x, masked_m=counts, signals=counts),
        "overlap itself": lambda: ops.gemm(x, x, out=y[0].expand(8, 8)),
        r"strides \(4, 1\)": lambda: ops.gemm(x, x, out=y.as_strided((8, 8), (4, 1))),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not stubs


def test_column_slices_of_one_buffer_do_not_overlap():
    buffer = torch.randn(8, 16)
    a, out, b = buffer[:, :8], buffer[:, 8:], torch.randn(8, 8)
    expected = a.double() @ b.double() + out.double()
    ops.gemm(a, b, c=out, out=out)
    torch.testing.assert_close(out, expected.float())
    with pytest.raises(ValueError, match="out overlaps a"):
        ops.gemm(a, b, out=buffer[:, 7:15])


@pytest.mark.parametrize(
    ("valid", "change"),
    [
        (ROWS, {"cu_seqlens_m": ints(0, 1, 5)}),
        (ROWS, {"cu_seqlens_m": ints(0, 3, 2)}),
        (ROWS, {"cu_seqlens_m": ints(1, 2, 4)}),
        (DEPTHS, {"cu_seqlens_k": ints(0, -1, 8)}),
        ({**ROWS, "a_idx": ints(3, 0, 1, 1, -1)}, {"a_idx": ints(3, 0, 1, 4, 0)}),
        (MASKED, {"masked_m": ints(5, 0)}),
        ({**BATCH, "group_order": ints(1, 0)}, {"group_order": ints(1, 1)}),
    ],
)
def test_hybrid_check_reads_the_indices(valid, change, stubs, monkeypatch):
    ops.gemm(**{**valid, **change})
    monkeypatch.setenv("HYBRID_CHECK", "1")
    ops.gemm(**valid)
    with pytest.raises(ValueError, match=f"^{next(iter(change))} "):
        ops.gemm(**{**valid, **change})
    assert len(stubs) == 2


@pytest.mark.parametrize("shapes", [((4, 8), (2, 8, 8)), ((8, 4), (4, 8)), ((2, 8, 8), (8, 4))])
@pytest.mark.parametrize(("bad", "message"), [((2, 5), "holds 5"), ((3, 2), "decreases")])
def test_hybrid_check_reads_offs(shapes, bad, message, stubs, monkeypatch):
    a, b = map(torch.randn, shapes)
    monkeypatch.setenv("HYBRID_CHECK", "1")
    ops.grouped_mm(a, b, offs=ints(0, 4))
    with pytest.raises(ValueError, match=f"^offs {message}"):
        ops.grouped_mm(a, b, offs=ints(*bad))
    assert len(stubs) == 1


def test_hybrid_check_reads_lengths(monkeypatch):
    assert ops.cu_seqlens(ints(2, -1, 3)).tolist() == [0, 2, 2, 5]
    monkeypatch.setenv("HYBRID_CHECK", "1")
    with pytest.raises(ValueError, match="lengths holds -1"):
        ops.cu_seqlens(ints(2, -1, 3))
