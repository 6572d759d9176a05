"""The integer graph: the representation that is trained, stored, simulated and counted."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sfod_lava.errors import GraphError
from sfod_lava.graph import limits
from sfod_lava.graph.checks import check_node, compute_max_input
from sfod_lava.graph.nodes import STATE_LIMIT, Concat, Direct, Input, Layer, Node, get_sources


class ProducerSlice(NamedTuple):
    """A spike producer, and the channels of a consumer's input that it drives."""

    producer: str
    channels: slice


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in topological order, starting with the input. Construction raises GraphError if they are invalid.

    A window is `steps` steps of input. Neurons reset every `period` steps, so `period - steps` idle steps follow each
    window. If `period` is None they never reset, and windows follow each other directly.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    steps: int
    period: int | None

    def __post_init__(self) -> None:
        if not self.nodes or [node for node in self.nodes if isinstance(node, Input)] != [self.nodes[0]]:
            raise GraphError("a graph must have exactly one input, as its first node")
        if not 1 <= self.steps <= self.cycle:
            raise GraphError(
                f"{self.steps} steps do not fit the reset period {self.period}: it must be at least as long"
            )
        limits.check_limit("the nodes", len(self.nodes), limits.MAX_NODES)
        self._check_nodes()
        _check_size(self)
        self._check_outputs()
        for layer in self.layers:
            if compute_max_input(layer, self.compute_max_value(layer.source)) >= STATE_LIMIT:
                raise GraphError(f"layer '{layer.name}': one step's input can exceed 24 bits; reduce its fan-in")

    def _check_nodes(self) -> None:
        preceding: dict[str, Node] = {}
        for node in self.nodes:
            if node.name in preceding:
                raise GraphError(f"two layers are named '{node.name}'")
            for source in get_sources(node):
                if source not in preceding:
                    raise GraphError(f"layer '{node.name}' reads '{source}', which does not come before it")
            check_node(node, [preceding[source] for source in get_sources(node)])
            preceding[node.name] = node

    def _check_outputs(self) -> None:
        if not self.outputs or not all(isinstance(self._nodes_by_name.get(name), Layer) for name in self.outputs):
            raise GraphError(f"the outputs {list(self.outputs)} must name one or more layers of neurons")
        if len(self.outputs) > 1 and any(map(self.is_graded, self.outputs)):
            raise GraphError(f"a layer with graded spikes must be the only output, got {list(self.outputs)}")
        for layer in self.layers:
            if isinstance(layer.synapse, Direct) and layer.name in self.outputs:
                raise GraphError(f"input neurons '{layer.name}' cannot be an output; add a layer with synapses")

    @cached_property
    def _nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes_by_name:
            raise GraphError(f"the network has no layer '{name}'")
        return self._nodes_by_name[name]

    @cached_property
    def input(self) -> Input:
        return next(node for node in self.nodes if isinstance(node, Input))

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Layer))

    @property
    def producers(self) -> tuple[Input | Layer, ...]:
        """The nodes that emit spikes."""
        return (self.input, *self.layers)

    @property
    def cycle(self) -> int:
        """The number of steps between the starts of two windows."""
        return self.steps if self.period is None else self.period

    @cached_property
    def _producer_cache(self) -> dict[str, list[ProducerSlice]]:
        return {}

    def resolve_producers(self, name: str) -> list[ProducerSlice]:
        """Resolve the node `name` through any concatenations and sums, into the producers whose spikes it holds."""
        if name not in self._producer_cache:
            self._producer_cache[name] = self._collect_producers(name, first_channel=0)
        return list(self._producer_cache[name])

    def _collect_producers(self, name: str, first_channel: int) -> list[ProducerSlice]:
        node = self[name]
        if isinstance(node, Input | Layer):
            return [ProducerSlice(name, slice(first_channel, first_channel + node.shape[0]))]
        slices = []
        for source in node.sources:
            slices += self._collect_producers(source, first_channel)
            if isinstance(node, Concat):
                first_channel += self[source].shape[0]
        return slices

    def is_graded(self, name: str) -> bool:
        """Return whether any spikes of the node `name` carry integer values."""
        return any(getattr(self[producer], "graded", False) for producer, _ in self.resolve_producers(name))

    def get_spike_dtype(self, name: str) -> type:
        """Return the dtype of the arrays that hold the spikes of the node `name`."""
        return np.int32 if self.is_graded(name) else np.uint8

    def compute_max_value(self, name: str) -> int:
        """Return the most binary spikes that can coincide in one element of the node `name`: 1, except after a sum."""
        producer_count_changes: Counter[int] = Counter()  # by channel
        for _, channels in self.resolve_producers(name):
            producer_count_changes[channels.start] += 1
            producer_count_changes[channels.stop] -= 1
        return max(accumulate(producer_count_changes[channel] for channel in sorted(producer_count_changes)))

    def replace_layer(self, layer: Layer) -> "Graph":
        """Return a copy in which `layer` replaces the node of the same name."""
        replaced = self[layer.name]
        return dataclasses.replace(self, nodes=tuple(layer if node is replaced else node for node in self.nodes))


def _check_size(graph: Graph) -> None:
    """Check the size limits without resolving merges, because a few nested sums can denote billions of connections."""
    producer_counts: dict[str, int] = {}
    merge_depths: dict[str, int] = {}
    for node in graph.nodes:
        merged = () if isinstance(node, Input | Layer) else node.sources
        producer_counts[node.name] = sum(producer_counts[source] for source in merged) or 1
        merge_depths[node.name] = max((merge_depths[source] + 1 for source in merged), default=0)
        limits.check_limit("the depth of concatenations and sums", merge_depths[node.name], limits.MAX_MERGE_DEPTH)
        limits.check_limit("the connections between layers", producer_counts[node.name], limits.MAX_CONNECTIONS)
    connection_count = sum(producer_counts[layer.source] for layer in graph.layers)
    limits.check_limit("the connections between layers", connection_count, limits.MAX_CONNECTIONS)
    limits.check_limit("the neurons", sum(math.prod(node.shape) for node in graph.producers), limits.MAX_NEURONS)
    limits.check_limit("the weights", sum(layer.synapse.weight.size for layer in graph.layers), limits.MAX_WEIGHTS)
    limits.check_limit("a window's steps", graph.cycle, limits.MAX_STEPS)


def compute_reset_period(steps: int) -> int:
    """Return the shortest reset period for a window of `steps` steps. The chip requires a power of two."""
    return 1 << (steps - 1).bit_length()
