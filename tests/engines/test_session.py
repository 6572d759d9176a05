import dataclasses

import numpy as np
import pytest

from sfod_lava.engines import create_engine
from sfod_lava.engines.engine import concatenate_windows
from sfod_lava.engines.session import Session
from sfod_lava.engines.timing import compute_idle_mask, compute_reset_mask, split_steps
from sfod_lava.errors import InputError
from sfod_lava.graph import Conv, GraphBuilder, Neuron
from tests.support.graphs import generate_even_weights, generate_spikes

WINDOW_COUNT = 3


def create_case(period):
    """Return a one-layer graph with three steps per window, and its input windows."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder((2, 4, 4))
    builder.add_layer(
        "output", "input", Conv(generate_even_weights(rng, 3, 2, 3, 3)), Neuron(200, 500), np.array([150, 0, 60])
    )
    graph = dataclasses.replace(builder.create_graph(["output"], 3), period=period)
    return graph, generate_spikes(rng, graph, WINDOW_COUNT, 3)


@pytest.mark.parametrize("run_idle_steps", [False, True])
@pytest.mark.parametrize("period", [4, None])
def test_windows_and_partial_windows_match_one_continuous_run(period, run_idle_steps):
    graph, windows = create_case(period)
    engine = create_engine(graph, "reference")
    stream = concatenate_windows(graph, windows)
    expected = engine.run(stream).spikes["output"].reshape(WINDOW_COUNT, graph.cycle, 3, 2, 2)
    assert 0 < expected.mean() < 1
    session = Session(engine, run_idle_steps=run_idle_steps)
    for window, expected_spikes in zip(windows, expected, strict=True):
        spikes, activity = session.run_window(window)
        np.testing.assert_array_equal(spikes["output"], expected_spikes[: graph.steps])
        assert activity.spikes[:, -1].sum() == expected_spikes[: session.steps_per_window].sum()
    assert session.step_index == WINDOW_COUNT * graph.cycle
    session.reset_state()
    for frames, expected_spikes in zip(np.split(stream[0], WINDOW_COUNT), expected, strict=True):
        parts = [session.run_steps(part)[0]["output"] for part in np.split(frames[: session.steps_per_window], [1])]
        np.testing.assert_array_equal(np.concatenate(parts), expected_spikes[: session.steps_per_window])
    assert session.step_index == WINDOW_COUNT * graph.cycle


def test_a_partial_window_must_be_completed_before_the_next():
    graph, windows = create_case(4)
    session = Session(create_engine(graph, "reference"))
    session.run_steps(windows[0, :1])
    with pytest.raises(InputError, match="has 2 left"):
        session.run_steps(windows[0])
    with pytest.raises(InputError, match="at step 1 of a window"):
        session.run_window(windows[1])


def test_step_ranges_end_at_resets_and_count_the_active_steps():
    graph, _ = create_case(4)
    assert list(split_steps(graph, -1, 6, max_length=3)) == [
        (slice(0, 1), False, 0),
        (slice(1, 4), True, 3),
        (slice(4, 5), False, 0),
        (slice(5, 6), True, 1),
    ]
    assert np.flatnonzero(compute_reset_mask(graph, -1, 6)).tolist() == [1, 5]
    assert np.flatnonzero(compute_idle_mask(graph, -1, 6)).tolist() == [0, 4]
