"""Assign every node's spikes to channels-last buffers, so that a concatenation copies nothing.

Nodes that a concatenation joins share one (steps * samples, height, width, channels) buffer. A concatenation is only
a list of channels there: its consumer reads the range that spans them, with zero weights for any others in it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from sfod_lava.graph.nodes import Array, Node
from sfod_lava.kernels.plan import ExecutionPlan, OperationKind

CHANNEL_GROUP = 8  # a node's first channel, and the number that it writes, are multiples of this
ROW_ALIGNMENT = 16  # of a buffer's channel count, so that int8 pixels start at multiples of 16 bytes
MAX_BUFFER_ELEMENTS = 2**31 - 2**24  # kernels index with 32 bits, and the last tile extends past the end


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return value + -value % multiple


@dataclass(eq=False)
class SpikeBuffer:
    """The size of one image. Hashed by identity, so that it can key the allocated tensors."""

    height: int
    width: int
    used_channels: int = 0
    alignment: int = ROW_ALIGNMENT

    @property
    def channels(self) -> int:
        return round_up(self.used_channels, self.alignment)

    @property
    def image_size(self) -> int:
        return self.height * self.width * self.channels


@dataclass(frozen=True, eq=False)
class ChannelView:
    """A node's spikes: `channels[c]` is the index in `buffer` of its channel c."""

    buffer: SpikeBuffer
    channels: Array

    def get_span(self, alignment: int = CHANNEL_GROUP) -> range:
        """Return the smallest range of buffer channels that holds the view and has bounds aligned to `alignment`."""
        first = int(self.channels.min())
        return range(first - first % alignment, round_up(int(self.channels.max()) + 1, alignment))

    @property
    def is_contiguous(self) -> bool:
        return bool((np.diff(self.channels) == 1).all())

    @property
    def repeats_channels(self) -> bool:
        return len(np.unique(self.channels)) < len(self.channels)


def assign_buffers(plan: ExecutionPlan) -> dict[str, ChannelView]:
    """Return a view for each node of `plan`. Every node except a concatenation has channels of its own."""
    groups = DisjointSet(plan.operations)
    for operation in plan.select_operations(OperationKind.CONCAT):
        for source in operation.sources:
            groups.merge(operation.name, source)
    buffers: dict[str, SpikeBuffer] = {}
    views: dict[str, ChannelView] = {}
    for name, operation in plan.operations.items():
        channel_count, height, width = operation.node.shape
        buffer = buffers.setdefault(groups[name], SpikeBuffer(height, width))
        if operation.kind == OperationKind.CONCAT:
            channels = np.concatenate([views[source].channels for source in operation.sources])
        else:
            channels = buffer.used_channels + np.arange(channel_count)
            buffer.used_channels += round_up(channel_count, CHANNEL_GROUP)
        views[name] = ChannelView(buffer, channels)
    return views


def is_int8_readable(plan: ExecutionPlan, name: str, views: Mapping[str, ChannelView]) -> bool:
    """Return whether a convolution can read the values of node `name` from its view of an int8 buffer."""
    fits_int8 = not plan.graph.is_graded(name) and plan.graph.compute_max_value(name) <= np.iinfo(np.int8).max
    return fits_int8 and not views[name].repeats_channels


def create_dense_view(node: Node) -> ChannelView:
    """Return a view of `node`'s shape in a separate buffer, padded only to CHANNEL_GROUP."""
    channel_count, height, width = node.shape
    return ChannelView(SpikeBuffer(height, width, channel_count, CHANNEL_GROUP), np.arange(channel_count))
