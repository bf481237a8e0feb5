import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from hybrid import ops
from hybrid._core.problem import Grouping
from tests.helpers import assert_same_bits, indices

from .cases import check, evaluate, normal

GROUPS, M, N, K = 4, 72, 88, 104
ENDS = [24, 24, 25, 61]  # an empty group, a group of one, and a tail outside every group
CASES = ["2d x 3d", "2d x 2d", "3d x 2d", "3d x 3d"]


def plain(a, b, *, offs=None, bias=None):
    if offs is None:
        products = a @ b
    else:
        spans = [slice(*pair) for pair in itertools.pairwise([0, *offs.tolist()])]
        if b.ndim == 3:
            biases = torch.zeros_like(b[:, 0]) if bias is None else bias.expand(len(b), -1)
            out = torch.cat([a[rows] @ b[g] + biases[g] for g, rows in enumerate(spans)])
            return F.pad(out, (0, 0, 0, len(a) - len(out)))
        if a.ndim == 3:
            out = torch.cat([a[g] @ b[:, cols] for g, cols in enumerate(spans)], 1)
            out = out if bias is None else out + bias[: out.shape[1]]
            return F.pad(out, (0, b.shape[1] - out.shape[1]))
        products = torch.stack([a[:, depth] @ b[depth] for depth in spans])
    return products if bias is None else products + bias[..., None, :]


def make(case, *bias_shape):
    a = normal(*[GROUPS] * case.startswith("3d"), M, K)
    b = normal(*[GROUPS] * case.endswith("3d"), N, K, scale=K**-0.5).mT
    offs = None if case == "3d x 3d" else indices(ENDS)
    return {"a": a, "b": b, "offs": offs, "bias": normal(*bias_shape) if bias_shape else None}


@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients(backend, launches, case):
    check(ops.grouped_mm, plain, make(case))
    assert [name for name, _ in launches] == [backend] * 3
    for _, problem in launches:  # the layouts that the tuned kernels need
        if problem.grouping is Grouping.VARLEN_M:
            assert problem.layouts.a.col_stride == problem.layouts.out.col_stride == 1
        if problem.grouping is Grouping.VARLEN_K:
            assert problem.layouts.a.row_stride == problem.layouts.b.col_stride == 1


@pytest.mark.parametrize(
    ("case", "shape"),
    [(case, (N,)) for case in CASES] + [(case, (GROUPS, N)) for case in CASES if case != "3d x 2d"],
)
def test_bias(case, shape):
    check(ops.grouped_mm, plain, make(case, *shape))


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_pytorch(case):
    inputs = {name: t if t is None else t.cpu() for name, t in make(case).items()}
    a, b = inputs["a"].float(), inputs["b"].float()
    end = {"2d x 3d": M, "2d x 2d": K, "3d x 2d": N}.get(case)
    offs = end and torch.tensor([24, 24, 56, end], dtype=torch.int32)
    got = ops.grouped_mm(a, b, offs=offs)
    assert got.is_contiguous()
    torch.testing.assert_close(got, F.grouped_mm(a, b, offs=offs))


@pytest.mark.parametrize("case", CASES[:3])
def test_what_lies_past_the_last_group_reaches_nothing(case):
    inputs = make(case, N)
    grad = torch.randn_like(plain(**inputs))
    clean = evaluate(ops.grouped_mm, inputs, grad)
    a, b = inputs["a"], inputs["b"]
    for x in {"2d x 3d": (a, grad), "2d x 2d": (a.mT, b), "3d x 2d": (b.mT, grad.mT)}[case]:
        x[ENDS[-1] :] = math.nan
    inputs["offs"] = inputs["offs"].long()
    for name, value in evaluate(ops.grouped_mm, inputs, grad).items():
        assert_same_bits(value, clean[name], name)


def test_the_bias_follows_offsets_that_decrease():
    check(
        lambda offs, **inputs: ops.grouped_mm(**inputs, offs=indices([24, 3, 61, 5])),
        plain,
        make("3d x 2d", N) | {"offs": indices([24, 24, 61, 61])},
    )


def test_a_recipe_takes_no_groups_and_names_the_weight():
    a, b = normal(M, 64).requires_grad_(), normal(0, 64, 32, dtype=torch.float32).requires_grad_()
    out = ops.grouped_mm(a, b, offs=indices([]), recipe="fp8")
    out.sum().backward()
    assert (out.shape, out.dtype, b.grad.shape) == ((M, 32), a.dtype, b.shape)
    assert not out.any() and not a.grad.any()
    for case, name in (("2d x 3d", "b"), ("3d x 2d", "a")):
        with pytest.raises(ValueError, match=f"^{name} has .* a multiple of 32"):
            ops.grouped_mm(**make(case), recipe="mxfp8")


@pytest.mark.parametrize("case", CASES)
def test_fp32_result_and_an_expanded_gradient(case):
    inputs = make(case) | {"backend": "torch"}
    grad = normal().expand_as(ops.grouped_mm(**inputs))
    wide = evaluate(ops.grouped_mm, inputs | {"out_dtype": torch.float32}, grad)
    assert wide["out"].dtype == torch.float32
    for name, value in evaluate(ops.grouped_mm, inputs, grad.contiguous()).items():
        assert_same_bits(wide[name].to(value.dtype), value, name)


@pytest.mark.parametrize(
    ("case", "name", "change", "error"),
    [
        ("2d x 3d", "a", lambda a: a[0], ValueError),
        ("2d x 3d", "b", lambda b: b.mT, ValueError),
        ("2d x 3d", "offs", lambda _: None, TypeError),
        ("2d x 3d", "offs", lambda offs: offs[1:], ValueError),
        ("2d x 2d", "offs", lambda offs: offs.float(), TypeError),
        ("2d x 2d", "b", lambda b: b.float(), TypeError),
        ("2d x 2d", "out_dtype", lambda _: torch.int8, TypeError),
        ("3d x 2d", "bias", lambda _: normal(GROUPS, N), ValueError),
        ("3d x 3d", "offs", lambda _: indices(ENDS), ValueError),
        ("3d x 3d", "b", lambda b: b[:1], ValueError),
    ],
)
def test_bad_argument_is_named_before_any_launch(launches, case, name, change, error):
    inputs = make(case)
    with pytest.raises(error, match=rf"^{name} .*expected"):
        ops.grouped_mm(**inputs | {name: change(inputs.get(name))})
    assert not launches
