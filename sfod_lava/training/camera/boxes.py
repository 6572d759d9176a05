"""Label rows under cropping and occlusion. `labels` are (N, rows, 5), and a `region` is (N, 4) corners, in pixels."""

import torch
from torch import Tensor

from sfod_lava.datasets.protocols import EvaluationProtocol
from sfod_lava.events.boxes import IGNORE, IGNORE_CLASS_BASE, PADDING

MIN_VISIBLE_CROPPED = 0.35  # of a box's area
MIN_VISIBLE_CLOSE_UP = 0.15  # of a box that spans the region's height
MIN_VISIBLE_OCCLUDED = 0.5


def compute_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) width and height of `boxes`, clamped to at least 0."""
    return (boxes[..., 2:4] - boxes[..., :2]).clamp(min=0)


def compute_area(boxes: Tensor) -> Tensor:
    sizes = compute_sizes(boxes)
    return sizes[..., 0] * sizes[..., 1]


def clip_boxes(boxes: Tensor, region: Tensor) -> Tensor:
    """Return the (N, rows, 4) parts of `boxes` inside `region`."""
    corners = boxes[..., :4].unflatten(2, (2, 2))
    return corners.clamp(region[:, None, None, :2], region[:, None, None, 2:]).flatten(2)


def mark_ignored(labels: Tensor, condition: Tensor) -> Tensor:
    """Turn the objects where (N, rows) `condition` holds into ignore regions of their class."""
    classes = labels[..., 4]
    classes = torch.where(condition & (classes >= 0), IGNORE_CLASS_BASE - classes, classes)
    return torch.cat([labels[..., :4], classes[..., None]], 2)


def crop_labels(labels: Tensor, region: Tensor) -> Tensor:
    """Clip `labels` to `region`. A mostly hidden object becomes an ignore region, and an empty box becomes padding."""
    boxes = clip_boxes(labels, region)
    is_close_up = compute_sizes(boxes)[..., 1] >= 0.9 * compute_sizes(region)[:, 1:]
    min_area = compute_area(labels) * torch.where(is_close_up, MIN_VISIBLE_CLOSE_UP, MIN_VISIBLE_CROPPED)
    return _replace_boxes(labels, boxes, compute_area(boxes) < min_area)


def apply_occlusion(labels: Tensor, region: Tensor) -> Tensor:
    """Return `labels` occluded by `region`. A box shrinks where the region covers one of its edges completely."""
    low = labels[..., :2]
    high = labels[..., 2:4]
    region_low = region[:, None, :2]
    region_high = region[:, None, 2:]
    covers_low = region_low <= low
    covers_high = region_high >= high
    spans_other_axis = (covers_low & covers_high).flip(2)
    low = torch.where(spans_other_axis & covers_low, low.maximum(region_high), low)
    high = torch.where(spans_other_axis & covers_high, high.minimum(region_low), high)
    is_hidden = compute_area(clip_boxes(labels, region)) > (1 - MIN_VISIBLE_OCCLUDED) * compute_area(labels)
    return _replace_boxes(labels, torch.cat([low, high], 2), is_hidden)


def mark_small_objects(labels: Tensor, protocol: EvaluationProtocol) -> Tensor:
    """Turn the objects below the minimum side or diagonal of `protocol` into ignore regions."""
    sizes = compute_sizes(labels)
    is_small = (sizes.amin(2) < protocol.min_size) | (sizes.square().sum(2) < protocol.min_diagonal**2)
    return mark_ignored(labels, is_small)


def truncate_label_rows(labels: Tensor, row_count: int) -> Tensor:
    """Return at most `row_count` rows per window: objects before ignore regions, and large boxes before small ones.

    The last row becomes an IGNORE region that encloses all the remaining boxes.
    """
    if labels.shape[1] <= row_count:
        return labels
    classes = labels[..., 4]
    priority = compute_area(labels).log1p() + 100 * (classes >= 0) - 100 * (classes == PADDING)
    labels = labels.gather(1, priority.argsort(dim=1, descending=True, stable=True)[..., None].expand(-1, -1, 5))
    overflow = labels[:, row_count - 1 :]
    is_padding = overflow[..., 4:] == PADDING
    low = torch.where(is_padding, overflow[:, :1, :2], overflow[..., :2]).amin(1, keepdim=True)
    high = torch.where(is_padding, overflow[:, :1, 2:4], overflow[..., 2:4]).amax(1, keepdim=True)
    last_row = torch.cat([low, high, torch.where(is_padding[:, :1], overflow[:, :1, 4:], IGNORE)], 2)
    return torch.cat([labels[:, : row_count - 1], last_row], 1)


def _replace_boxes(labels: Tensor, boxes: Tensor, is_hidden: Tensor) -> Tensor:
    classes = labels[..., 4].masked_fill(compute_area(boxes) <= 0, PADDING)
    return mark_ignored(torch.cat([boxes, classes[..., None]], 2), is_hidden)
