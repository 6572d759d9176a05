"""Saving and loading NetX files, and their compatibility with lava-dl's loader."""

import h5py
import numpy as np
import pytest

from sfod_lava import netx
from sfod_lava.engines import create_engine
from sfod_lava.errors import InputError
from sfod_lava.graph import Conv, Dense, GraphBuilder, Neuron
from sfod_lava.runtime import stock_trial
from sfod_lava.runtime.recording import create_source, record_port
from sfod_lava.runtime.supervisor import run_to_end
from tests.support.graphs import (
    calibrate_biases,
    create_classifier,
    generate_case,
    generate_even_weights,
    generate_spikes,
    list_layer_names,
)


def load_with_lava_dl(path, **options):
    from lava.lib.dl.netx import hdf5

    return hdf5.Network(str(path), **options)


@pytest.mark.parametrize("seed", range(12))
def test_save_and_load_preserve_the_network(seed, tmp_path):
    graph, spikes = generate_case(seed, extended=True, layers=7)
    network = create_classifier(graph)
    netx.save(network, tmp_path / "a.net")
    loaded = netx.load(tmp_path / "a.net")
    assert (loaded.encoder, loaded.classes, loaded.graph.period) == (network.encoder, network.classes, graph.period)
    actual = create_engine(loaded.graph).run(spikes, record=list_layer_names(graph))
    expected = create_engine(network.graph).run(spikes, record=list_layer_names(graph))
    np.testing.assert_equal(actual.spikes, expected.spikes)
    np.testing.assert_array_equal(actual.activity, expected.activity)


def build_chain(rng, dense):
    builder = GraphBuilder((2, 9, 12))
    builder.add_layer("a", "input", Conv(generate_even_weights(rng, 4, 2, 3, 2), (1, 2), (1, 0)), Neuron(300, 1800))
    node = builder.add_max_pool("pool", "a", (3, 3), (2, 2), (1, 1))
    synapse = Conv(generate_even_weights(rng, 3, 4, 1, 1))
    bias = rng.integers(-50, 50, builder.get_shape(node)[1:]) * np.ones((3, 1, 1))
    node = builder.add_layer("b", node, synapse, Neuron(200, 900, 3000), bias)
    if dense:
        delay = rng.integers(0, 4, (1, 45))
        builder.add_layer("c", node, Dense(generate_even_weights(rng, 9, 45), delay=delay), Neuron(300, 2000))
        node = builder.add_layer(
            "d", "c", Dense(generate_even_weights(rng, 5, 9), generate_even_weights(rng, 5, 5)), Neuron(100, 2000)
        )
    graph = builder.create_graph([node], 5)
    return calibrate_biases(graph, generate_spikes(rng, graph, 3, 5, rate=0.1))


@pytest.mark.parametrize("dense", [False, True])
def test_lava_dl_loader_gives_the_same_spikes_for_a_chain(dense, tmp_path):
    rng = np.random.default_rng(1)
    graph = build_chain(rng, dense)
    netx.save(create_classifier(graph), tmp_path / "chain.net")
    test_vector = stock_trial(graph, generate_spikes(rng, graph, 4, 5, rate=0.1))
    lava_network = load_with_lava_dl(tmp_path / "chain.net", reset_interval=8, reset_offset=1)
    create_source(np.moveaxis(test_vector.inputs, -1, 0)).out.connect(lava_network.inp)
    frames = record_port(lava_network.out, test_vector.steps)
    run_to_end(lava_network, test_vector.steps)
    assert 0.05 < frames.mean() < 0.9
    np.testing.assert_array_equal(np.moveaxis(frames, 0, -1).reshape(test_vector.expected.shape), test_vector.expected)


@pytest.mark.parametrize("topology", ["concat", "sum", "parallel branch", "early output"])
def test_lava_dl_loader_raises_for_a_branched_network(topology, tmp_path):
    rng = np.random.default_rng(0)
    builder = GraphBuilder((2, 4, 4))
    source = builder.add_layer("a", "input", Conv(generate_even_weights(rng, 2, 2, 1, 1)), Neuron(9, 9))
    if topology == "concat":
        source = builder.add_concat("merged", ["input", "a"])
    elif topology == "sum":
        source = builder.add_sum("merged", ["input", "a"])
    elif topology == "parallel branch":
        source = "input"
    builder.add_layer(
        "b", source, Conv(generate_even_weights(rng, 2, builder.get_shape(source)[0], 1, 1)), Neuron(9, 9)
    )
    netx.save(
        create_classifier(builder.create_graph(["a" if topology == "early output" else "b"], 5)),
        tmp_path / "branched.net",
    )
    with pytest.raises(NotImplementedError):
        load_with_lava_dl(tmp_path / "branched.net")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("sfod_lava/version", 99, "upgrade"),
        ("layer/1/neuron/vDecay", 5000, "layer 'a': voltage decay 5000"),
        ("layer/1/weight", np.arange(48).reshape(4, 2, 3, 2) * 9 - 200, "8 bits"),
        ("layer/1/weight", np.full((4, 2, 3, 2), 0.5), "weight must contain integers .* got 0.5"),
        ("layer/1/stride", (1, 1), "give shape"),
        ("layer/1/type", np.array(["lstm"], "S10"), "unknown type"),
        ("layer/2/bias", None, "damaged"),
        ("sfod_lava", None, "lost its sfod_lava group"),
    ],
)
def test_corrupted_file_is_rejected_with_the_cause(key, value, message, tmp_path):
    path = tmp_path / "corrupted.net"
    netx.save(create_classifier(build_chain(np.random.default_rng(0), dense=False)), path)
    with h5py.File(path, "r+") as file:
        del file["sfod_lava/checksum"]
        del file[key]
        if value is not None:
            file[key] = value
    with pytest.raises(InputError, match=rf"corrupted\.net.*{message}"):
        netx.load(path)


def test_flipped_bit_in_a_weight_is_detected(tmp_path):
    graph = build_chain(np.random.default_rng(0), dense=False)
    path = tmp_path / "a.net"
    netx.save(create_classifier(graph), path)
    data = bytearray(path.read_bytes())
    with h5py.File(path) as file:
        chunk = file["layer/1/weight"].id.get_chunk_info(0)
    data[chunk.byte_offset + chunk.size // 2] ^= 2
    path.write_bytes(data)
    with pytest.raises(InputError, match="damaged"):
        netx.load(path)
