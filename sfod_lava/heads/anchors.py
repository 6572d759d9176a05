"""A head's anchors for one input size. The methods accept NumPy arrays and torch tensors."""

from collections.abc import Sequence

import numpy as np

from sfod_lava.graph.head import AnyArray, Head
from sfod_lava.graph.network import Encoder
from sfod_lava.graph.nodes import Array, Shape
from sfod_lava.heads.box_geometry import get_array_module


class Anchors:
    """The anchors that `head` creates for the input of `encoder` and feature maps of (C, H, W) `level_shapes`."""

    def __init__(self, head: Head, encoder: Encoder, level_shapes: Sequence[Shape]) -> None:
        self.head = head
        self._input_size = (encoder.width, encoder.height)
        self.boxes: Array = head.create_anchors(self._input_size, level_shapes).astype(np.float32)
        self._device_boxes: dict[tuple[str, object], AnyArray] = {}

    def get_boxes(self, like: AnyArray) -> AnyArray:
        """Return the (anchors, 4) corners in the array library and on the device of `like`.

        Only the first call for a device copies, as CUDA graphs require.
        """
        xp = get_array_module(like)
        key = (xp.__name__, like.device)
        if key not in self._device_boxes:
            self._device_boxes[key] = xp.asarray(self.boxes, device=like.device)
        return self._device_boxes[key]

    def encode_boxes(self, boxes: AnyArray) -> AnyArray:
        """Return the offsets from each anchor to (N, anchors, 4) corner `boxes`."""
        return self.head.encode_boxes(boxes, self.get_boxes(boxes))

    def decode_boxes(self, offsets: AnyArray) -> AnyArray:
        """Return the corner boxes, in input pixels, for (N, anchors, offset_count) `offsets`."""
        return self.head.decode_boxes(offsets, self.get_boxes(offsets))

    def clip_boxes(self, boxes: AnyArray) -> AnyArray:
        """Return (..., 4) corner `boxes` clipped to the input."""
        width, height = self._input_size
        coordinates = [boxes[..., 0::2].clip(0, width), boxes[..., 1::2].clip(0, height)]
        return get_array_module(boxes).stack(coordinates, -1).reshape(boxes.shape)

    def split_predictions(self, level_outputs: Sequence[AnyArray]) -> tuple[AnyArray, AnyArray]:
        """Return (N, anchors, classes) logits and (N, anchors, offset_count) offsets from (N, C, H, W) outputs."""
        xp = get_array_module(level_outputs[0])
        sample_count = len(level_outputs[0])
        rows = xp.concatenate([xp.moveaxis(output, 1, -1).reshape(sample_count, -1) for output in level_outputs], 1)
        predictions = rows.reshape(sample_count, len(self.boxes), -1)
        return predictions[..., self.head.offset_count :], predictions[..., : self.head.offset_count]
