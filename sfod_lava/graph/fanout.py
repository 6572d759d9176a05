"""Exact operation counts from spike counts.

A spike near a border, or under a stride, drives fewer synapses than its neighbour. Pixels whose spikes use the same
kernel taps in every consumer form a fan-out class. Engines therefore keep only one spike counter for each class and
channel, and a weighted sum of the counters gives each layer's accumulates.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sfod_lava.graph.geometry import compute_tap_mask, convert_to_convolution
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array, Dense, Direct, Layer, Shape

ACTIVE = 0  # the phase of a window's steps
IDLE = 1  # the phase from the end of a window to the next reset
CHANNEL_BLOCK = 16  # the counters of a class are padded to full SIMD vectors for the CPU kernels


class Activity(NamedTuple):
    """Operation counts, with one column for each of `graph.producers`. The field names are keys of the counts file."""

    spikes: Array
    accumulates: Array  # pairs of an input spike and a synapse of the layer
    nonzero_accumulates: Array  # those whose weight is not zero

    @staticmethod
    def unpack_counts(counts: Array) -> "Activity":
        """Split (..., 3, producers) `counts` into the three fields."""
        return Activity(*np.moveaxis(counts, -2, 0))


class CountTerms(NamedTuple):
    """Each operation count is the sum of one segment of `counters[indices] * fan_out`. Segments begin at `starts`."""

    indices: Array
    fan_out: Array
    starts: Array


@dataclass(frozen=True)
class CounterLayout:
    """The position of one producer's (class, channel) spike counters in the flat counter vector."""

    start: int
    channels: int  # padded to a multiple of CHANNEL_BLOCK
    pixel_classes: Array  # (H, W): the fan-out class of each pixel
    rows: Array  # one representative position for each class of rows
    columns: Array  # the same for columns

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.rows) * len(self.columns) * self.channels)


