"""Crop windows and combine them with one another."""

from typing import NamedTuple

import torch
from torch import Tensor

from sfod_lava.training.camera.boxes import apply_occlusion, compute_area, crop_labels, mark_ignored
from sfod_lava.training.camera.sampling import ParameterSampler
from sfod_lava.training.camera.sensor import select_events

MIN_ACTIVE_FRACTION = 0.06  # of a box's pixels; an object with fewer active pixels is ignored


class LabelledEvents(NamedTuple):
    bitmasks: Tensor  # (N, 2, H, W)
    labels: Tensor  # (N, rows, 5), in pixels


def crop_windows(windows: LabelledEvents, region: Tensor, sampler: ParameterSampler) -> LabelledEvents:
    """Remove everything outside the (N, 4) corners `region`."""
    bitmasks = windows.bitmasks * make_mask(region, windows.bitmasks, sampler)
    return LabelledEvents(bitmasks, crop_labels(windows.labels, region))


def make_mosaics(
    windows: LabelledEvents, extent: Tensor, probability: float, sampler: ParameterSampler
) -> LabelledEvents:
    """Fill the area outside each image's (N, 4) `extent` with the batch's previous window.

    With `probability`, the previous window also replaces the image on one side of a random vertical seam.
    """
    left, top, right, bottom = extent.unbind(1)
    seam = left.lerp(right, sampler.draw_uniform(0.3, 0.7))
    uniform = sampler.draw_uniform(0, 1)
    left = torch.where(uniform < probability / 2, seam, left)
    right = torch.where(uniform > 1 - probability / 2, seam, right)
    region = torch.stack([left, top, right, bottom], 1)
    foreground = LabelledEvents(windows.bitmasks, crop_labels(windows.labels, region))
    return _compose_windows(foreground, LabelledEvents(*(tensor.roll(1, 0) for tensor in windows)), region, sampler)


def mark_invisible_objects(windows: LabelledEvents, sampler: ParameterSampler) -> Tensor:
    """Return labels in which objects that cause almost no events are ignore regions."""
    is_active = ((windows.bitmasks[:, 0] | windows.bitmasks[:, 1]) != 0).float()
    rows, columns = _make_axis_masks(windows.labels, windows.bitmasks, sampler)
    active_count = ((columns.float() @ is_active.mT) * rows).sum(2)
    return mark_ignored(windows.labels, active_count < MIN_ACTIVE_FRACTION * compute_area(windows.labels))


def _compose_windows(
    foreground: LabelledEvents, background: LabelledEvents, region: Tensor, sampler: ParameterSampler
) -> LabelledEvents:
    """Return `foreground` inside `region` and `background` outside it, with the labels of both."""
    is_inside = make_mask(region, background.bitmasks, sampler)
    bitmasks = select_events(is_inside, foreground.bitmasks, background.bitmasks)
    return LabelledEvents(bitmasks, torch.cat([foreground.labels, apply_occlusion(background.labels, region)], 1))


def _make_axis_masks(boxes: Tensor, bitmasks: Tensor, sampler: ParameterSampler) -> tuple[Tensor, Tensor]:
    """Return which rows (..., H) and columns (..., W) of `bitmasks` lie inside each of `boxes`."""
    y = sampler.make_centres(bitmasks.shape[2])
    x = sampler.make_centres(bitmasks.shape[3])
    return (y >= boxes[..., 1:2]) & (y < boxes[..., 3:4]), (x >= boxes[..., 0:1]) & (x < boxes[..., 2:3])


def make_mask(region: Tensor, bitmasks: Tensor, sampler: ParameterSampler) -> Tensor:
    """Return (N, 1, H, W): whether each pixel of `bitmasks` lies inside the (N, 4) corners `region`."""
    rows, columns = _make_axis_masks(region, bitmasks, sampler)
    return rows[:, None, :, None] & columns[:, None, None]
