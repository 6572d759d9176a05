"""Graded, delayed and recurrent layers on a GPU if there is one, and otherwise under Triton's interpreter."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch

from sfod_lava.engines import create_engine
from sfod_lava.engines.arena import ArenaEngine
from sfod_lava.graph import Conv, Dense, GraphBuilder, Neuron
from sfod_lava.graph.nodes import Direct, Dynamics
from sfod_lava.kernels.plan import ExecutionPlan
from tests.support.cross_compile import compile_launches, run_in_subprocess
from tests.support.graphs import generate_even_weights, generate_foreign_case, generate_spikes, list_layer_names

REPEAT_COUNT = 3 if torch.cuda.is_available() else 1  # launched, captured, replayed
SIGMA = Neuron(0, dynamics=Dynamics.SIGMA)


def assert_matches_reference(graph, *parts, bias=None, engine=None):
    """Run consecutive `parts` of an input, and compare spikes, counts and state. No layer may run on the host."""
    engine = engine or create_engine(graph, "gpu")
    reference = create_engine(graph, "reference")
    names = list_layer_names(graph)
    expected_state = reference.initial_state(len(parts[0]))
    actual_state = expected_state
    active_layers = set()
    stepwise_layers = ExecutionPlan(graph).stepwise_layers
    for spikes in parts:
        expected = reference.run(spikes, expected_state, names, bias)
        for _ in range(REPEAT_COUNT):
            with mock.patch.object(ArenaEngine, "_run_layer", side_effect=AssertionError("a layer ran on the host")):
                actual = engine.run(spikes, actual_state, names, bias)
            np.testing.assert_equal(actual.spikes, expected.spikes)
            np.testing.assert_array_equal(actual.activity, expected.activity)
            for layer in graph.layers:
                fields = ("current", "voltage", "in_flight") if layer.name in stepwise_layers else ("voltage",)
                for field in fields:
                    np.testing.assert_array_equal(
                        getattr(actual.state.layers[layer.name], field),
                        getattr(expected.state.layers[layer.name], field),
                    )
        expected_state = expected.state
        actual_state = actual.state
        active_layers |= {name for name in names if np.ptp(expected.spikes[name])}
    assert active_layers == set(names)


@pytest.mark.parametrize("seed", range(4))
def test_sigma_delta_and_delayed_networks_match_the_reference(seed):
    graph, spikes = generate_foreign_case(seed, steps=9)
    assert_matches_reference(graph, spikes[:, :2], spikes[:, 2:])


@pytest.mark.parametrize(
    "weight_values",
    [np.arange(256), -np.arange(256), np.arange(-128, 128) * 256, np.arange(256) * 128, np.arange(-9, 9)],
)
@pytest.mark.parametrize("synapse_type", [Conv, Dense])
def test_full_range_graded_input_wraps_as_in_the_reference(synapse_type, weight_values):
    rng = np.random.default_rng(0)
    builder = GraphBuilder((3, 3, 3), graded=True)
    weight = rng.choice(weight_values, (5, 27))
    weight[0, :2] = weight_values[[0, -1]]
    builder.add_layer(
        "output", "input", Dense(weight) if synapse_type is Dense else Conv(weight.reshape(5, 3, 3, 3)), SIGMA
    )
    spikes = rng.integers(-(2**31), 2**31, (2, 3, 3, 3, 3))
    spikes[0, 0, 0, 0] = [-(2**31), 2**31 - 1, 0]
    assert_matches_reference(builder.create_graph(["output"], 3), spikes)


@pytest.mark.parametrize(
    "neuron",
    [
        Neuron(100_000, (0, 7, 4096), (1, 4096, 900)),
        Neuron(2**18 - 1, dynamics=Dynamics.DELTA),
        Neuron(2**10, dynamics=Dynamics.SIGMA_DELTA, shift=12),
    ],
)
def test_neurons_overflow_as_in_the_reference(neuron):
    rng = np.random.default_rng(0)
    builder = GraphBuilder((3, 4, 5), graded=True)
    builder.add_layer(
        "first", "input", dataclasses.replace(Direct.create_identity(3), delay=np.array([[0], [2], [1]])), neuron
    )
    builder.add_layer("output", "first", Dense(rng.integers(-9, 9, (2, 60))), SIGMA)
    spikes = rng.integers(-(2**31), 2**31, (2, 6, 3, 4, 5)) >> rng.integers(0, 20, (2, 6, 3, 4, 5))
    spikes[0, 0, 0, 0, :2] = [2**19, -(2**17)]  # a change of -2**31, and a current at the 24-bit limit
    assert_matches_reference(builder.create_graph(["output"], 6), spikes)


def create_recurrent_case(delay_shape):
    """A fused convolution, a recurrent layer that shares its buffer with another, and a fused output."""
    rng = np.random.default_rng(1)
    builder = GraphBuilder((2, 3, 3))
    builder.add_layer("first", "input", Conv(generate_even_weights(rng, 3, 2, 2, 2)), Neuron(60, 1000))
    builder.add_layer("neighbour", "first", Dense(generate_even_weights(rng, 5, 12)), Neuron(60, 1000))
    synapse = Dense(
        generate_even_weights(rng, 35, 12), rng.integers(0, 256, (35, 35)) // 9, rng.integers(0, 4, delay_shape)
    )
    builder.add_layer("recurrent", "first", synapse, Neuron(400, 900, 3000))
    concatenation = builder.add_concat("joined", ["neighbour", "recurrent"])
    builder.add_layer("output", concatenation, Dense(generate_even_weights(rng, 4, 40)), Neuron(60, 1000))
    graph = builder.create_graph(["output"], 3)
    return graph, generate_spikes(rng, graph, 3, 7)


@pytest.mark.parametrize("delay_shape", [(35, 1), (1, 12), (35, 12)])
def test_recurrence_and_delays_cross_resets_and_runs(delay_shape):
    graph, spikes = create_recurrent_case(delay_shape)
    assert_matches_reference(graph, spikes[:, :1], spikes[:, 1:])


def test_a_batch_larger_than_the_workspace_keeps_each_samples_state_and_bias(monkeypatch):
    monkeypatch.setattr("sfod_lava.engines.gpu.engine.MAX_BATCH_SIZE", 2)
    graph, spikes = create_recurrent_case((35, 1))
    bias = {"first": np.random.default_rng(0).integers(-50, 50, (3, 3, 2, 2))}
    assert_matches_reference(graph, spikes[:, :2], spikes[:, 2:4], bias=bias)


def create_current_decay_case():
    rng = np.random.default_rng(0)
    builder = GraphBuilder((2, 4, 4))
    builder.add_layer(
        "output", "input", Conv(generate_even_weights(rng, 3, 2, 3, 3)), Neuron(200, 500, 1000), np.array([5, -5, 9])
    )
    graph = builder.create_graph(["output"], 4)
    return graph, generate_spikes(rng, graph, 2, 4)


def test_a_replaced_bias_lasts_for_one_run():
    graph, spikes = create_current_decay_case()
    engine = create_engine(graph, "gpu")
    for bias in (np.array([90, 0, -90]), np.arange(12).reshape(3, 2, 2) * 10):
        assert_matches_reference(graph, spikes, bias={"output": bias}, engine=engine)
        assert_matches_reference(graph, spikes, engine=engine)


def test_resident_windows_start_from_zero_state_in_stepwise_layers():
    graph, windows = create_current_decay_case()
    expected = create_engine(graph, "reference").run(windows)
    assert 0 < expected.spikes["output"].mean() < 1
    engine = create_engine(graph, "gpu")
    for _ in range(3):
        workspace, counts = engine.run_resident_batch(windows)
        actual = workspace.get_spikes("output").permute(1, 0, 4, 2, 3)
        np.testing.assert_array_equal(actual.cpu(), expected.spikes["output"])
        np.testing.assert_array_equal(counts.movedim(2, 0).cpu(), expected.activity)


def check_compiled_kernels():
    cases = [generate_foreign_case(1, 5), create_current_decay_case()]
    with mock.patch("sfod_lava.engines.gpu.engine.get_gpu_device", lambda: torch.device("cpu")):
        runs = [(create_engine(graph, "gpu"), spikes) for graph, spikes in cases]
    for capability in (80, 90):
        kernels = compile_launches(lambda: [engine.run(spikes) for engine, spikes in runs], capability)
        products = [kernel.asm["ptx"] for kernel in kernels if kernel.name == "add_synaptic_input"]
        assert len(set(products)) == 3  # for 1, 3 and 4 input digits
        for assembly in products:
            assert "s32.s8.s8" in assembly  # a tensor-core product
            assert "cp.async.cg" in assembly  # which copies 16 bytes
        assert len({kernel.hash for kernel in kernels if kernel.name == "update_neurons"}) == len(Dynamics)


def test_the_kernels_compile_to_int8_tensor_core_products():
    run_in_subprocess(check_compiled_kernels)
