"""`signals`: a kernel on another stream reads each group as soon as it is complete."""

import pytest
import torch
import triton
import triton.language as tl

from tests.helpers import DEVICE, GPU, assert_same_bits

from .calls import MASKED, Case, cases

SPINS = 2**22  # a few seconds


@triton.jit(do_not_specialize=["target", "size", "spins"])
def consume(signals, out, copy, seen, target, size, spins, BLOCK: tl.constexpr):
    """Program g waits for signal g, notes it and the last group's, then copies group g."""
    g = tl.program_id(0)
    value = tl.atomic_add(signals + g, 0, sem="acquire", scope="gpu")
    while (value < target) & (spins > 0):
        value = tl.atomic_add(signals + g, 0, sem="acquire", scope="gpu")
        spins -= 1
    tl.store(seen + 2 * g, value)
    tl.store(seen + 2 * g + 1, tl.atomic_add(signals + tl.num_programs(0) - 1, 0))
    for start in range(0, size, BLOCK):
        at = size - 1 - start - tl.arange(0, BLOCK)  # the last rows were written last
        values = tl.load(out + g * size + at, mask=at >= 0, volatile=True)
        tl.store(copy + g * size + at, values, mask=at >= 0)


def zeros(case, dtype=torch.int32):
    return torch.zeros(len(case.lengths), dtype=torch.int32, device=DEVICE).view(dtype)


@cases(MASKED, Case("gemm_act", "masked_m", "out", "swiglu"))
@pytest.mark.parametrize("sm_count", [None, 1, 7] if GPU else [None, 1])
def test_signals_end_at_sm_count(case, sm_count, backend):
    signals = zeros(case)
    case.check(backend, signals=signals, sm_count=sm_count)
    every = torch.cuda.get_device_properties(0).multi_processor_count if GPU else 1
    assert signals.tolist() == [sm_count or every] * len(signals)


@pytest.mark.parametrize(
    "case",
    [
        MASKED.but(lengths=(0, 0, 0)),
        pytest.param(MASKED.but(lengths=(5, 0, 1), spare=0, n=24), marks=pytest.mark.sanitize),
        MASKED.but(lengths=(2, 0, 1) * (200 if GPU else 3), spare=0, n=24),
    ],
    ids=["all_empty", "few_tiles", "many_groups"],
)
def test_signals_do_not_depend_on_the_size(case, backend):
    signals, sm_count = zeros(case, torch.uint32), 50 if GPU else 1
    case.check(backend, signals=signals, sm_count=sm_count)
    assert signals.tolist() == [sm_count] * len(signals)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "sm_count", "overlaps"),
    [
        (MASKED.but(lengths=(512, 300, 0, 1, *[512] * 8), spare=0, n=1024, k=4096), 8, True),
        (MASKED.but(lengths=(64, 0, 33) * 3, spare=0, n=128, k=4096), 63, False),
    ],
    ids=["twelve_groups", "fewer_tiles_than_sms"],
)
def test_a_consumer_reads_complete_groups(case, sm_count, overlaps, backend):
    call, signals, groups = case.build(), zeros(case), len(case.lengths)
    out = call.kwargs["out"] = call.kwargs["out"].contiguous()
    copy, seen = torch.empty_like(out), signals.new_zeros(groups, 2)
    side = torch.cuda.Stream()

    def start_consumer():
        with torch.cuda.stream(side):
            consume[(groups,)](signals, out, copy, seen, sm_count, out[0].numel(), SPINS, 4096)

    # Compiling or loading a kernel can wait for the device, so none may happen during the spin.
    expected = call.check(backend, signals=signals, sm_count=sm_count).clone()
    call(signals=signals.zero_(), sm_count=sm_count)
    torch.cuda.synchronize()
    start_consumer()
    early = 0
    for _ in range(5):
        torch.cuda.synchronize()
        signals.zero_()
        out.fill_(torch.nan)
        copy.zero_()
        torch.cuda.synchronize()
        start_consumer()
        call(signals=signals, sm_count=sm_count)
        torch.cuda.synchronize()
        assert seen[:, 0].tolist() == signals.tolist() == [sm_count] * groups
        assert_same_bits(copy, expected, "what the consumer read")
        early += seen[0, 1].item() < sm_count
    assert early or not overlaps, "the first group was never signalled before the last"
