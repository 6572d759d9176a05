"""A test vector for checking the stock process graph on a chip."""

from dataclasses import dataclass

import numpy as np

from sfod_lava.engines import create_engine
from sfod_lava.engines.engine import concatenate_windows
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array
from sfod_lava.runtime.ports import pack_output_frames, to_port_order
from sfod_lava.runtime.processes.spiking_network import StockNetwork


@dataclass(frozen=True)
class StockTestVector:
    """An uncompiled process and its test vector: `inputs` on `process.inp` must give `expected` on `process.out`.

    Both arrays have `steps` steps on their last axis, like the data of Lava's RingBuffer source and sink.
    """

    process: StockNetwork
    inputs: Array
    expected: Array

    @property
    def steps(self) -> int:
        return self.inputs.shape[-1]


def stock_trial(graph: Graph, windows: Array) -> StockTestVector:
    """Return the stock process graph of `graph`, and a test vector of the consecutive (N, steps, C, H, W) `windows`."""
    process = StockNetwork(graph)
    engine = create_engine(graph)
    spikes = concatenate_windows(graph, windows)
    lead_in_spikes, _ = engine.run_startup_steps(record=graph.outputs)
    window_spikes = engine.run(spikes).spikes
    outputs = {
        name: np.concatenate([lead_in_spikes[name][0, -process.latency :], window_spikes[name][0]])
        for name in graph.outputs
    }
    inputs = np.pad(to_port_order(spikes[0]), [(0, process.latency), (0, 0), (0, 0), (0, 0)])
    return StockTestVector(process, np.moveaxis(inputs, 0, -1), np.moveaxis(pack_output_frames(graph, outputs), 0, -1))
