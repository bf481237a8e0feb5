"""`hybrid.autotune`. With no GPU, Triton's interpreter runs the trials and a script times them."""

import threading

import pytest
import torch

import hybrid
from hybrid import GemmConfig, ops
from hybrid._backends import adapter
from hybrid._plan import autotune, cache, tuned_configs
from tests import reference
from tests.conftest import HOPPER
from tests.helpers import DEVICE, GPU, assert_same_bits, indices, operands, randn
from tests.spies import forget_plans

BACKEND = "cute_sm90" if HOPPER else "triton"
pytestmark = pytest.mark.timeout(120, method="thread")


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    """No tuned configs and no plans, but the kernels that are already compiled."""
    monkeypatch.setattr("hybrid._core.records.folder", lambda: tmp_path)
    monkeypatch.setattr(autotune, "_MOST_TILES", 2)
    monkeypatch.setattr(autotune, "_ROUNDS", 1)
    monkeypatch.setattr(tuned_configs, "_known", {})
    forget_plans(monkeypatch)
    with hybrid.use_backend(BACKEND):
        yield


class Log:
    def __init__(self):
        self.launched, self.timed = [], []


@pytest.fixture
def log(monkeypatch):
    """Notes the configs that run. The second one that is ever timed is the fastest."""
    log, backend = Log(), adapter(BACKEND)

    def plan(problem, device, config, real=backend.plan):
        launch = real(problem, device, config)
        return lambda *call: (log.launched.append(config), launch(*call))

    def milliseconds(launch, *call):
        launch(*call)
        log.timed.append(log.launched[-1])
        return 1.0 if log.timed[1:2] == log.launched[-1:] else 2.0

    monkeypatch.setattr(backend, "plan", plan)
    monkeypatch.setattr(autotune, "_milliseconds", milliseconds)
    if not GPU:
        monkeypatch.setattr(autotune, "_can_measure", lambda device: True)
    return log


def restart():
    tuned_configs._known.clear()
    cache.entry.cache_clear()


def tuned(*args, **kwargs):
    with hybrid.autotune():
        return ops.gemm(*args, **kwargs)


def assert_product(got, a, b):
    reference.assert_accurate(got, reference.gemm(a, b), reference.gemm(a, b, dtype=a.dtype))


def test_a_tuned_config_applies_inside_blocks_and_only_there(log):
    a, b = operands(40, 64, 64)
    untuned, default = ops.gemm(a, b), hybrid.explain(ops.gemm, a, b).config
    with hybrid.autotune():
        assert hybrid.explain(ops.gemm, a, b).config == default and not log.timed
        assert_product(tuned(a, b), a, b)
        winner = log.timed[1]
        assert log.timed[0] == default != winner == log.launched[-1]
        assert hybrid.explain(ops.gemm, a, b).config == winner  # an inner block has ended
    assert_same_bits(ops.gemm(a, b), untuned)
    assert hybrid.explain(ops.gemm, a, b).config == log.launched[-1] == default


def test_a_new_token_count_or_a_new_process_does_not_retune(log):
    tuned(*operands(40, 64, 64))
    count = len(log.timed)
    restart()
    for rows in (33, 40, 64):
        a, b = operands(rows, 64, 64)
        assert_product(tuned(a, b), a, b)
        assert (len(log.timed), log.launched[-1]) == (count, log.timed[1])
    tuned(*operands(65, 64, 64))
    assert len(log.timed) > count


@pytest.mark.parametrize("damage", [b"", b'{"tile_m": 12', b"\xff", b"[]", b'{"tile_m": -1}'])
def test_a_damaged_record_is_measured_again(damage, log, tmp_path):
    a, b = operands(16, 64, 64)
    tuned(a, b)
    (record,) = (tmp_path / "autotune").iterdir()
    record.write_bytes(damage)
    restart()
    log.timed.clear()
    assert_product(tuned(a, b), a, b)
    assert log.timed and record.read_bytes() != damage


def test_a_tuned_config_that_does_not_suit_a_call_gives_way_to_the_heuristic(log):
    a, b = operands(16, 64, 64)
    tuned(a, b)
    (key,) = tuned_configs._known
    tuned_configs.store(key, GemmConfig(tile_m=24))
    restart()
    assert_product(tuned(a, b), a, b)
    assert log.launched[-1] == hybrid.explain(ops.gemm, a, b).config


def test_with_nowhere_to_write_tuned_configs_last_for_the_process(log, tmp_path):
    (tmp_path / "autotune").write_text("not a folder")
    tuned(*operands(40, 64, 64))
    count = len(log.timed)
    tuned(*operands(41, 64, 64))
    assert (len(log.timed), log.launched[-1]) == (count, log.timed[1])


def test_trials_leave_c_amax_and_signals_alone(log):
    a, b = operands(24, 64, 64, groups=2)
    c, lengths = randn(2, 24, 64), indices([24, 9])

    def call(**config):
        out, amax, signals = c.clone(), torch.zeros(2, device=DEVICE), indices([0, 0])
        outputs = {"preact_out": out, "amax": amax, "signals": signals}
        _, postact = ops.gemm_act(a, b, "relu", c=out, masked_m=lengths, **outputs, **config)
        return out, postact, amax, signals

    with hybrid.autotune():
        results = call()
    assert len(log.timed) > 2
    assert_same_bits(results, call(config=log.timed[1]))


def test_what_the_caller_fixes_is_kept(log):
    a, b = operands(40, 64, 64)
    complete = hybrid.explain(ops.gemm, a, b).config
    tuned(a, b, config=complete)
    assert not log.timed and log.launched == [complete]
    tuned(a, b, config=GemmConfig(tile_m=64, raster="m"))
    assert log.timed and {(c.tile_m, c.raster) for c in log.launched[1:]} == {(64, "m")}


def test_backward_and_other_threads_are_tuned_and_an_error_ends_the_block(log):
    a, b = operands(16, 64, 64)
    y = ops.gemm(a.requires_grad_(), b)
    with pytest.raises(KeyError), hybrid.autotune():
        thread = threading.Thread(target=y.sum().backward)
        thread.start()
        thread.join()
        raise KeyError
    assert log.timed and a.grad is not None
    assert not autotune.tuning.active


@pytest.mark.gpu
def test_nothing_is_measured_under_graph_capture(log):
    a, b = operands(40, 64, 64)
    expected, graph = ops.gemm(a, b), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = tuned(a, b)
    graph.replay()
    assert not log.timed
    assert_same_bits(captured, expected)
    tuned(a, b)
    assert log.timed


@pytest.mark.gpu
def test_real_timing(tmp_path):
    a, b = operands(1000, 1024, 512)
    first = tuned(a, b)
    assert_product(first, a, b)
    assert len(list((tmp_path / "autotune").iterdir())) == 1
    restart()
    assert_same_bits(tuned(a, b), first)
