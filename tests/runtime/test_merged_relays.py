"""Relays that share a population, on stock Lava and in the structure."""

from collections import Counter

import numpy as np
import pytest

from sfod_lava.compiler.pipeline import lower_graph
from sfod_lava.compiler.structure import Structure, compute_structure
from sfod_lava.engines import create_engine
from sfod_lava.graph import Conv, GraphBuilder, Neuron
from sfod_lava.runtime import run_config, stock_trial
from sfod_lava.runtime.stock import StockProcessGraph

# isort: split
from lava.magma.core.run_conditions import RunSteps
from lava.proc.io import sink, source


def build_dense_block():
    """Return four layers of unequal widths, each of which reads the input and all earlier layers."""
    generator = np.random.default_rng(0)
    builder = GraphBuilder((2, 3, 4))
    names = ["input"]
    for index, channel_count in enumerate((1, 3, 2, 4)):
        merged = builder.add_concat(f"concat{index}", names) if index else "input"
        weight = 2 * generator.integers(-4, 8, (channel_count, builder.get_shape(merged)[0], 1, 1))
        names = [*names, builder.add_layer(f"layer{index}", merged, Conv(weight), Neuron(10, 2048))]
    return builder.create_graph(names[-1:], 4)


def test_the_structure_counts_the_relay_populations_that_stock_emits():
    graph = build_dense_block()
    emitted = StockProcessGraph(lower_graph(graph))
    emitted.add_network(source.RingBuffer(data=np.zeros((4, 3, 2, 1))).s_out)
    shapes = [process.s_out.shape[::-1] for process in emitted.processes if type(process).__name__ == "LIF"]
    assert shapes == [(2, 3, 4), (3, 3, 4), (6, 3, 4)]
    structure = compute_structure(graph)
    chains = [chain for index in range(len(structure.layers)) for chain in structure.list_relays(index)]
    assert Counter(chain.shape for chain in chains for _ in chain.hops) == Counter(shapes)


def test_stock_with_merged_relays_matches_the_engine():
    graph = build_dense_block()
    frames = (np.random.default_rng(1).random((2, 4, 2, 3, 4)) < 0.5).astype(np.int32)
    assert 0.1 < create_engine(graph, "cpu").run(frames).spikes["layer3"].mean() < 0.9
    trial = stock_trial(graph, frames)
    sender = source.RingBuffer(data=trial.inputs)
    receiver = sink.RingBuffer(shape=trial.process.out.shape, buffer=trial.steps)
    sender.s_out.connect(trial.process.inp)
    trial.process.out.connect(receiver.a_in)
    sender.run(RunSteps(trial.steps), run_config("stock"))
    try:
        np.testing.assert_array_equal(receiver.data.get(), trial.expected)
    finally:
        sender.stop()


def test_a_relay_group_must_refer_to_existing_relays():
    fields = compute_structure(build_dense_block()).model_dump()
    with pytest.raises(ValueError, match="relay 9 of layer 1, which does not exist"):
        Structure.model_validate(fields | {"relay_groups": [[(0, 0), (1, 9)]]})


def test_a_relay_group_may_repeat_a_layer_that_is_declared_after_a_dependent_layer():
    builder = GraphBuilder((1, 1, 1))
    layer_sources = {
        "first": ["input"],
        "second": ["first"],
        "third": ["second"],
        "deep": ["input", "third"],
        "late": ["input"],
        "shallow": ["input", "late", "second"],
    }
    for name, sources in layer_sources.items():
        merged = builder.add_concat(f"{name}_input", sources) if len(sources) > 1 else sources[0]
        builder.add_layer(name, merged, Conv(np.full((1, len(sources), 1, 1), 2)), Neuron(1, 2048))
    lowered = lower_graph(builder.create_graph(["deep", "shallow"], 4))
    assert lowered.relay_groups == ((("relay", "input", 2), ("relay", "late", 1)),)
    emitted = StockProcessGraph(lowered)
    emitted.add_network(source.RingBuffer(data=np.zeros((1, 1, 1, 1))).s_out)
    assert list(emitted.layer_ports) == list(layer_sources)
