"""How closely networks agree across tools: with SLAYER, and through NIR with snnTorch and SpikingJelly."""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import nir
import numpy as np
import torch

from sfod_lava import api, netx
from sfod_lava.datasets.samples import DataSet, VoxelCubes
from sfod_lava.engines import create_engine
from sfod_lava.events.frames import open_frames
from sfod_lava.events.generated import generate_windows
from sfod_lava.exchange.to_nir import export_nir_graph
from sfod_lava.graph.network import Encoder

sys.path.append(str(Path(__file__).parent.parent))
STEPS = 60


def measure_slayer_error(neuron_type, norm_class, has_real_input, seed, directory):
    """Return the absolute error and the reference's magnitude, for the first convolution and for the last layer."""
    from tests.support.slayers import export_slayer_blocks, generate_blocks

    blocks = generate_blocks(seed, neuron_type, norm_class)
    inputs = torch.rand(1, 2, 8, 5, STEPS)
    if neuron_type == "cuba" and not has_real_input:
        inputs = (inputs < 0.4).float()
    with torch.no_grad():
        for _ in range(8 if norm_class else 0):  # set batch norm's running statistics
            blocks(inputs)
    slayer_outputs = export_slayer_blocks(blocks, directory / "a.net", inputs)
    frames = open_frames(netx.load(directory / "a.net"), inputs.numpy())
    graph = frames.network.graph
    layer_names = [layer.name for layer in graph.layers]
    outputs = create_engine(graph).run(np.concatenate(frames[:])[None], record=layer_names).spikes
    initial_outputs, _ = create_engine(graph).run_startup_steps(record=list(outputs))
    first_convolution = next(name for name in outputs if "conv" in name and "convT" not in name)
    errors = []
    for name in (first_convolution, graph.outputs[0]):
        expected, latency = slayer_outputs[int(name.partition(".")[0])]
        expected = expected[latency:]
        actual = outputs[name][0, : STEPS - latency]
        if neuron_type != "cuba":  # sigma-delta neurons send differences, so compare their running sums
            actual = (initial_outputs[name][0].sum(0) + actual.cumsum(0)) / 4096
            expected = expected.cumsum(0)
        errors.append((np.abs(actual - expected).sum(), np.abs(expected).sum()))
    return errors


def compare_with_slayer(_, directory):
    """Print the relative error of `cpu` against SLAYER, over seeded chains that SLAYER exported."""
    from tests.support.slayers import slayer

    norms = {
        "none": None,
        "mean-only": slayer.neuron.norm.MeanOnlyBatchNorm,
        "scaled": slayer.neuron.norm.WgtScaleBatchNorm,
    }
    cases = [(neuron_type, norm, False) for neuron_type in ("cuba", "sigma-delta") for norm in norms]
    for neuron_type, norm, has_real_input in [*cases, ("cuba", "none", True)]:
        seeds = range(1, 6, 2) if has_real_input else range(6)  # odd seeds have an input block
        errors = [measure_slayer_error(neuron_type, norms[norm], has_real_input, seed, directory) for seed in seeds]
        first_error, last_error = np.divide(*np.sum(errors, 0).T)
        case = f"{neuron_type}, batch norm {norm}{', real input' * has_real_input}"
        print(f"{case}: first convolution {first_error:.2%}, last layer {last_error:.2%}")


def compare_nir_export(arguments, _):
    """Export a network to NIR without metadata, and compare snnTorch's and SpikingJelly's spikes with `cpu`'s."""
    from snntorch.import_nir import import_from_nir as in_snntorch
    from spikingjelly.activation_based.nir_exchange import import_from_nir as in_spikingjelly

    network = netx.load(arguments.path)
    graph = replace(network.graph, outputs=network.graph.outputs[-1:])
    windows = generate_windows(network.encoder, 16)
    (expected,) = create_engine(graph).run(windows).spikes.values()
    for name, importer in (("snnTorch", in_snntorch), ("SpikingJelly", in_spikingjelly)):
        (exported := export_nir_graph(graph)).metadata = {}
        module = importer(exported)
        state = None
        steps = []
        with torch.no_grad():
            for frames in torch.from_numpy(windows).float().unbind(1):
                spikes, state = module(frames, state)
                steps.append(spikes.numpy())
        is_equal = np.stack(steps, 1) == expected
        print(
            f"{name}: {is_equal.mean():.2%} of the last layer's steps agree, at firing rate {expected.mean():.1%}; "
            f"{is_equal.all((1, 2, 3, 4)).sum()} of 16 windows in full"
        )


def compare_nir_import(arguments, directory):
    """Train an N-MNIST classifier in SpikingJelly, import it through NIR, and print its accuracy in both."""
    from spikingjelly.activation_based import functional, layer, neuron, surrogate
    from spikingjelly.activation_based.nir_exchange import export_to_nir

    data = DataSet(arguments.path)
    encoder = Encoder(width=34, height=34, window_us=300_000, steps=8, micro_bins=1)
    (train, labels), (test, test_labels) = (
        (
            torch.from_numpy(VoxelCubes(samples)[:]).float().movedim(1, 0),
            torch.tensor([sample.label for sample in samples]),
        )
        for samples in (data.list_samples(split, encoder, data.classes) for split in ("train", "test"))
    )
    torch.manual_seed(0)

    def create_neuron():
        return neuron.LIFNode(2.0, decay_input=False, surrogate_function=surrogate.ATan())

    model = torch.nn.Sequential(
        layer.Conv2d(2, 8, 5, 2),
        create_neuron(),
        layer.AvgPool2d(2),
        layer.Conv2d(8, 16, 3),
        create_neuron(),
        layer.Flatten(),
        layer.Linear(400, 10),
        create_neuron(),
    )
    functional.set_step_mode(model, "m")
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for batch in torch.cat([torch.randperm(len(labels)) for _ in range(8)]).split(25):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(train[:, batch]).mean(0), torch.eye(10)[labels[batch]]).backward()
        optimizer.step()
        functional.reset_net(model)
    with torch.no_grad():
        expected = model.eval()(test).sum(0).argmax(1).numpy()
    functional.reset_net(model)
    nir.write(directory / "a.nir", export_to_nir(model, test[:, :1]))
    network = api.export(directory / "a.nir", directory / "a.net").replace_reset_interval(encoder.steps)
    (spikes,) = create_engine(network.graph).run(test.movedim(0, 1).numpy()).spikes.values()
    actual = spikes.sum((1, 3, 4)).argmax(1)
    print(*network.io_config.notes, network.io_config.agreement, sep="\n")
    print(
        f"SpikingJelly {np.mean(expected == test_labels.numpy()):.1%}, "
        f"sfod-lava {np.mean(actual == test_labels.numpy()):.1%}, "
        f"of {len(actual)}; {np.sum(actual != expected)} predictions differ"
    )


COMPARISONS = {"slayer": compare_with_slayer, "outward": compare_nir_export, "inward": compare_nir_import}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("direction", choices=COMPARISONS)
    parser.add_argument("path", nargs="?", help="a NetX file for outward, and N-MNIST's directory for inward")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        COMPARISONS[arguments.direction](arguments, Path(scratch))
