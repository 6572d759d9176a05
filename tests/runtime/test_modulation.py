"""Biases that change while Lava runs."""

import numpy as np
import pytest

from sfod_lava.engines import create_engine
from sfod_lava.engines.session import Session
from sfod_lava.errors import InputError
from sfod_lava.graph import Conv, Dense, GraphBuilder, Neuron
from sfod_lava.runtime.processes.spiking_network import SpikingNetwork
from tests.support.lava_stream import run_stream


def create_modulated_case(reset):
    """Return a two-layer graph, five input windows, and per-window biases for both layers."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder((2, 3, 4))
    builder.add_layer("a", "input", Conv(2 * rng.integers(-10, 40, (3, 2, 1, 1))), Neuron(50, 500))
    builder.add_layer("b", "a", Dense(2 * rng.integers(-10, 20, (6, 36))), Neuron(90, 500))
    modulation = {"a": rng.integers(-40, 20, (3, 3, 3, 4)), "b": rng.integers(-90, 40, (2, 6, 1, 1))}
    return builder.create_graph(["b"], 3, reset), (rng.random((5, 3, 2, 3, 4)) < 0.5).astype(np.uint8), modulation


@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.parametrize("backend", ["cpu", "stock"])
def test_lava_applies_the_biases_of_each_window(backend, reset):
    graph, windows, modulation = create_modulated_case(reset)
    reference = create_engine(graph, "reference")
    expected = Session(reference, modulation).run_windows(windows)[0]["b"]
    unmodulated = Session(reference).run_windows(windows)[0]["b"]
    assert expected.any()
    assert (expected != unmodulated).any(axis=(1, 2, 3, 4)).all()
    results = run_stream(graph, list(windows), backend, True, modulation=modulation)
    np.testing.assert_array_equal([result.spikes["b"] for result in results], expected)


@pytest.mark.parametrize(
    ("modulation", "cause"),
    [
        ({"input": np.zeros((1, 2, 3, 4), int)}, "cannot be modulated"),
        ({"b": np.zeros((6, 1, 1), int)}, "needs integers of shape"),
        ({"b": np.full((1, 6, 1, 1), -5000)}, "outside Loihi's range"),
    ],
)
def test_an_invalid_modulation_is_rejected(modulation, cause):
    with pytest.raises(InputError, match=cause):
        SpikingNetwork(create_modulated_case(True)[0], modulation=modulation)
