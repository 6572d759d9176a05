"""Time third-party NetX files on `cpu` and in unmodified lava-dl, and check that every layer's output is equal."""

import argparse
import os
import statistics
import time
from pathlib import Path

import h5py
import numpy as np

from sfod_lava import netx
from sfod_lava.compiler.schedule import compute_depths
from sfod_lava.engines import create_engine
from sfod_lava.events.frames import apply_transform
from sfod_lava.runtime import to_port_order
from sfod_lava.runtime.processes.io import Sink
from sfod_lava.runtime.recording import create_source
from sfod_lava.runtime.shared import allocate_shared_array
from sfod_lava.runtime.supervisor import run_to_end

from lava.lib.dl.netx.hdf5 import Network  # isort: skip

LAVA_DL_EXAMPLES = (
    "tiny.net",
    "gts/pilotnet_lif/network.net",
    "gts/pilotnet_sdnn/network.net",
    "mnist.net",
    "gts/ntidigits/ntidigits.net",
)
TIMED_STEPS = 64  # at least, for `cpu`


def generate_input(network, steps):
    """Return (steps, C, H, W) noise. It changes at every step, so a sigma-delta network has no sparsity to exploit."""
    rng = np.random.default_rng(0)
    shape = (steps, *network.graph.input.shape)
    if transform := network.io_config.transform:
        return apply_transform(rng.random(shape), transform)
    return (rng.random(shape) < 0.1).astype(np.uint8)


def run_stock_loader(path, network, frames):
    """Return each layer's output, including latency, and the median seconds per step once all layers are active."""
    with h5py.File(path) as file:
        layer_count = len(file["layer"]) - bool(network.io_config.average)  # it raises on an average
    stock = Network(str(path), num_layers=layer_count)
    steps = len(frames)
    first = stock.layers[0]
    source = create_source(to_port_order(frames).reshape(steps, *stock.inp.shape))
    source.out.connect(stock.inp if hasattr(first, "synapse") else first.neuron.a_in)
    recorded = [allocate_shared_array((steps, *layer.shape), np.int32) for layer in stock.layers]
    end_times = allocate_shared_array((steps,), float)
    for layer, buffer in zip(stock.layers, recorded, strict=True):

        def record_frame(step, frame, buffer=buffer):
            buffer[step] = frame
            end_times[step] = time.time()

        Sink(layer.neuron.s_out, record_frame)
    run_to_end(source, steps, "stock")
    return recorded, float(np.median(np.diff(end_times)[len(recorded) - 2 :]))


def compare_network(path, steps):
    network = netx.load(path)
    graph = network.graph
    depth = compute_depths(network.graph)
    is_convolutional = any(layer.synapse.weight[0, 0].size > 1 for layer in graph.layers)
    steps = max(depth.values()) + (steps or (6 if is_convolutional else 200))
    frames = generate_input(network, max(steps, TIMED_STEPS))
    engine = create_engine(graph)
    stock_outputs, stock_seconds = run_stock_loader(path, network, frames[:steps])
    outputs = engine.run(frames[None, :steps], record=[layer.name for layer in graph.layers]).spikes
    mismatch_count = 0
    silent_layers = []
    for layer, stock in zip(graph.layers, stock_outputs, strict=True):
        expected = stock[depth[layer.name] :]
        mismatch_count += np.count_nonzero(
            to_port_order(outputs[layer.name][0, : len(expected)]).reshape(expected.shape) != expected
        )
        silent_layers += [layer.name] * (not expected.any())
    times = []
    state = engine.initial_state()
    for _ in range(3):
        started = time.perf_counter()
        state = engine.run(frames[None], state).state
        times.append((time.perf_counter() - started) / len(frames))
    seconds = statistics.median(times)
    print(
        f"{'/'.join(path.parts[-2:])}: {1e3 * seconds:.3g} ms a step, stock {1e3 * stock_seconds:.4g} ms, "
        f"{stock_seconds / seconds:.0f} times; {mismatch_count} differ; silent: {silent_layers}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: those that lava-dl ships")
    parser.add_argument("--steps", type=int, help="to compare in the last layer")
    arguments = parser.parse_args()
    examples_directory = os.environ.get("SFOD_LAVA_NETX_EXAMPLES", "")
    if not (arguments.files or examples_directory):
        parser.error("name NetX files, or source scripts/environment.sh and scripts/netx-examples.sh for lava-dl's")
    for file in arguments.files or [Path(examples_directory, name) for name in LAVA_DL_EXAMPLES]:
        compare_network(file, arguments.steps)
