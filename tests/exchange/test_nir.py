"""Export to NIR, round trips, and the import of standard NIR nodes."""

from dataclasses import replace

import nir
import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.engines import create_engine
from sfod_lava.errors import GraphError, InputError
from sfod_lava.events.generated import generate_windows
from sfod_lava.exchange.from_nir import import_nir_graph
from sfod_lava.exchange.to_nir import export_nir_graph
from sfod_lava.graph import Dense, GraphBuilder, Neuron
from sfod_lava.graph.nodes import NO_THRESHOLD
from tests.support.graphs import generate_case, generate_even_weights, generate_foreign_case, list_layer_names


def record_layer_spikes(graph, inputs):
    layer_spikes = create_engine(graph, "reference").run(inputs, record=list_layer_names(graph)).spikes
    return {name.replace(".", "_"): spikes for name, spikes in layer_spikes.items()}


@pytest.mark.parametrize("seed", [0, 2, 4, 5, 9, 11])
def test_random_graphs_give_the_same_spikes_after_a_round_trip(seed):
    graph, inputs = generate_case(seed, steps=10)
    imported = import_nir_graph(export_nir_graph(graph))
    assert not imported.io_config.notes
    np.testing.assert_equal(record_layer_spikes(imported.graph, inputs), record_layer_spikes(graph, inputs))


def test_a_round_trip_preserves_current_decay_recurrence_delays_and_a_voltage_output():
    rng = np.random.default_rng(0)
    builder = GraphBuilder((6, 1, 1))
    synapse = Dense(generate_even_weights(rng, 5, 6), generate_even_weights(rng, 5, 5), rng.integers(0, 4, (5, 1)))
    builder.add_layer("a", "input", synapse, Neuron(90, (0, 9, 500, 2000, 4096), 1500), rng.integers(0, 40, 5))
    builder.add_layer("b", "a", Dense(generate_even_weights(rng, 2, 5)), Neuron(NO_THRESHOLD, 300))
    graph = builder.create_graph(["a", "b"], 8)
    inputs = rng.random((1, 40, 6, 1, 1)) < 0.4
    imported = import_nir_graph(export_nir_graph(graph)).graph
    assert record_layer_spikes(graph, inputs)["a"].any()
    assert imported.period == 8
    np.testing.assert_equal(record_layer_spikes(imported, inputs), record_layer_spikes(graph, inputs))
    assert imported["b"].neuron == graph["b"].neuron
    assert (imported["b"].synapse.weight == graph["b"].synapse.weight).all()


def test_a_layer_without_a_nir_equivalent_is_rejected_by_name():
    for graph, message in (
        (generate_foreign_case(1)[0], "'first': it has sigma-delta"),
        (generate_case(1)[0], "upsamples a vector"),
    ):
        with pytest.raises(GraphError, match=message):
            export_nir_graph(graph)


def test_a_detector_round_trips_through_a_file_of_standard_nodes(finished_run, tmp_path, command):
    assert command("export", finished_run.network, "-o", tmp_path / "a.nir")[0] == 0
    stored = nir.read(tmp_path / "a.nir")
    network = netx.load(finished_run.network)
    assert {type(node).__name__ for node in stored.nodes.values()} == {"Input", "Conv2d", "LIF", "Output"}
    assert set(stored.metadata) == {"dt", "steps", "period"}
    assert not any(node.metadata for node in stored.nodes.values())
    assert command("export", tmp_path / "a.nir", "-o", tmp_path / "a.net")[1]["notes"] == []
    inputs = generate_windows(network.encoder, 1)
    imported = netx.load(tmp_path / "a.net")
    expected = record_layer_spikes(network.graph, inputs)
    np.testing.assert_equal(record_layer_spikes(imported.graph, inputs), expected)
    assert all(spikes.any() for spikes in expected.values())


def test_snntorch_runs_a_branched_network_without_its_metadata(finished_run):
    pytest.importorskip("nirtorch")
    importer = pytest.importorskip("snntorch.import_nir")
    network = netx.load(finished_run.network)
    graph = replace(network.graph, outputs=network.graph.outputs[-1:])  # nirtorch hangs with several outputs
    exported = export_nir_graph(graph)
    inputs = generate_windows(network.encoder, 1)
    exported.metadata = {}
    module = importer.import_from_nir(exported)
    state = None
    steps = []
    with torch.no_grad():
        for frame in torch.from_numpy(inputs[0]).float():
            outputs, state = module(frame[None], state)
            steps.append(outputs)
    (expected,) = create_engine(graph).run(inputs).spikes.values()
    # Step 0 is exact: the two differ only in Lava's rounding of the decay.
    actual = np.concatenate(steps)
    assert expected[0, 0].any()
    assert (actual[0] == expected[0, 0]).all()
    assert np.mean(actual == expected[0]) > 0.9


