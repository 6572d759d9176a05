"""The cost of running a graph on stock Lava, which limits how much of it `verify` runs at once."""

import resource

from sfod_lava.compiler.schedule import compute_depths
from sfod_lava.graph.graph import Graph

MAX_SYNAPSE_PROCESSES = 200  # Lava forks once for each
FILES_PER_SYNAPSE = 40  # file descriptors, including those of its neurons, relays and recorder
MAX_CONVOLUTION_CALLS = 5_000_000


def count_channel_pairs(graph: Graph) -> int:
    """Return the number of SciPy calls per step: Lava's Conv makes one for each input and output channel pair."""
    weights = [layer.synapse.weight for layer in graph.layers]
    return sum(weight.shape[0] * weight.shape[1] for weight in weights if weight.ndim == 4)


def should_run_layer_by_layer(graph: Graph, layer_by_layer: bool | None) -> bool:
    """Return `layer_by_layer`, or if it is None, whether `graph` is too large for a single stock Lava run."""
    if layer_by_layer is not None:
        return layer_by_layer
    synapse_count = sum(len(graph.resolve_producers(layer.source)) for layer in graph.layers)
    step_count = max(compute_depths(graph).values()) + 2 * graph.cycle
    max_synapses = MAX_SYNAPSE_PROCESSES
    _, file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if file_limit != resource.RLIM_INFINITY:
        max_synapses = min(max_synapses, file_limit // FILES_PER_SYNAPSE)
    return bool(synapse_count > max_synapses or count_channel_pairs(graph) * step_count > MAX_CONVOLUTION_CALLS)
