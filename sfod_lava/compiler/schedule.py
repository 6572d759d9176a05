"""When each layer runs in Lava, where every synapse process takes one step.

Everywhere else, time is logical: step t of a layer is its response to step t of the input. In Lava, which counts from
1, that is step t + 1 + depth.
"""

from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import ConvTranspose, Dense, Direct, Layer


def count_synapse_steps(layer: Layer) -> int:
    """Return the number of consecutive synapse processes in `layer`, each of which takes one step.

    A transposed convolution has two: zero insertion and a convolution. Lava's `Conv` has no delays, so a convolution
    with delays is followed by one more.
    """
    synapse = layer.synapse
    if isinstance(synapse, Dense | Direct):
        return int(isinstance(synapse, Dense))
    return 1 + isinstance(synapse, ConvTranspose) + (synapse.delay is not None)


def compute_depths(graph: Graph) -> dict[str, int]:
    """Return the number of steps from the input to each spike producer, along the longest path."""
    depth = {graph.input.name: 0}
    for layer in graph.layers:
        deepest_input = max(depth[producer] for producer, _ in graph.resolve_producers(layer.source))
        depth[layer.name] = deepest_input + count_synapse_steps(layer)
    return depth


def compute_latency(graph: Graph) -> int:
    """Return the number of steps from the input port to the output port. Gathering several outputs takes one."""
    depth = compute_depths(graph)
    return max(depth[name] for name in graph.outputs) + (len(graph.outputs) > 1)


def count_memory_steps(layer: Layer) -> int:
    """Return the most steps for which a spike stays in the layer's delays or recurrence, which no reset clears."""
    synapse = layer.synapse
    is_recurrent = isinstance(synapse, Dense) and synapse.recurrent is not None
    return max(int(is_recurrent), 0 if synapse.delay is None else int(synapse.delay.max()))


def has_independent_windows(graph: Graph) -> bool:
    """Return whether the reset clears all state between windows, so that idle steps can be skipped."""
    return graph.period is not None and not any(
        count_memory_steps(layer) or layer.neuron.is_sigma_delta for layer in graph.layers
    )
