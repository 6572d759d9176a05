"""Operation counts and energy, compared with two independent tools: NeuroBench and SANA-FE."""

import numpy as np
import pytest
import torch

from sfod_lava.energy import load_profile
from sfod_lava.energy.estimation import estimate_energy
from sfod_lava.engines import create_engine
from sfod_lava.graph import Conv, GraphBuilder, Neuron
from sfod_lava.graph.geometry import convert_to_convolution, get_ungrouped_weight
from sfod_lava.netx import load
from tests.support.graphs import create_counts, generate_case, generate_even_weights, list_layer_names


def count_neurobench_operations(module, frames):
    benchmarks = pytest.importorskip("neurobench.benchmarks")
    from neurobench.metrics.workload import SynapticOperations
    from neurobench.models import TorchModel

    loader = torch.utils.data.DataLoader([(frame, 0) for frame in frames], len(frames))
    result = benchmarks.Benchmark(
        TorchModel(torch.nn.Sequential(module)), loader, [], [], [[], [SynapticOperations]]
    ).run(quiet=True)
    return {name: round(value * len(frames)) for name, value in result["SynapticOperations"].items()}


def create_convolution(weight, *geometry):
    module = torch.nn.Conv2d(weight.shape[1], len(weight), weight.shape[2:], *geometry, bias=False)
    module.weight.data = torch.tensor(weight.copy()).float()
    return module


@pytest.mark.parametrize("seed", range(6))
def test_accumulates_equal_neurobenchs_effective_operations(seed):
    graph, spikes = generate_case(seed, steps=2)
    result = create_engine(graph).run(spikes, record=["input", *list_layer_names(graph)])
    for layer_index, layer in enumerate(graph.layers, start=1):
        synapse = convert_to_convolution(layer.synapse, graph[layer.source].shape)
        if isinstance(synapse, Conv):  # NeuroBench does not count transposed convolutions
            expected = 0
            for producer, channels in graph.resolve_producers(layer.source):
                weight = get_ungrouped_weight(synapse)[:, channels]
                module = create_convolution(weight, synapse.stride, synapse.padding, synapse.dilation)
                frames = torch.tensor(result.spikes[producer][0]).float()
                expected += count_neurobench_operations(module, frames)["Effective_ACs"]
            assert result.activity.nonzero_accumulates[0, :, layer_index].sum() == expected > 0, layer.name


def test_the_heads_macs_equal_neurobenchs(finished_run):
    network = load(finished_run.network)
    padding = network.head.decoder.kernel_size // 2
    expected = 0
    for level in network.head.levels:
        rates = torch.full((1, *network.graph[level.source].shape), 0.4)
        expected += count_neurobench_operations(create_convolution(level.weight, 1, padding), rates)["Effective_MACs"]
        expected += rates.numel()  # batch norm, which NeuroBench does not count
    assert network.head_macs == expected


def test_loihi1_energy_equals_sana_fes_at_equal_constants():
    """Every neuron has a bias, so SANA-FE updates all of them in every step, as `estimate_energy` assumes."""
    sanafe = pytest.importorskip("sanafe")
    rng = np.random.default_rng(0)
    steps = 16
    builder = GraphBuilder((1, 8, 8))
    biases = rng.choice([1, 11], (2, 8, 8), p=[0.7, 0.3])
    weight = np.abs(generate_even_weights(rng, 4, 2, 3, 3)) // 8 * 2 + 2
    builder.add_layer("driven", "input", Conv(np.zeros((2, 1, 1, 1))), Neuron(10, 4096), biases)
    builder.add_layer("target", "driven", Conv(weight), Neuron(100_000, 0), np.ones(4))
    counts = create_counts(builder.create_graph(["target"], steps), np.zeros((1, steps, 1, 8, 8)))

    architecture = sanafe.load_loihi()
    network = sanafe.Network()
    driven = network.create_neuron_group(
        "driven", 128, soma_hw_name="loihi_lif", model_attributes={"threshold": 10.5, "leak_decay": 0.0}
    )
    target = network.create_neuron_group(
        "target",
        144,
        soma_hw_name="loihi_lif",
        default_synapse_hw_name="loihi_conv_synapse",
        model_attributes={"threshold": 1e5, "bias": 1.0},
    )
    driven.connect_neurons_conv2d(target, {"w": weight.transpose(2, 3, 1, 0).ravel().tolist()}, 8, 8, 2, 3, 3, 4, 1, 1)
    for neuron, bias in zip(driven, biases.ravel().tolist(), strict=True):
        neuron.set_attributes(model_attributes={"bias": float(bias)})
    for core, group in zip(architecture.cores(), (driven, target), strict=False):
        for neuron in group:
            neuron.map_to_core(core)
    chip = sanafe.SpikingChip(architecture)
    chip.load(network)
    thread_count = torch.get_num_threads()
    expected = chip.sim(steps)
    torch.set_num_threads(thread_count)  # SANA-FE lowers the thread count of the OpenMP runtime that torch also uses

    loihi = load_profile("loihi1")
    constants = {"accumulate": 24, "neuron_update": 51.2 + 21.6, "spike": 69.3 + 111}
    overrides = {name: getattr(loihi, name).model_copy(update={"value": value}) for name, value in constants.items()}
    actual = estimate_energy(counts, loihi.model_copy(update=overrides | {"static_power": None}))
    assert expected["spikes"] == counts.accumulates.sum() > 1_000
    assert actual.joules_per_window == pytest.approx(expected["energy"]["total"], rel=0.01, abs=0)
