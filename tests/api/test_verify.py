"""`verify` locates the difference differing spike, and does not pass on silent layers."""

import dataclasses

import numpy as np
import pytest

from sfod_lava import api, netx
from sfod_lava.engines import create_engine
from sfod_lava.runtime import recording
from tests.support.graphs import create_classifier, generate_case, generate_spikes


def inject_weight_fault(graph, name):
    """Return `graph` with the smallest weight of the layer `name` set to the maximum."""
    layer = graph[name]
    weight = layer.synapse.weight.copy()
    weight.flat[weight.argmin()] = 254
    return graph.replace_layer(dataclasses.replace(layer, synapse=dataclasses.replace(layer.synapse, weight=weight)))


def test_one_changed_weight_is_detected_at_its_first_spike(finished_run, scenes, tmp_path, command):
    network = netx.load(finished_run.network)
    name = "pyramid.stage1.residual2"
    changed = dataclasses.replace(network, graph=inject_weight_fault(network.graph, name))
    netx.save(changed, tmp_path / "changed.net")
    status, result = command("verify", tmp_path / "changed.net", scenes, "--model", finished_run.network.parent)
    difference = result["first_difference"]
    weight = network.graph[name].synapse.weight
    assert status == 1
    assert result["mismatches"] > 0
    assert (difference["against"], difference["layer"], difference["cpu_fired"]) == ("model", name, True)
    assert difference["neuron"][0] == np.unravel_index(weight.argmin(), weight.shape)[0]


def generate_classifier(seed, **options):
    network = create_classifier(generate_case(seed, **options)[0])
    return network, generate_spikes(np.random.default_rng(seed), network.graph, 3, network.graph.steps)


@pytest.mark.parametrize("layer_by_layer", [False, True])
def test_a_fault_in_the_stock_process_graph_is_located(layer_by_layer, monkeypatch):
    network, windows = generate_classifier(1)
    corrupted = inject_weight_fault(network.graph, "last")
    add_layer = recording.StockProcessGraph.add_layer

    def add_corrupted_layer(self, layer, *arguments):
        return add_layer(self, corrupted["last"] if layer.name == "last" else layer, *arguments)

    monkeypatch.setattr(recording.StockProcessGraph, "add_layer", add_corrupted_layer)
    difference = api.verify(network, windows, layer_by_layer=layer_by_layer).first_difference
    expected_spikes = create_engine(network.graph).run(windows).spikes["last"]
    corrupted_spikes = create_engine(corrupted).run(windows).spikes["last"]
    assert (difference.against, difference.layer) == ("stock", "last")
    assert [difference.window, difference.step, *difference.neuron] == np.argwhere(expected_spikes != corrupted_spikes)[
        0
    ].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_layer_by_layer_passes_without_a_reset(seed):
    network, windows = generate_classifier(seed, extended=True)
    network = dataclasses.replace(network, graph=dataclasses.replace(network.graph, period=None))
    result = api.verify(network, windows, layer_by_layer=True)
    assert result.passed
    assert result.silent_layers == ()


def test_a_network_without_spikes_does_not_pass():
    network, windows = generate_classifier(2, layers=1)
    graph = network.graph
    for layer in graph.layers:
        graph = graph.replace_layer(dataclasses.replace(layer, bias=0 * layer.bias))
    result = api.verify(dataclasses.replace(network, graph=graph), 0 * windows)
    assert result.mismatches == 0
    assert not result.passed
    assert len(result.silent_layers) == len(graph.layers)