class Fanout:
    """Converts one graph's spike counters to operation counts.

    Attributes:
        layouts: The counter layout of each producer, by name.
        size: The length of the counter vector.
        terms: The weighted sums that give the operation counts.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        tap_masks = {layer.name: self._compute_tap_masks(layer) for layer in graph.layers}
        consumer_masks: dict[str, list[list[Array]]] = {node.name: [] for node in graph.producers}
        for layer in graph.layers:
            for producer, _ in graph.resolve_producers(layer.source):
                consumer_masks[producer].append(tap_masks[layer.name])
        self.layouts: dict[str, CounterLayout] = {}
        self.size = 0
        for node in graph.producers:
            layout = _create_layout(self.size, node.shape, consumer_masks[node.name])
            self.layouts[node.name] = layout
            self.size = layout.span.stop

        layer_inputs: list[tuple[Array, Array]] = [
            (np.zeros(1, int), np.zeros((1, 2), int))
        ]  # the input has no synapses
        layer_inputs += [self._compute_fan_outs(layer, tap_masks[layer.name]) for layer in graph.layers]
        # One segment for each producer and each field of `Activity`. A spike count has a fan-out of 1.
        segments = [np.arange(layout.span.start, layout.span.stop) for layout in self.layouts.values()]
        fan_outs = [np.ones(self.size, int)]
        for column in (0, 1):  # all accumulates, then the nonzero ones
            segments += [indices for indices, _ in layer_inputs]
            fan_outs += [fan_out[:, column] for _, fan_out in layer_inputs]
        starts = np.cumsum([0, *map(len, segments[:-1])])
        self.terms = CountTerms(np.concatenate(segments), np.concatenate(fan_outs), starts)

    def count_spikes(self, spikes: Mapping[str, Array]) -> Array:
        """Return (N, size) counters for every producer's (N, T, C, H, W) `spikes`."""
        counters = np.zeros((len(spikes[self.graph.input.name]), self.size), np.int64)
        for name in self.layouts:
            counters[:, self.layouts[name].span] = self.count_producer_spikes(name, spikes[name])
        return counters

    def count_producer_spikes(self, name: str, spikes: Array) -> Array:
        """Return the producer `name`'s span of the counters for its (N, T, C, H, W) `spikes`. A graded spike counts as
        1.
        """
        layout = self.layouts[name]
        (batch_size, _, channels, _, _) = spikes.shape
        per_pixel = np.count_nonzero(spikes, axis=1).reshape(batch_size, channels, -1)
        pixel_classes = layout.pixel_classes.ravel()
        order = np.argsort(pixel_classes, kind="stable")
        per_class = np.add.reduceat(
            per_pixel[..., order], np.unique(pixel_classes[order], return_index=True)[1], axis=2
        )
        padded = np.zeros((batch_size, per_class.shape[2], layout.channels), np.int64)
        padded[..., :channels] = per_class.transpose(0, 2, 1)
        return padded.reshape(batch_size, -1)

    def compute_activity(self, counters: Array) -> Array:
        """Return (..., 3, producers) counts, in the order of `Activity`'s fields, for (..., size) `counters`."""
        rows = counters.reshape(-1, self.size)
        counts = np.zeros((len(rows), len(self.terms.starts)), np.int64)
        for row in np.flatnonzero(rows.any(1)):
            counts[row] = np.add.reduceat(rows[row].take(self.terms.indices) * self.terms.fan_out, self.terms.starts)
        return counts.reshape(*counters.shape[:-1], 3, -1)

    def count_connections(self) -> Array:
        """Return each producer's accumulates in a step in which every neuron fires."""
        counters = np.zeros(self.size, np.int64)
        for layout in self.layouts.values():
            counters[layout.span] = np.repeat(np.bincount(layout.pixel_classes.ravel()), layout.channels)
        return Activity.unpack_counts(self.compute_activity(counters)).accumulates

    def _compute_tap_masks(self, layer: Layer) -> list[Array]:
        """Return the (positions, taps) masks of the layer's input rows and of its input columns."""
        source = self.graph[layer.source].shape
        synapse = convert_to_convolution(layer.synapse, source)
        return [compute_tap_mask(synapse, axis, source[1 + axis], layer.shape[1 + axis]) for axis in (0, 1)]

    def _compute_fan_outs(self, layer: Layer, tap_masks: list[Array]) -> tuple[Array, Array]:
        """Return the indices of the N counters that feed `layer`, and their (N, 2) fan-outs: all, and nonzero."""
        synapse = convert_to_convolution(layer.synapse, self.graph[layer.source].shape)
        grouped = synapse.weight.reshape(synapse.groups, -1, *synapse.weight.shape[1:])
        nonzero = np.count_nonzero(grouped, axis=1).reshape(-1, *grouped.shape[3:])
        synapses_per_tap = np.stack([np.full_like(nonzero, grouped.shape[1]), nonzero], axis=1)
        if isinstance(synapse, Direct):
            synapses_per_tap[:] = 0
        row_mask, column_mask = tap_masks
        blocks = []  # a producer's layout, and its (classes, channels, 2) fan-outs
        for producer, channels in self.graph.resolve_producers(layer.source):
            layout = self.layouts[producer]
            fan_out = row_mask[layout.rows] @ synapses_per_tap[channels] @ column_mask[layout.columns].T
            blocks.append((layout, fan_out.reshape(*fan_out.shape[:2], -1).transpose(2, 0, 1)))
        if isinstance(layer.synapse, Dense) and (recurrent := layer.synapse.recurrent) is not None:
            fan_out = np.stack([np.full(len(recurrent), len(recurrent)), np.count_nonzero(recurrent, axis=0)], 1)
            blocks.append((self.layouts[layer.name], fan_out[None]))
        indices = [
            layout.start + np.arange(len(fan_out))[:, None] * layout.channels + np.arange(fan_out.shape[1])
            for layout, fan_out in blocks
        ]
        return np.concatenate(indices, axis=None), np.concatenate([fan_out.reshape(-1, 2) for _, fan_out in blocks])


def _create_layout(start: int, shape: Shape, consumer_masks: list[list[Array]]) -> CounterLayout:
    """Lay out the counters of a producer of `shape` from index `start`, for its consumers' tap masks."""
    channels, height, width = shape
    rows, row_classes = _classify_positions(height, [masks[0] for masks in consumer_masks])
    columns, column_classes = _classify_positions(width, [masks[1] for masks in consumer_masks])
    padded_channels = -(-channels // CHANNEL_BLOCK) * CHANNEL_BLOCK
    return CounterLayout(start, padded_channels, row_classes[:, None] * len(columns) + column_classes, rows, columns)


def _classify_positions(size: int, tap_masks: list[Array]) -> tuple[Array, Array]:
    """Group the positions of an axis by the taps that they use. Return each class's first, and each one's class."""
    first_positions: dict[bytes, int] = {}
    patterns = np.hstack([np.zeros((size, 1), bool), *tap_masks])
    representatives = [first_positions.setdefault(pattern.tobytes(), index) for index, pattern in enumerate(patterns)]
    return np.unique(representatives, return_inverse=True)
