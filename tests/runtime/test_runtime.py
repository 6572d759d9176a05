import numpy as np
import pytest

from sfod_lava.compiler.structure import compute_structure
from sfod_lava.engines import create_engine
from sfod_lava.graph import Conv, Dense, GraphBuilder, Neuron
from sfod_lava.graph.nodes import RELAY
from sfod_lava.runtime import SpikingNetwork, run_config, stock_trial
from sfod_lava.runtime.recording import create_source, record_network, record_port
from sfod_lava.runtime.supervisor import run_to_end
from tests.support.graphs import (
    calibrate_biases,
    generate_case,
    generate_even_weights,
    generate_spikes,
    list_layer_names,
)
from tests.support.lava_stream import run_stream


def assert_stock_agrees(graph, spikes):
    expected = create_engine(graph).run(spikes, record=list_layer_names(graph)).spikes
    for name, actual in record_network(graph, spikes[0]).items():
        assert 0 < actual.mean() < 1, f"{name} is silent or saturated"
        np.testing.assert_array_equal(actual, expected[name][0], err_msg=name)


@pytest.mark.parametrize("seed", range(24))
def test_stock_lava_matches_cpu_on_random_graphs(seed):
    assert_stock_agrees(*generate_case(seed, extended=seed % 2))


@pytest.mark.parametrize("full_period", [False, True])
def test_a_deep_network_keeps_the_order_of_prefetched_windows(full_period):
    rng = np.random.default_rng(0)
    builder = GraphBuilder((2, 3, 2))
    last = "input"
    for index in range(20):
        last = builder.add_layer(f"relay{index}", last, Conv(2 * np.eye(2, dtype=int)[..., None, None]), RELAY)
    graph = builder.create_graph([last], 3, 4)
    windows = generate_spikes(rng, graph, 6, 3).astype(np.uint8)
    windows[2] = 0
    results = list(run_stream(graph, list(windows), "cpu", full_period))
    np.testing.assert_array_equal([result.spikes[last] for result in results], windows)
    assert [result.activity[0, :, -1].sum() for result in results] == windows.sum((1, 2, 3, 4)).tolist()


def test_a_branch_can_be_delayed_by_more_than_max_delay():
    rng = np.random.default_rng(0)
    builder = GraphBuilder((2, 3, 2))
    last = "input"
    for index in range(66):
        last = builder.add_layer(f"chain{index}", last, Conv(2 * np.eye(2)[::-1, :, None, None]), RELAY)
    merged = builder.add_concat("merged", ["input", last])
    graph = builder.create_graph(
        [builder.add_layer("out", merged, Conv(generate_even_weights(rng, 3, 4, 1, 1)), Neuron(50, 900))], 5
    )
    spikes = generate_spikes(rng, graph, 1, 16)
    assert compute_structure(graph).layers[0].relay_hops == (62, 4)
    assert_stock_agrees(calibrate_biases(graph, spikes), spikes)


def test_stock_lava_matches_cpu_at_width_304_and_384_channels():
    rng = np.random.default_rng(0)
    builder = GraphBuilder((1, 2, 304))
    builder.add_layer(
        "wide", "input", Conv(generate_even_weights(rng, 384, 1, 3, 3), (2, 2), (1, 1)), Neuron(200, 2048)
    )
    builder.add_max_pool("pool", "wide", (1, 2), (1, 2))
    builder.add_layer("out", "pool", Conv(generate_even_weights(rng, 2, 384, 1, 1)), Neuron(200, 2048))
    graph = builder.create_graph(["out"], 3)
    spikes = generate_spikes(rng, graph, 1, 4)
    assert_stock_agrees(calibrate_biases(graph, spikes), spikes)


