"""The invariants of a lowered graph, which are verified after each pass."""

import math

from sfod_lava.compiler.lowered import (
    LoweredGraph,
    LoweredNode,
    MaxPool,
    NodeKey,
    OutputGather,
    Population,
    Relay,
)
from sfod_lava.errors import GraphError
from sfod_lava.graph.geometry import compute_output_shape
from sfod_lava.graph.nodes import MAX_DELAY, ConvTranspose, Shape


def verify_pass(before: LoweredGraph, after: LoweredGraph) -> None:
    """Raise GraphError unless `after` is well formed, and has the layers and output of `before` at the same depths."""
    shapes: dict[NodeKey, Shape] = {}
    for node in after.nodes:
        if node.key in shapes:
            raise GraphError(f"two nodes have the key {node.key!r}")
        _verify_inputs(node, shapes)
        _verify_parameters(node)
        shapes[node.key] = node.shape
    # A pass may add, merge or remove relays, but the fused back ends rely on the timing of everything else.
    layer_keys = [node.key for node in before.nodes if isinstance(node, Population | MaxPool)]
    for key in (*layer_keys, before.output):
        if after.depths.get(key) != before.depths[key]:
            raise GraphError(f"the depth of {key!r} changed from {before.depths[key]} to {after.depths.get(key)}")


def verify_executable(graph: LoweredGraph) -> None:
    """Raise GraphError if `graph` has an operation that a chip lacks, unaligned inputs, or a missing reset."""
    for node in graph.nodes:
        if isinstance(node, MaxPool):
            raise GraphError(f"max pool {node.key!r} was not lowered")
        if any(lags := graph.compute_lags(node)):
            raise GraphError(f"the inputs of {node.key!r} are not aligned: their lags are {lags}")
    for population in graph.select_nodes(Population):
        if isinstance(population.layer.synapse, ConvTranspose):
            raise GraphError(f"transposed convolution {population.key!r} was not lowered")
        if graph.reset_period and not population.layer.neuron.is_sigma_delta and population.reset_offset is None:
            raise GraphError(f"{population.key!r} has no reset_offset, but reset_period is {graph.reset_period}")


def _verify_inputs(node: LoweredNode, shapes: dict[NodeKey, Shape]) -> None:
    """Verify the inputs of `node` against the `shapes` of the nodes that precede it."""
    for source, channels in node.inputs:
        if source not in shapes:
            raise GraphError(f"{node.key!r} reads {source!r}, which does not precede it")
        shape = shapes[source]
        channel_count = channels.stop - channels.start
        if isinstance(node, Population | MaxPool):
            is_valid = shape == (channel_count, *node.input_shape[1:])
        elif isinstance(node, OutputGather):
            is_valid = math.prod(shape) == channel_count
        elif isinstance(node, Relay):
            is_valid = shape == node.shape
        else:
            is_valid = shape[0] == node.shape[0]
        if not is_valid:
            raise GraphError(f"{node.key!r} cannot read {source!r}, whose shape is {shape}")


def _verify_parameters(node: LoweredNode) -> None:
    if isinstance(node, Relay) and not 1 <= node.steps <= MAX_DELAY:
        raise GraphError(f"relay {node.key!r} must take from 1 to {MAX_DELAY} steps, got {node.steps}")
    # A transposed convolution is cropped or extended to any shape.
    if isinstance(node, Population) and not isinstance(node.layer.synapse, ConvTranspose):
        shape = compute_output_shape(node.layer.synapse, node.input_shape)
        if shape != node.shape:
            raise GraphError(f"the synapses of {node.key!r} give shape {shape}, expected {node.shape}")
