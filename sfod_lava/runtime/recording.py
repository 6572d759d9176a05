"""Run a graph on stock Lava, at once or layer by layer, and record every layer's spikes in logical time."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from sfod_lava.compiler.lowered import LoweredGraph
from sfod_lava.compiler.pipeline import lower_graph, lower_layer
from sfod_lava.engines.modulation import UNMODULATED, Modulation
from sfod_lava.errors import InputError
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array, Layer
from sfod_lava.runtime.ports import to_port_order
from sfod_lava.runtime.processes.io import GradedSource, Sink, Source
from sfod_lava.runtime.shared import allocate_shared_array
from sfod_lava.runtime.stock import StockProcessGraph
from sfod_lava.runtime.supervisor import run_to_end

MAX_SYNAPSES = 400  # each synapse process is a fork, with a thread for each port
MAX_RECORDED_BYTES = 2e9


def create_source(frames: Array) -> Source:
    """Return a source that sends the (T, ...) port `frames`, and then zeros."""
    source_type = Source if frames.dtype == np.uint8 else GradedSource
    return source_type(frames.shape[1:], lambda step: frames[step] if step < len(frames) else None)


def record_port(port: Any, steps: int, skipped_steps: int = 0, dtype: type = np.uint8) -> Array:
    """Return a shared array that the next run fills with `steps` frames of `port`, after `skipped_steps` frames."""
    frames = allocate_shared_array((steps, *port.shape), dtype)

    def store_frame(step: int, frame: Array) -> None:
        if skipped_steps <= step < skipped_steps + steps:
            frames[step - skipped_steps] = frame

    Sink(port, store_frame)
    return frames


def check_stock_limits(graph: Graph, steps: int) -> None:
    """Raise InputError if recording all layers for `steps` steps needs too many processes or too much memory."""
    synapse_count = sum(len(graph.resolve_producers(layer.source)) for layer in graph.layers)
    if synapse_count > MAX_SYNAPSES:
        raise InputError(
            f"this network needs {synapse_count} synapse processes on stock Lava, past the limit of {MAX_SYNAPSES}; "
            "simulate it on cpu, and verify it layer by layer"
        )
    recorded_bytes = steps * sum(math.prod(node.shape) * (4 if node.graded else 1) for node in graph.producers)
    if recorded_bytes > MAX_RECORDED_BYTES:
        raise InputError(
            f"stock Lava would record {recorded_bytes / 1e9:.1f} GB, "
            f"past the limit of {MAX_RECORDED_BYTES / 1e9:.0f} GB; reduce --windows, or use cpu"
        )


def record_network(graph: Graph, spikes: Array, modulation: Modulation = UNMODULATED) -> dict[str, Array]:
    """Return every layer's (T, C, H, W) spikes on stock Lava, for (T, C, H, W) input `spikes`."""
    check_stock_limits(graph, len(spikes))
    return _record_lowered(lower_graph(graph), [spikes], len(spikes), modulation)


def record_layer(
    graph: Graph,
    layer: Layer,
    producers: Mapping[str, Array],
    early_steps: int = 0,
    modulation: Modulation = UNMODULATED,
) -> Array:
    """Return the (T, C, H, W) spikes of one `layer` on stock Lava.

    `producers` holds the spikes of each layer that it reads. They begin `early_steps` steps before step 0.
    """
    inputs = [producers[producer] for producer, _ in graph.resolve_producers(layer.source)]
    lowered = lower_layer(graph, layer, early_steps)
    return _record_lowered(lowered, inputs, len(inputs[0]) - early_steps, modulation)[layer.name]


def _record_lowered(
    lowered: LoweredGraph, inputs: list[Array], step_count: int, modulation: Modulation
) -> dict[str, Array]:
    """Send each of `inputs` to its input port, and return `step_count` logical steps of every layer."""
    sources = [create_source(to_port_order(spikes)) for spikes in inputs]
    process_graph = StockProcessGraph(lowered, modulation)
    process_graph.add_network(*(source.out for source in sources))
    recordings = {}
    for name, port in process_graph.layer_ports.items():
        dtype = np.int32 if lowered.nodes_by_key[name].is_graded else np.uint8
        recordings[name] = record_port(port, step_count, lowered.depths[name], dtype)
    run_to_end(sources[0], step_count + max(lowered.depths[name] for name in recordings), "stock")
    return {name: to_port_order(frames) for name, frames in recordings.items()}