@pytest.mark.parametrize("current_decay", [4096, 300])
def test_stock_lava_matches_cpu_where_the_current_wraps_and_the_voltage_saturates(current_decay):
    """512 inputs of weight 256 are exactly 2^23, so these steps give sums at, near and far beyond the limits."""
    builder = GraphBuilder((1700, 1, 1))
    weight = np.array([-256, 254, 128, -128])[:, None].repeat(1700, 1)
    weight[:, 0] = [-2, 2, 2, -2]
    builder.add_layer("out", "input", Dense(weight), Neuron(131_000, 3, current_decay), np.array([0, 0, 0, 4095]))
    graph = builder.create_graph(["out"], 32, reset=False)
    active_input_counts = [511, 511, 512, 513, 516, 517, 1024, 1025, 1023, 1699, 400, 400, 400, 1030, 1030, 0] * 2
    spikes = np.zeros((1, 32, 1700, 1, 1), np.uint8)
    for step, count in enumerate(active_input_counts):
        spikes[0, step, (step < 16) : count + 1] = 1
    engine = create_engine(graph)
    voltages = [engine.run(spikes[:, :end], engine.initial_state()).state.layers["out"].voltage for end in range(1, 33)]
    assert np.min(voltages) == 1 - 2**23
    assert_stock_agrees(graph, spikes)


def generate_windows(graph, seed, window_count=3):
    return generate_spikes(np.random.default_rng(seed), graph, window_count, graph.steps)


@pytest.mark.parametrize("seed", range(6))
def test_every_process_model_reproduces_the_test_vector(seed):
    graph, _ = generate_case(200 + seed, layers=1 + seed, extended=seed % 2)
    vector = stock_trial(graph, generate_windows(graph, seed))
    assert vector.expected.any()
    for backend, process in [
        ("cpu", vector.process),
        ("stock", SpikingNetwork(graph)),
        ("cpu", SpikingNetwork(graph, full_period=True)),
    ]:
        create_source(np.moveaxis(vector.inputs, -1, 0)).out.connect(process.inp)
        frames = record_port(process.out, vector.steps)
        run_to_end(process, vector.steps, backend)
        np.testing.assert_array_equal(np.moveaxis(frames, 0, -1), vector.expected)


@pytest.mark.parametrize("seed", range(4))
def test_streams_agree_in_spikes_and_counts(seed):
    graph, _ = generate_case(300 + seed, layers=1 + 2 * seed, extended=seed == 3)
    windows = generate_windows(graph, seed, window_count=7)
    stock, full, active = (
        list(run_stream(graph, windows, *mode)) for mode in [("stock", True), ("cpu", True), ("cpu", False)]
    )
    assert len(stock) == 7
    assert any(window.spikes["last"].any() for window in stock)
    for expected, *results in zip(stock, full, active, strict=True):
        np.testing.assert_array_equal(results[0].activity, expected.activity)
        np.testing.assert_array_equal(results[1].activity[:, 0], expected.activity[:, 0])
        for result in results:
            np.testing.assert_equal(result.spikes, expected.spikes)


@pytest.mark.parametrize("config", ["run_config", "Loihi2SimCfg"])
def test_the_process_connects_to_lavas_ring_buffers(config):
    from lava.magma.core.run_conditions import RunSteps
    from lava.magma.core.run_configs import Loihi2SimCfg
    from lava.proc.io import sink, source

    graph, _ = generate_case(400)
    vector = stock_trial(graph, generate_windows(graph, 0))
    for network in (vector.process, SpikingNetwork(graph, full_period=True)):
        spikes_in = source.RingBuffer(data=vector.inputs)
        spikes_out = sink.RingBuffer(shape=network.out.shape, buffer=vector.steps)
        spikes_in.s_out.connect(network.inp)
        network.out.connect(spikes_out.a_in)
        network.run(
            RunSteps(vector.steps), run_config() if config == "run_config" else Loihi2SimCfg(select_tag="fixed_pt")
        )
        received = spikes_out.data.get()
        network.stop()
        assert received.any()
        np.testing.assert_array_equal(received, vector.expected)
