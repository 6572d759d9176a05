"""Random augmentation of a voxel cube, with the same transform applied to its boxes.

The host draws each window's transform as index tables, and the training device applies them to the batch.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfod_lava.events.boxes import Boxes
from sfod_lava.graph.network import Encoder
from sfod_lava.graph.nodes import Array
from sfod_lava.training.recipe import TrainingSettings

POLARITIES = 2
ASPECT_JITTER = 0.5  # of the zoom's range, by which the two axes may differ
MIN_VISIBLE_FRACTION = 0.25  # the fraction of a box's area below which the box is dropped
OUTSIDE = -1


class ResamplingTables(NamedTuple):
    """The source index of each output position, or OUTSIDE. Nearest-neighbour sampling keeps the values binary."""

    planes: Array  # time bins times polarities
    rows: Array
    columns: Array


def draw_resampling(
    encoder: Encoder, boxes: Boxes | None, training: TrainingSettings, rng: np.random.Generator
) -> tuple[ResamplingTables, Boxes | None]:
    """Draw one window's flip, shift, zoom, time reversal and polarity inversion. `boxes` are in the input's pixels."""
    size = np.array([encoder.width, encoder.height])
    scale, offset = _draw_transform(size, training, rng)
    planes = np.arange(encoder.steps * encoder.shape[0]).reshape(-1, POLARITIES)
    if training.reverse and rng.random() < 0.5:
        planes = planes[::-1, ::-1]  # reversing time also inverts the polarities
    if training.invert and rng.random() < 0.5:
        planes = planes[:, ::-1]
    columns, rows = map(_find_nearest_sources, size, scale, offset)
    return ResamplingTables(planes.ravel(), rows, columns), boxes and _transform_boxes(boxes, size, scale, offset)


def apply_resampling(windows: Tensor, planes: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Apply a batch's stacked `ResamplingTables` to uint8 (N, planes, H, W) `windows`."""
    sample_count, plane_count, height, width = windows.shape
    sample_indices = torch.arange(sample_count, device=windows.device)[:, None]
    row_indices = (sample_indices * plane_count + planes)[..., None] * height + rows.clamp(min=0)[:, None]
    windows = windows.reshape(-1, width).index_select(0, row_indices.flatten()).view(windows.shape)
    windows = windows.gather(3, columns.clamp(min=0)[:, None, None].expand_as(windows))
    is_inside = (rows != OUTSIDE)[:, None, :, None] & (columns != OUTSIDE)[:, None, None]
    return windows.mul_(is_inside.to(torch.uint8))


def drop_events(cube: Array, max_fraction: float, rng: np.random.Generator) -> None:
    """EventDrop (Gu et al. 2021), in place on a (T, C, H, W) cube: an interval, a rectangle, random events, or none."""
    bins = cube.reshape(-1, POLARITIES, *cube.shape[2:])
    strategy = rng.integers(4)
    fraction = rng.uniform(0, max_fraction)

    def draw_interval(axis: int, length_fraction: float) -> slice:
        length = round(bins.shape[axis] * length_fraction)
        start = rng.integers(bins.shape[axis] - length + 1)
        return slice(start, start + length)

    if strategy == 0:
        bins[draw_interval(0, fraction / 2)] = 0
    elif strategy == 1:
        bins[..., draw_interval(2, fraction), draw_interval(3, fraction)] = 0
    elif strategy == 2:
        events = np.flatnonzero(bins.view(bool))
        bins.put(events[rng.random(len(events)) < fraction], 0)


def _draw_transform(size: Array, training: TrainingSettings, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return random (x, y) `scale` and `offset`, which map a point p to `scale * p + offset`."""
    mirror = np.array([-1 if training.flip and rng.random() < 0.5 else 1, 1])
    shift = rng.integers(-training.shift, training.shift + 1, 2)
    scale = mirror * (1 + training.zoom) ** (rng.uniform(-1, 1) + ASPECT_JITTER / 2 * rng.uniform(-1, 1, 2))
    return scale, size / 2 * (1 - scale) + shift


def _find_nearest_sources(length: int, scale: float, offset: float) -> Array:
    sources = np.floor((np.arange(length) + 0.5 - offset) / scale).astype(np.int64)
    return np.where((sources >= 0) & (sources < length), sources, OUTSIDE)


def _transform_boxes(boxes: Boxes, size: Array, scale: Array, offset: Array) -> Boxes:
    unclipped = np.sort(boxes.corners.reshape(-1, 2, 2) * scale + offset, axis=1)
    clipped = unclipped.clip(0, size)
    unclipped_sizes = unclipped[:, 1] - unclipped[:, 0]
    clipped_sizes = clipped[:, 1] - clipped[:, 0]
    is_visible = (clipped_sizes.min(1) >= 1) & (clipped_sizes.prod(1) >= MIN_VISIBLE_FRACTION * unclipped_sizes.prod(1))
    return boxes._replace(corners=clipped.reshape(-1, 4).astype(np.float32)).select_rows(is_visible)
