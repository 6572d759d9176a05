"""A batch's boxes as one tensor of fixed shape, so that a training step needs nothing from the host."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sfod_lava.events.boxes import IGNORE, IGNORE_CLASS_BASE, PADDING, Boxes

__all__ = ["IGNORE", "IGNORE_CLASS_BASE", "PADDING", "pad_boxes"]

MIN_ROW_COUNT = 8


def pad_boxes(images: Sequence[Boxes]) -> Tensor:
    """Return float (N, rows, 5) labels: left, top, right and bottom in pixels, then the class.

    The row count is a power of two, which keeps the number of distinct batch shapes small.
    """
    box_count = max(MIN_ROW_COUNT, *(len(boxes.classes) for boxes in images))
    row_count = 1 << (box_count - 1).bit_length()
    labels = np.zeros((len(images), row_count, 5), np.float32)
    labels[..., 4] = PADDING
    for rows, boxes in zip(labels, images, strict=True):
        rows[: len(boxes.classes)] = np.column_stack([boxes.corners, boxes.classes])
    return torch.from_numpy(labels)
