"""Track ids for the boxes of consecutive windows."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from sfod_lava.events.boxes import Boxes
from sfod_lava.graph.nodes import Array
from sfod_lava.heads.box_geometry import compute_iou

MIN_IOU = 0.2
MAX_MISSED_WINDOWS = 5
VELOCITY_GAIN = 0.5  # the weight of the latest displacement in a track's velocity
TRACK = np.dtype([("id", int), ("class", int), ("corners", float, 4), ("velocity", float, 4), ("age", int)])


class BoxTracker:
    """Matches boxes to tracks of the same class, by their IoU with a constant-velocity prediction."""

    def __init__(self) -> None:
        self._tracks = np.zeros(0, TRACK)  # `age` is the number of windows since `corners` was measured
        self._next_id = 1

    def clear_tracks(self) -> None:
        """End all tracks. Their ids are not reused."""
        self._tracks = self._tracks[:0]

    def assign_ids(self, boxes: Boxes) -> Array:
        """Return the track id, from 1, of each of the next window's `boxes`. An unmatched box starts a track."""
        tracks = self._tracks
        tracks["age"] += 1
        predicted_corners = tracks["corners"] + tracks["velocity"] * tracks["age"][:, None]
        iou = compute_iou(boxes.corners[:, None], predicted_corners)
        iou[(iou < MIN_IOU) | (boxes.classes[:, None] != tracks["class"])] = 0
        assignment = np.array(linear_sum_assignment(iou, maximize=True))
        box_indices, track_indices = assignment[:, iou[tuple(assignment)] > 0]
        matched = tracks[track_indices]
        errors = (boxes.corners[box_indices] - predicted_corners[track_indices]) / matched["age"][:, None]

        updated = np.zeros(len(boxes.classes), TRACK)
        updated["class"] = boxes.classes
        updated["corners"] = boxes.corners
        updated["velocity"][box_indices] = matched["velocity"] + VELOCITY_GAIN * errors
        updated["id"][box_indices] = matched["id"]
        new_indices = np.flatnonzero(updated["id"] == 0)
        updated["id"][new_indices] = self._next_id + np.arange(len(new_indices))
        self._next_id += len(new_indices)
        missed = np.delete(tracks, track_indices)
        self._tracks = np.concatenate([updated, missed[missed["age"] <= MAX_MISSED_WINDOWS]])
        return updated["id"].copy()
