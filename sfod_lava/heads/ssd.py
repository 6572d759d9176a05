"""The head of SSD (Liu et al. 2016), with the same default boxes and box coding as torchvision's."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from sfod_lava.graph.head import AnyArray, Head
from sfod_lava.graph.nodes import Array, Shape
from sfod_lava.heads.box_geometry import (
    convert_to_centres_and_sizes,
    convert_to_corners,
    get_array_module,
    split_pairs,
)

MAX_RATIOS_PER_LEVEL = 16
MIN_BOX_SIZE = 1e-3  # pixels; keeps the logarithm of an empty box finite
MAX_LOG_SCALE = math.log(1000 / 16)  # keeps the exponential of a predicted size finite

AspectRatios = Annotated[tuple[PositiveFloat, ...], Field(max_length=MAX_RATIOS_PER_LEVEL)]


class SsdHead(Head):
    """Each pixel has two square default boxes, and a wide and a tall one for each of its level's aspect ratios."""

    aspect_ratios: tuple[AspectRatios, ...] = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))  # one list per level
    scales: tuple[PositiveFloat, PositiveFloat] = (0.05, 0.8)  # of the first and last level, relative to the input
    box_weights: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = (10, 10, 5, 5)  # x, y, w, h

    @property
    def level_count(self) -> int:
        return len(self.aspect_ratios)

    @property
    def box_coding(self) -> object:
        return type(self), self.box_weights

    def check_level_count(self, level_count: int) -> None:
        if level_count != self.level_count:
            raise ValueError(
                f"decoder.aspect_ratios needs one list for each of the head's {level_count} levels, "
                f"got {self.level_count}"
            )

    def count_anchors_per_pixel(self, level_index: int) -> int:
        return 2 + 2 * len(self.aspect_ratios[level_index])

    def create_anchors(self, input_size: tuple[int, int], level_shapes: Sequence[Shape]) -> Array:
        levels = []
        for level_index, (_, height, width) in enumerate(level_shapes):
            axes = [(np.arange(size, dtype=np.float32) + 0.5) / size for size in (width, height)]
            centres = np.stack(np.meshgrid(*axes), -1).reshape(-1, 1, 2)
            levels.append(convert_to_corners(centres, self._compute_anchor_sizes(level_index)).reshape(-1, 4))
        return np.concatenate(levels) * np.array(input_size * 2, np.float32)

    def _compute_anchor_sizes(self, level_index: int) -> Array:
        """Return the (anchors per pixel, 2) widths and heights, as fractions of the input."""
        scale, next_scale = self._compute_level_scales()[level_index : level_index + 2]
        intermediate_scale = math.sqrt(scale * next_scale)
        sizes = [(scale, scale), (intermediate_scale, intermediate_scale)]
        for ratio in self.aspect_ratios[level_index]:
            width = scale * math.sqrt(ratio)
            height = scale / math.sqrt(ratio)
            sizes += [(width, height), (height, width)]
        return np.array(sizes, np.float32).clip(max=1)

    def _compute_level_scales(self) -> list[float]:
        """Return the scale of each level, and one more that bounds the last level's intermediate scale."""
        first, last = self.scales
        if self.level_count == 1:
            return [first, last]
        return [first + (last - first) * index / (self.level_count - 1) for index in range(self.level_count)] + [1.0]

    def decode_boxes(self, offsets: AnyArray, anchors: AnyArray) -> AnyArray:
        xp = get_array_module(offsets)
        anchor_centres, anchor_sizes = convert_to_centres_and_sizes(anchors)
        shifts, log_scales = split_pairs(offsets / self._create_box_weights(offsets))
        sizes = anchor_sizes * xp.exp(log_scales.clip(max=MAX_LOG_SCALE))
        return convert_to_corners(anchor_centres + anchor_sizes * shifts, sizes)

    def encode_boxes(self, boxes: AnyArray, anchors: AnyArray) -> AnyArray:
        xp = get_array_module(boxes)
        anchor_centres, anchor_sizes = convert_to_centres_and_sizes(anchors)
        centres, sizes = convert_to_centres_and_sizes(boxes)
        shifts = (centres - anchor_centres) / anchor_sizes
        log_scales = xp.log(sizes.clip(min=MIN_BOX_SIZE) / anchor_sizes)
        offsets = xp.concatenate([shifts, log_scales], -1)
        return offsets * self._create_box_weights(offsets)

    def _create_box_weights(self, like: AnyArray) -> AnyArray:
        """Return `box_weights` with the dtype and device of `like`, without a copy that a CUDA graph would reject."""
        xp = get_array_module(like)
        return xp.stack([xp.full((), weight, dtype=like.dtype, device=like.device) for weight in self.box_weights])
