"""A network without a reset keeps its state within a recording, and never from one recording to the next."""

from dataclasses import replace

import numpy as np
import pytest

from sfod_lava import api
from sfod_lava.datasets.samples import SampleSelection, VoxelCubes, select_samples
from sfod_lava.datasets.sequences import split_into_sequences
from sfod_lava.engines import create_engine
from sfod_lava.engines.engine import concatenate_windows
from sfod_lava.events import Size
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.graph import Conv, GraphBuilder, Neuron
from sfod_lava.graph.network import Encoder, Network
from tests.support.recordings import generate_events

SENSOR = Size(6, 4)
WINDOW_US = 1000


@pytest.fixture(scope="module")
def network():
    """A network whose neurons do not leak, so a window's remaining voltage adds spikes to the next."""
    builder = GraphBuilder((2, SENSOR.height, SENSOR.width))
    builder.add_layer("a", "input", Conv(np.full((2, 2, 1, 1), 20)), Neuron(50, 0), np.array([100, 0]))
    encoder = Encoder(width=SENSOR.width, height=SENSOR.height, window_us=WINDOW_US, steps=4, micro_bins=1)
    return Network(builder.create_graph(["a"], 4, reset=False), encoder, ("x", "y"))


def create_sequence(network, directory, window_count, seed):
    path = directory / f"{seed}.dat"
    write_dat(path, generate_events(60 * window_count, seed, window_count * WINDOW_US, SENSOR), SENSOR)
    return [replace(sample, label=0) for sample in select_samples(path, network).samples]


def count_spikes(network, samples):
    """Return the output spikes of `samples` as one uninterrupted run of the reference engine."""
    engine = create_engine(network.graph, "reference")
    return int(engine.run(concatenate_windows(network.graph, VoxelCubes(samples)[:])).spikes["a"].sum())


@pytest.mark.parametrize("order", [1, -1])
def test_evaluate_starts_each_recording_from_the_initial_state(order, network, tmp_path):
    window_counts = (70, 1, 3)  # the first is longer than a batch
    sequences = [create_sequence(network, tmp_path, count, seed) for seed, count in enumerate(window_counts)]
    samples = [sample for sequence in sequences[::order] for sample in sequence]
    expected = sum(count_spikes(network, sequence) for sequence in sequences)
    assert expected != count_spikes(network, samples)
    assert expected != sum(count_spikes(network, [sample]) for sample in samples)
    assert api.evaluate(network, SampleSelection(tmp_path, samples)).spikes == expected


@pytest.mark.parametrize("backend", ["cpu", "stock"])
def test_simulate_starts_each_recording_from_the_initial_state(backend, network, tmp_path):
    first = create_sequence(network, tmp_path, 2, seed=0)
    second = create_sequence(network, tmp_path, 2, seed=1)
    expected = [count_spikes(network, first), count_spikes(network, second)]
    assert sum(expected) != count_spikes(network, first + second)
    counts = api.simulate(network, SampleSelection(tmp_path, first + second), tmp_path / "out", backend).counts
    assert counts.spikes[:, :, 1].reshape(2, -1).sum(1).tolist() == expected


def test_a_gap_or_an_overlap_starts_a_new_sequence(network, tmp_path):
    windows = create_sequence(network, tmp_path, 5, seed=0)
    overlapping = replace(windows[4], start=windows[4].start + 1)
    samples = [windows[0], windows[1], windows[3], windows[4], overlapping]
    assert split_into_sequences(samples) == [slice(0, 2), slice(2, 4), slice(4, 5)]
