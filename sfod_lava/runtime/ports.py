"""Conversions between (C, H, W) tensors and the frames that Lava's ports carry."""

from collections.abc import Mapping

import numpy as np

from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array


def to_port_order(spikes: Array) -> Array:
    """Swap the last three axes between (C, H, W) and Lava's (W, H, C). It is its own inverse."""
    return spikes.swapaxes(-1, -3)


def compute_output_port_shape(graph: Graph) -> tuple[int, ...]:
    """Return (W, H, C) for one output layer. Several are flattened in (C, H, W) order and concatenated."""
    shapes = [graph[name].shape for name in graph.outputs]
    return shapes[0][::-1] if len(shapes) == 1 else (int(sum(np.prod(shape) for shape in shapes)),)


def pack_output_frames(graph: Graph, spikes: Mapping[str, Array]) -> Array:
    """Return the (T, ...) frames of the output port, for each output layer's (T, C, H, W) `spikes`."""
    outputs = [spikes[name] for name in graph.outputs]
    if len(outputs) == 1:
        return to_port_order(outputs[0])
    return np.concatenate([output.reshape(len(output), -1) for output in outputs], axis=1)


def output_spikes(graph: Graph, frames: Array) -> dict[str, Array]:
    """Return each output layer's (T, C, H, W) spikes, for the (T, ...) `frames` of the output port."""
    if len(graph.outputs) == 1:
        return {graph.outputs[0]: to_port_order(frames)}
    shapes = [graph[name].shape for name in graph.outputs]
    parts = np.split(frames, np.cumsum(np.prod(shapes, axis=1))[:-1], axis=1)
    return {name: part.reshape(-1, *shape) for name, part, shape in zip(graph.outputs, parts, shapes, strict=True)}