def create_lif(shape, tau=2e-4, r=2.0, threshold=1.0):
    return nir.LIF(*(np.full(shape, value, float) for value in (tau, r, 0, threshold)))


def test_pooling_before_a_convolution_and_a_matrix_is_folded_in_and_the_rounding_is_reported():
    rng = np.random.default_rng(0)
    kernel = rng.normal(0, 0.6, (3, 2, 3, 3))
    matrix = rng.normal(0.1, 0.8, (5, 12))
    bias = rng.normal(0, 0.1, 3)
    pool = [np.array([2, 2])] * 2 + [np.array([0, 0])]
    nodes = [
        nir.Input(np.array([2, 10, 10])),
        nir.AvgPool2d(*pool),
        nir.Conv2d((5, 5), kernel, 1, 1, 1, 1, bias),
        create_lif((3, 5, 5)),
    ]
    nodes += [nir.SumPool2d(*pool), nir.Flatten({"input": np.array([3, 2, 2])}, 0), nir.Linear(matrix), create_lif(5)]
    network = import_nir_graph(nir.NIRGraph.from_list(*nodes))
    inputs = torch.from_numpy(rng.random((40, 2, 10, 10)) < 0.5).double()

    def simulate_lif(currents):
        voltage = torch.zeros_like(currents[0])
        spikes = []
        for current in currents:
            voltage = voltage * (voltage <= 1) / 2 + current
            spikes.append((voltage > 1).double())
        return torch.stack(spikes)

    functional = torch.nn.functional
    hidden = simulate_lif(
        functional.conv2d(functional.avg_pool2d(inputs, 2), torch.tensor(kernel), torch.tensor(bias), padding=1)
    )
    expected = simulate_lif(4 * functional.avg_pool2d(hidden, 2).flatten(1) @ torch.tensor(matrix).T).numpy()
    (actual,) = create_engine(network.graph).run(inputs.numpy()[None]).spikes.values()
    assert 0.1 < expected.mean() < 0.9
    assert np.mean(actual[0, :, :, 0, 0] != expected) < 0.05
    assert len(network.io_config.notes) == 2
    assert all("rounding moved its weights by 0." in note for note in network.io_config.notes)
    assert network.io_config.agreement.worst_layer > 0.98


def test_dt_is_required_if_it_cannot_be_inferred(tmp_path):
    nir.write(
        tmp_path / "a.nir", nir.NIRGraph.from_list(nir.Linear(np.full((2, 3), 0.7)), create_lif(2, tau=4e-3, r=1))
    )
    with pytest.raises(InputError, match="--dt"):
        api.export(tmp_path / "a.nir", tmp_path / "a.net")
    assert api.export(tmp_path / "a.nir", tmp_path / "a.net", dt=1e-3).graph.layers[0].neuron.voltage_decay == 1024
    with pytest.raises(InputError, match="--overwrite"):
        api.export(tmp_path / "a.net", tmp_path / "a.nir")


def test_at_threshold_fires_on_equality_and_is_suggested_in_a_note():
    graph = nir.NIRGraph.from_list(nir.Linear(np.eye(2)), create_lif(2, tau=np.inf, r=np.inf))
    ones = np.ones((1, 8, 2, 1, 1))
    strict_network = import_nir_graph(graph)
    inclusive_network = import_nir_graph(graph, at_threshold=True)
    assert [
        record_layer_spikes(network.graph, ones)["lif"].sum() for network in (strict_network, inclusive_network)
    ] == [8, 16]
    assert "--at-threshold" in strict_network.io_config.notes[0]


def test_a_padded_kernel_does_not_read_the_rows_that_pooling_drops():
    pool = nir.SumPool2d(*(np.array([value] * 2) for value in (2, 2, 0)))
    kernel = np.full((1, 1, 3, 3), 1.5)
    network = import_nir_graph(
        nir.NIRGraph.from_list(
            nir.Input(np.array([1, 5, 5])),
            pool,
            nir.Conv2d((2, 2), kernel, 1, 1, 1, 1, np.zeros(1)),
            create_lif((1, 2, 2)),
        )
    )
    inputs = np.zeros((1, 2, 1, 5, 5))
    inputs[0, 0, 0, 4] = 1
    inputs[0, 1, 0, 3] = 1
    assert record_layer_spikes(network.graph, inputs)["lif"].sum((0, 2, 3, 4)).tolist() == [0, 4]


def test_an_unknown_node_is_rejected_by_name():
    with pytest.raises(GraphError, match="'conv1d' is a Conv1d"):
        import_nir_graph(
            nir.NIRGraph.from_list(nir.Conv1d(4, np.ones((1, 1, 1)), 1, 0, 1, 1, np.zeros(1)), create_lif((1, 4)))
        )
