"""Bounding boxes: labels and detections."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.graph.nodes import Array

BOX_RECORD = np.dtype(
    {
        "names": ["t", "x", "y", "w", "h", "class_id", "track_id", "class_confidence"],
        "formats": ["<i8", "<f4", "<f4", "<f4", "<f4", "<u4", "<u4", "<f4"],
        "itemsize": 40,
    }
)
MAX_CORNER = 1 << 24

# Values of a label row's class column that are not classes.
IGNORE = -1  # detections in this region count neither as true nor as false positives
PADDING = -2  # an unused row
IGNORE_CLASS_BASE = -10  # IGNORE_CLASS_BASE - c means IGNORE for class c only


def create_box_records(rows: Sequence[tuple[float, ...]] | Array) -> Array:
    """Return `rows` as an array of `BOX_RECORD`, with zeroed padding bytes.

    NumPy would leave the padding uninitialised, which would make saved files and their digests nondeterministic.
    """
    records: Array = np.zeros(len(rows), BOX_RECORD)
    values = np.asarray(rows, BOX_RECORD)
    for name in BOX_RECORD.names or ():
        records[name] = values[name]
    return records


class Boxes(NamedTuple):
    """The bounding boxes of one image, with a class id and a confidence score for each."""

    corners: Array  # (n, 4): left, top, right, bottom
    classes: Array
    scores: Array

    @staticmethod
    def from_labels(path: Path, corners: Array, classes: Array) -> "Boxes":
        """Validate the labels read from `path`, and return them as boxes with a score of 1."""
        is_valid_id = (classes >= 0) & (classes < 1 << 31) & (np.floor(classes) == classes)
        if not (np.abs(corners) < MAX_CORNER).all() or not is_valid_id.all():
            raise InputError(
                f"{path}: box corners must be finite pixel coordinates below {MAX_CORNER:,}, and class ids must be "
                "integers from 0; correct them"
            )
        return Boxes(corners.astype(np.float32), classes.astype(np.int64), np.ones(len(classes), np.float32))

    @property
    def xywh(self) -> Array:
        """(n, 4): left, top, width and height."""
        return np.hstack([self.corners[:, :2], self.corners[:, 2:] - self.corners[:, :2]])

    def create_coco_annotations(
        self, image_id: int, annotation_ids: Iterator[int], is_crowd: bool = False
    ) -> list[dict[str, Any]]:
        """Return a COCO annotation for each box in the image `image_id`, consuming one of `annotation_ids` for each."""
        rows = zip(self.xywh.tolist(), self.classes.tolist(), self.scores.tolist(), strict=True)
        shared_fields = {"image_id": image_id, "iscrowd": int(is_crowd)}
        return [
            {"id": next(annotation_ids), "category_id": class_id, "bbox": box, "area": box[2] * box[3], "score": score}
            | shared_fields
            for box, class_id, score in rows
        ]

    def select_rows(self, index: Array) -> "Boxes":
        """Return the boxes selected by `index`: a boolean mask, an index array or a slice."""
        return Boxes(*(field[index] for field in self))

    def rescale_corners(self, source_size: tuple[int, int], target_size: tuple[int, int]) -> "Boxes":
        """Return the boxes rescaled from an image of `source_size` to one of `target_size`, both (width, height)."""
        return self._replace(
            corners=(self.corners * np.tile(np.divide(target_size, source_size), 2)).astype(np.float32)
        )


NO_BOXES = Boxes(np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, np.float32))


def concatenate_boxes(parts: Iterable[Boxes]) -> Boxes:
    return Boxes(*map(np.concatenate, zip(NO_BOXES, *parts, strict=True)))
