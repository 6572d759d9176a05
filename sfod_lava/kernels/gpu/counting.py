"""Spike and accumulate counts of a graph's buffers, on the device: two launches for all layers."""

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from sfod_lava.graph.fanout import Fanout
from sfod_lava.graph.nodes import Array
from sfod_lava.kernels.gpu import inference
from sfod_lava.kernels.gpu.buffers import CHANNEL_GROUP, ChannelView, SpikeBuffer
from sfod_lava.kernels.gpu.inference import CountTask

TASK_PIXELS = 64
TASK_CHANNELS = 64
TERM_BLOCK = 1024


class SpikeCounter:
    """Counts in `memory`, an int8 tensor in which each buffer starts at its entry of `offsets`."""

    def __init__(
        self,
        fanout: Fanout,
        views: Mapping[str, ChannelView],
        offsets: Mapping[SpikeBuffer, int],
        memory: Tensor,
        sample_count: int,
    ) -> None:
        self._memory = memory
        self._shape = (sample_count, fanout.size)
        self._result_count = len(fanout.terms.starts)
        tasks: list[CountTask] = []
        pixels: list[Array] = []
        pixel_count = 0
        for name, classes in fanout.layouts.items():
            view = views[name]
            pixel_stride = view.buffer.channels // CHANNEL_GROUP
            image_stride = view.buffer.image_size // CHANNEL_GROUP
            pixel_classes = classes.pixel_classes.ravel()
            pixels.append(np.argsort(pixel_classes, kind="stable"))
            for pixel_class, class_size in enumerate(np.bincount(pixel_classes).tolist()):
                blocks = itertools.product(
                    range(0, class_size, TASK_PIXELS), range(0, len(view.channels), TASK_CHANNELS)
                )
                tasks += [
                    CountTask(
                        address=(offsets[view.buffer] + view.channels[channel]) // CHANNEL_GROUP,
                        pixel_stride=pixel_stride,
                        image_stride=image_stride,
                        first_pixel=pixel_count + pixel,
                        pixel_count=min(TASK_PIXELS, class_size - pixel),
                        channel_count=min(TASK_CHANNELS, len(view.channels) - channel),
                        first_counter=classes.start + pixel_class * classes.channels + channel,
                    )
                    for pixel, channel in blocks
                ]
                pixel_count += class_size
        self._tasks = self._upload_table(np.array(tasks))
        self._pixels = self._upload_table(np.concatenate(pixels))
        self._terms = [self._upload_table(part) for part in _pad_terms(fanout)]

    def _upload_table(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._memory.device)

    def count_spikes(self, steps: range) -> Tensor:
        """Return int64 (N, 3, producers) counts, as in `Activity`, of the spikes in `steps`."""
        sample_count, counter_count = self._shape
        results = self._memory.new_zeros((sample_count, self._result_count), dtype=torch.int64)
        if steps:
            counters = self._memory.new_zeros(self._shape, dtype=torch.int32)
            inference.count_spikes[len(self._tasks), sample_count](
                self._memory,
                self._tasks,
                self._pixels,
                counters,
                steps.start,
                len(steps),
                counter_count,
                TASK_PIXELS,
                TASK_CHANNELS,
            )
            inference.reduce_counters[len(self._terms[-1]), sample_count](
                counters, *self._terms, results, counter_count, self._result_count, TERM_BLOCK
            )
        return results.unflatten(1, (3, -1))


def _pad_terms(fanout: Fanout) -> tuple[Array, Array, Array]:
    """Return the terms' counter indices and weights padded to TERM_BLOCK, and the count to which each block belongs."""
    indices, weights, starts = fanout.terms
    stops = np.append(starts[1:], len(indices))
    block_counts = -((starts - stops) // TERM_BLOCK)
    padding_positions = np.repeat(stops, (starts - stops) % TERM_BLOCK)
    destinations = np.repeat(np.arange(len(starts)), block_counts)
    return np.insert(indices, padding_positions, 0), np.insert(weights, padding_positions, 0), destinations
