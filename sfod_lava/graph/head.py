"""The interface of a detection head. `sfod_lava.heads` has the implementations and their registry."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from pydantic import Field, PositiveInt

from sfod_lava.errors import InputError
from sfod_lava.files import Settings
from sfod_lava.graph.nodes import Array, Shape

type AnyArray = Any  # a NumPy array or a torch tensor


class Head(Settings):
    """What a detector predicts from its feature maps, and how those predictions become boxes.

    Each feature map (level) passes through batch norm and one convolution. For each anchor of a pixel in turn, the
    convolution outputs `offset_count` box offsets and one logit per class. An anchor-free head has one anchor per
    pixel: its grid cell. The trainable layers, the exported arrays and the MAC count follow from these shapes.

    A subclass's fields are the keys of `[model.decoder]` in a recipe, and are stored in checkpoints and NetX files.
    Its module must not import torch at the top level, because inference on the CPU runs without torch.
    """

    kernel_size: ClassVar[int] = 3  # must be odd
    offset_count: ClassVar[int] = 4

    min_score: float = Field(default=0.01, ge=0, le=1)
    candidates: PositiveInt = 200  # per class, before non-maximum suppression
    nms_iou: float = Field(default=0.45, ge=0, le=1)
    max_boxes: PositiveInt = 100

    @property
    @abstractmethod
    def level_count(self) -> int:
        """The number of feature maps that the head reads."""

    @property
    def box_coding(self) -> object:
        """A value that is equal for two heads if they decode offsets identically, as a teacher and its student must."""
        return type(self)

    def check_level_count(self, level_count: int) -> None:
        """Raise ValueError unless the head reads `level_count` feature maps."""
        if level_count != self.level_count:
            raise ValueError(f"decoder has {self.level_count} levels, but the backbone has {level_count} feature maps")

    def count_anchors_per_pixel(self, level_index: int) -> int:
        return 1

    def count_output_channels(self, level_index: int, class_count: int) -> int:
        return self.count_anchors_per_pixel(level_index) * (self.offset_count + class_count)

    @abstractmethod
    def create_anchors(self, input_size: tuple[int, int], level_shapes: Sequence[Shape]) -> Array:
        """Return the (anchors, 4) corners in input pixels, ordered by level, row, column and anchor.

        `input_size` is (width, height), and `level_shapes` holds the (C, H, W) of each feature map.
        """

    @abstractmethod
    def decode_boxes(self, offsets: AnyArray, anchors: AnyArray) -> AnyArray:
        """Return (..., anchors, 4) corners for (..., anchors, offset_count) `offsets` from (anchors, 4) `anchors`.

        Training passes torch tensors and inference passes NumPy arrays; `get_array_module` serves both.
        """

    def encode_boxes(self, boxes: AnyArray, anchors: AnyArray) -> AnyArray:
        """Return the offsets that `decode_boxes` maps to `boxes`. Only the "ssd" loss requires this method."""
        raise InputError(f"{type(self).__name__} has no encode_boxes; set training.detection_loss = 'aligned'")

    def compute_loss(
        self,
        anchors: Any,
        logits: AnyArray,
        offsets: AnyArray,
        labels: AnyArray,
        default_loss: Callable[[Any, AnyArray, AnyArray, AnyArray], AnyArray],
    ) -> AnyArray:
        """Return the scalar training loss. Override this to replace or extend `default_loss`.

        Args:
            anchors: the model's `sfod_lava.heads.anchors.Anchors`.
            logits: an (N, anchors, classes) tensor.
            offsets: an (N, anchors, offset_count) tensor.
            labels: (N, rows, 5) corners and class ids. A row with a negative id is padding or an ignore region.
            default_loss: the loss that `training.detection_loss` selects, a function of the other four arguments.
        """
        return default_loss(anchors, logits, offsets, labels)
