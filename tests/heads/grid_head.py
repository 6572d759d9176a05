"""An anchor-free head in one file, as a user would add it."""

import numpy as np

from sfod_lava.graph.head import Head
from sfod_lava.heads.box_geometry import convert_to_centres_and_sizes, get_array_module


class GridHead(Head):
    """Each grid cell predicts the log distances from its centre to a box's four edges, in cell sizes."""

    kernel_size = 1

    levels: int = 2
    offset_penalty: float = 0

    @property
    def level_count(self):
        return self.levels

    def create_anchors(self, input_size, level_shapes):
        cells = [
            np.array([column, row, column + 1, row + 1]) / np.tile([width, height], 2)
            for _, height, width in level_shapes
            for row in range(height)
            for column in range(width)
        ]
        return np.array(cells) * np.tile(input_size, 2)

    def decode_boxes(self, offsets, anchors):
        xp = get_array_module(offsets)
        centres, sizes = convert_to_centres_and_sizes(anchors)
        distances = xp.exp(offsets.clip(max=4))
        return xp.concatenate([centres - sizes * distances[..., :2], centres + sizes * distances[..., 2:]], -1)

    def compute_loss(self, anchors, logits, offsets, labels, default_loss):
        return default_loss(anchors, logits, offsets, labels) + self.offset_penalty * offsets.square().mean()
