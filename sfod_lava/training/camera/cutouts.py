"""Paste recorded cut-outs into simulated windows.

A network can find a pasted object by the edge of its rectangle, which a real scene lacks. So the edges are blended, and
some cut-outs are surrounded by recorded background.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sfod_lava.events.boxes import IGNORE_CLASS_BASE
from sfod_lava.training.camera.boxes import apply_occlusion, clip_boxes, compute_sizes, crop_labels
from sfod_lava.training.camera.compositing import LabelledEvents, make_mask
from sfod_lava.training.camera.sampling import ParameterSampler

SCALE = (0.55, 1.3)  # input pixels per recorded pixel
AXIS_SCALE = (0.87, 1.15)  # a further factor for each axis
CONTEXT_PROBABILITY = 0.6
CONTEXT_MARGIN = 0.8  # the maximum on each side, as a fraction of the cut-out's size
# The fade ranges are distances from a region's centre, where 1 is the middle of a side.
CUTOUT_FADE = (0.9, 1.15)  # the cut-out's events fade out over this range
WINDOW_FADE_START = 0.7  # the window's events fade in from here
WINDOW_FADE_END = (0.9, 1.5)  # to a random distance in this range
CORNER_EXPONENT = 6  # of the distance's norm; 2 would give an ellipse


def insert_cutouts(
    windows: LabelledEvents, cutouts: Sequence[Tensor], mean_count: float, size: Tensor, sampler: ParameterSampler
) -> LabelledEvents:
    """Paste on average `mean_count` of `cutouts`, the fields of `Cutouts`, into each window of (2,) `size`."""
    max_count = math.ceil(mean_count)
    for _ in range(max_count):
        windows = _insert_cutout(windows, cutouts, mean_count / max_count, size, sampler)
    return windows


def _insert_cutout(
    windows: LabelledEvents, cutouts: Sequence[Tensor], probability: float, size: Tensor, sampler: ParameterSampler
) -> LabelledEvents:
    all_bitmasks, all_sizes, all_classes, _, _ = cutouts
    indices = _draw_indices(len(all_classes), sampler)
    bitmasks, sizes, classes = (field.index_select(0, indices) for field in (all_bitmasks, all_sizes, all_classes))
    scale = sampler.draw_log_uniform(*SCALE, 1) * sampler.draw_log_uniform(*AXIS_SCALE, 2)
    scale = scale.minimum(size / sizes)
    top_left = (size - sizes * scale) * sampler.draw_uniform(0, 1, 2)
    region = torch.cat([top_left, top_left + sizes * scale], 1) * sampler.draw_bernoulli(probability, 1)
    windows = _insert_context(windows, cutouts, region, scale, size, sampler)
    foreground = _tile_cutouts(bitmasks, sizes, top_left, scale, windows.bitmasks, sampler)
    labels = crop_labels(torch.cat([region, classes[:, None]], 1)[:, None], region)
    return _blend_windows(LabelledEvents(foreground, labels), windows, region, sampler)


def _insert_context(
    windows: LabelledEvents,
    cutouts: Sequence[Tensor],
    object_region: Tensor,
    scale: Tensor,
    size: Tensor,
    sampler: ParameterSampler,
) -> LabelledEvents:
    """Surround some of the (N, 4) `object_region` with background, which ignores the classes that `cutouts` lack."""
    all_bitmasks, all_sizes, _, background_indices, absent_classes = cutouts
    if not len(background_indices):
        return windows
    indices = background_indices.index_select(0, _draw_indices(len(background_indices), sampler))
    bitmasks, sizes = (field.index_select(0, indices) for field in (all_bitmasks, all_sizes))
    object_sizes = compute_sizes(object_region)
    margins = torch.cat([-object_sizes, object_sizes], 1) * sampler.draw_uniform(0, CONTEXT_MARGIN, 4)
    region = (object_region + margins) * sampler.draw_bernoulli(CONTEXT_PROBABILITY, 1)
    region = clip_boxes(region[:, None], functional.pad(size, (2, 0))[None])[:, 0]
    foreground = _tile_cutouts(bitmasks, sizes, size * sampler.draw_uniform(0, 1, 2), scale, windows.bitmasks, sampler)
    codes = (IGNORE_CLASS_BASE - absent_classes).expand(sampler.batch_size, -1)
    labels = torch.cat([region[:, None].expand(-1, len(absent_classes), -1), codes[..., None]], 2)
    return _blend_windows(LabelledEvents(foreground, crop_labels(labels, region)), windows, region, sampler)


def _draw_indices(count: int, sampler: ParameterSampler) -> Tensor:
    """Return one index below `count` for each window."""
    return torch.randint(count, (sampler.batch_size,), device=sampler.device)


def _tile_cutouts(
    bitmasks: Tensor, sizes: Tensor, origin: Tensor, scale: Tensor, windows: Tensor, sampler: ParameterSampler
) -> Tensor:
    """Return bitmasks shaped like `windows`, filled with reflections of cut-outs whose top left is at `origin`.

    `sizes`, `origin` and `scale` are (N, 2). Half of the cut-outs are mirrored.
    """
    height, width = windows.shape[2:]
    rows = (sampler.make_centres(height) - origin[:, 1:]) / scale[:, 1:]
    columns = (sampler.make_centres(width) - origin[:, :1]) / scale[:, :1]
    columns = columns + sizes[:, :1] * sampler.draw_bernoulli(0.5, 1)
    rows = _reflect_coordinates(rows, sizes[:, 1:])
    columns = _reflect_coordinates(columns, sizes[:, :1])
    bitmasks = bitmasks.gather(2, rows[:, None, :, None].expand(-1, 2, -1, bitmasks.shape[3]))
    return bitmasks.gather(3, columns[:, None, None].expand(-1, 2, height, -1))


def _reflect_coordinates(coordinates: Tensor, lengths: Tensor) -> Tensor:
    """Return the pixel indices in [0, `lengths`) of `coordinates`, which are reflected at both ends."""
    reflected = lengths - (coordinates % (2 * lengths) - lengths).abs()
    return reflected.minimum(lengths - 1).long()


def _blend_windows(
    foreground: LabelledEvents, background: LabelledEvents, region: Tensor, sampler: ParameterSampler
) -> LabelledEvents:
    """Return `foreground` inside the (N, 4) `region`, with a dithered transition to `background`, and both labels."""
    height, width = background.bitmasks.shape[2:]
    radii = (compute_sizes(region) / 2).clamp(min=1e-3)  # an empty region then contains no pixel
    centres = region[:, :2] + radii
    x_power = ((sampler.make_centres(width) - centres[:, :1]) / radii[:, :1]) ** CORNER_EXPONENT
    y_power = ((sampler.make_centres(height) - centres[:, 1:]) / radii[:, 1:]) ** CORNER_EXPONENT
    distance = (y_power[:, None, :, None] + x_power[:, None, None]).log_().div_(CORNER_EXPONENT).exp_()
    dither = torch.rand(height, width, device=sampler.device)
    fade_start, fade_end = CUTOUT_FADE
    has_foreground = distance < fade_start + dither * (fade_end - fade_start)
    has_foreground &= make_mask(region, background.bitmasks, sampler)
    fade_length = sampler.draw_uniform(*WINDOW_FADE_END, 1, 1, 1) - WINDOW_FADE_START
    has_background = distance > WINDOW_FADE_START + dither * fade_length
    bitmasks = (foreground.bitmasks * has_foreground) | (background.bitmasks * has_background)
    return LabelledEvents(bitmasks, torch.cat([foreground.labels, apply_occlusion(background.labels, region)], 1))
