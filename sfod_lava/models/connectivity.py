"""Build a model's topology as a graph with zero weights. Does not import torch."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from sfod_lava.graph import Conv, ConvTranspose, Graph, GraphBuilder, Neuron
from sfod_lava.graph.limits import MAX_WEIGHTS, check_limit
from sfod_lava.graph.nodes import FULL_DECAY, Array, Pair

UNTRAINED_NEURON = Neuron(threshold=1, voltage_decay=FULL_DECAY // 2)


class TopologyBuilder(GraphBuilder):
    """A `GraphBuilder` whose layers have zero weights. Each `add_` method returns the name of the node that it adds."""

    _weight_count = 0

    def get_channel_count(self, name: str) -> int:
        return self.get_shape(name)[0]

    def _create_zero_weights(self, source: str, channels: int, kernel: Pair) -> Array:
        """Return zero weights from `source` to `channels` channels, and enforce the limit on the total weight count."""
        shape = (channels, self.get_channel_count(source), *kernel)
        self._weight_count += math.prod(shape)
        check_limit("the weights", self._weight_count, MAX_WEIGHTS)
        return np.zeros(shape, np.int16)

    def add_conv(self, name: str, source: str, channels: int, kernel: int = 1, stride: int = 1) -> str:
        """Add a convolution with `channels` outputs, a square `kernel`, and padding of half the kernel size."""
        padding = kernel // 2
        return self.add_convolution(name, source, channels, (kernel, kernel), (stride, stride), (padding, padding))

    def add_upsampling(self, name: str, source: str, kernel: Pair, stride: int, size: Pair) -> str:
        """Add a transposed convolution that preserves the channel count and has the output `size`, (H, W)."""
        return self.add_convolution(
            name, source, self.get_channel_count(source), kernel, (stride, stride), (1, 1), size
        )

    def add_convolution(
        self, name: str, source: str, channels: int, kernel: Pair, stride: Pair, padding: Pair, size: Pair | None = None
    ) -> str:
        """Add a layer with zero weights. With an output `size`, its convolution is a transposed one."""
        synapse = (ConvTranspose if size else Conv)(
            self._create_zero_weights(source, channels, kernel), stride, padding
        )
        return self.add_layer(name, source, synapse, UNTRAINED_NEURON, size=size)

    def add_downsampling(self, name: str, source: str, kernel: int, padding: int = 0) -> str:
        """Add max pooling with a square `kernel` and stride 2."""
        return self.add_max_pool(name, source, (kernel, kernel), (2, 2), (padding, padding))

    def build_graph(self, feature_nodes: Sequence[str], steps: int) -> Graph:
        """Return the graph of `steps` steps whose outputs are the layers that produce the nodes in `feature_nodes`."""
        full_graph = self.create_graph([list(self.nodes)[1]], steps)
        outputs = dict.fromkeys(
            channel_slice.producer for name in feature_nodes for channel_slice in full_graph.resolve_producers(name)
        )
        return dataclasses.replace(full_graph, outputs=tuple(outputs))
