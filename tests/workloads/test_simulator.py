"""Every workload runs on one `Simulator`, whose engine path equals stock Lava."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from sfod_lava import api
from sfod_lava.engines import Engine
from sfod_lava.errors import InputError, RunError
from sfod_lava.graph import Dense, GraphBuilder, Neuron
from sfod_lava.graph.fanout import ACTIVE, IDLE
from sfod_lava.workloads.simulator import SimulationInput, Simulator
from tests.support.fuzzing import STORED

STEP_COUNT = 3
WINDOW_COUNT = 4


def create_input(has_reset, **options):
    """Return random windows for two biased layers, which also fire on idle steps and before the first input."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder((6, 1, 1))
    for name, source in (("hidden", "input"), ("output", "hidden")):
        builder.add_layer(name, source, Dense(2 * rng.integers(-10, 20, (6, 6))), Neuron(50, 0), np.full(6, 1500))
    graph = builder.create_graph(["output"], STEP_COUNT, reset=has_reset)
    windows = rng.integers(2, size=(WINDOW_COUNT, STEP_COUNT, 6, 1, 1), dtype=np.uint8)
    return replace(SimulationInput(graph, list(windows), [range(WINDOW_COUNT)]), **options)


def run_input(simulator, inputs, prefetch=False):
    """Return the output layer's spikes of all windows, concatenated in time."""
    with simulator.meter.create_progress_bar(WINDOW_COUNT):
        return np.concatenate([spikes["output"] for spikes in simulator.run_windows(inputs, prefetch)])


@pytest.mark.parametrize(
    ("has_reset", "options"),
    [
        (True, {}),
        (False, {"sequences": [range(1), range(1, WINDOW_COUNT)]}),
        (False, {"missing_steps": 2, "resets_at_start": True}),
    ],
)
def test_cpu_gives_the_spikes_and_counts_of_stock_lava(has_reset, options):
    inputs = create_input(has_reset, **options)
    stock = Simulator("stock")
    expected = run_input(stock, inputs)
    assert expected.any()
    assert len(expected) == WINDOW_COUNT * inputs.graph.cycle - inputs.missing_steps
    for prefetch in (False, True):
        cpu = Simulator("cpu")
        np.testing.assert_array_equal(run_input(cpu, inputs, prefetch), expected)
        np.testing.assert_array_equal(cpu.activity, stock.activity)


def test_idle_steps_are_counted_only_for_the_selected_windows():
    full = Simulator("cpu")
    run_input(full, create_input(has_reset=True))
    sampled = Simulator("cpu")
    inputs = create_input(has_reset=True, run_idle_steps=False)
    run_input(sampled, inputs)
    sampled.count_idle_steps(inputs, [1, 3])
    assert full.activity.spikes[:, IDLE].any(1).all()
    np.testing.assert_array_equal(sampled.activity.spikes[:, ACTIVE], full.activity.spikes[:, ACTIVE])
    np.testing.assert_array_equal(sampled.activity.spikes[1::2], full.activity.spikes[1::2])
    assert not sampled.activity.spikes[::2, IDLE].any()


@pytest.mark.parametrize("failing_call", [0, 2], ids=["calling thread", "prefetch thread"])
def test_an_engine_failure_is_a_run_error_and_keeps_the_previous_output(failing_call, scenes, tmp_path, monkeypatch):
    api.simulate(STORED / "network-1.net", scenes, tmp_path)
    expected_files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    expected_threads = set(threading.enumerate())
    run_engine = Engine.run
    call_indices = iter(range(100))

    def run_with_fault(*arguments, **options):
        if next(call_indices) == failing_call:
            raise ZeroDivisionError("the cause")
        return run_engine(*arguments, **options)

    monkeypatch.setattr(Engine, "run", run_with_fault)
    with pytest.raises(RunError, match="ZeroDivisionError: the cause"):
        api.simulate(STORED / "network-1.net", scenes, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == expected_files
    assert set(threading.enumerate()) <= expected_threads


def test_an_unknown_back_end_is_rejected_before_anything_is_written(scenes, tmp_path):
    with pytest.raises(InputError, match="no back end 'tpu'"):
        api.simulate(STORED / "network-1.net", scenes, tmp_path / "out", "tpu")
    assert not (tmp_path / "out").exists()
