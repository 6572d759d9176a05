"""Each protocol's scores, compared with those of the project that defines it."""

import numpy as np
import pytest

from sfod_lava.datasets.samples import DataSet
from sfod_lava.evaluation.metrics import score_predictions
from sfod_lava.events.boxes import Boxes, create_box_records
from tests.support.labelled_sets import GEN1, MPX, SMALL, write_pair
from tests.support.recordings import generate_events

CLASSES = {GEN1: ["car", "pedestrian"], MPX: ["pedestrian", "two wheeler", "car"]}


def create_test_data(sensor):
    """Return events, label rows and detection records that cover every box and time that the protocols distinguish."""
    rng = np.random.default_rng(1)
    interval_us, scale, class_count = (125_000, 1, 2) if sensor == GEN1 else (33_333, 2, 5)
    labels = []
    detections = []
    for time in range(75_000, 120 * interval_us, interval_us):
        for _ in range(rng.integers(1, 4)):
            size = rng.integers(4, 60 * scale, 2)
            corner = rng.integers(-size // 2, np.array(sensor) - size // 2)
            if rng.random() < 0.3:
                corner[0] = sensor.width - size[0] + rng.integers(3)
            class_id = rng.integers(class_count)
            labels.append((time, *corner, *size, class_id, rng.integers(4)))
            for error in (2, 12):
                box = (np.r_[corner, corner + size] + rng.uniform(-error, error, 4)).clip(0, np.tile(sensor, 2))
                confidence = rng.random() + 1 / error
                detections.append((time, *box[:2], *(box[2:] - box[:2]), class_id % 3, 0, confidence))
    events = generate_events(40_000, duration=120 * interval_us, sensor=sensor)
    return events.select_rows((events.t > 60_000) & (events.t // 400_000 != 5)), labels, create_box_records(detections)


# mAP and mAP@0.5 from each project's code, at the commits in docs/evaluation.md, on `create_test_data`'s boxes.
# SFOD's label ids were shifted to start at 1. At 1280x720, Prophesee's script used three classes and no time tolerance.
REFERENCE_SCORES = [
    ("prophesee", GEN1, (0.5136005, 0.7608839)),
    ("rvt", GEN1, (0.6140116, 0.8579716)),
    ("sfod-code", GEN1, (0.5781362, 0.7466132)),
    ("prophesee", MPX, (0.4723059, 0.6137362)),
    ("rvt", MPX, (0.7345815, 0.8226662)),
]


@pytest.mark.parametrize(("protocol", "sensor", "expected"), REFERENCE_SCORES)
def test_scores_equal_those_of_the_named_project(protocol, sensor, expected, tmp_path):
    events, labels, records = create_test_data(sensor)
    write_pair(tmp_path / "test", labels, sensor=sensor, events=events)
    samples = DataSet(tmp_path).list_samples("test", SMALL, CLASSES[sensor], protocol)
    detections = []
    for sample in samples:
        rows = records[records["t"] == sample.start + SMALL.window_us]
        corners = np.stack([rows["x"], rows["y"], rows["x"] + rows["w"], rows["y"] + rows["h"]], 1)
        detections.append(Boxes(corners, rows["class_id"].astype(int), rows["class_confidence"]))
    scores = score_predictions(samples, detections)
    assert (scores["map"], scores["map50"]) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("protocol", "test_counts", "training_counts"),
    [
        ("sfod-paper", [2] * 4, [2] * 4),
        ("RVT", [2], [2, 2]),
        ("sfod-code", [1] * 3, [3] * 3),
        ("prophesee", [1] * 3, [1] * 3),
        ("all", [3] * 4, [3] * 4),
    ],
)
def test_each_protocol_filters_boxes_and_times(protocol, test_counts, training_counts, tmp_path):
    events = generate_events(2000, duration=900_000, sensor=GEN1)
    sizes = [(15, 40), (40, 40), (21, 21)]
    rows = [
        (time, 5, 5, *size, 0, track_id)
        for time in (90_000, 400_000, 700_000, 899_000)
        for track_id, size in enumerate(sizes)
    ]
    for split, expected in (("test", test_counts), ("train", training_counts)):
        write_pair(tmp_path / split, rows, events=events.select_rows(events.t // 100_000 != 6))
        samples = DataSet(tmp_path).list_samples(split, SMALL, ["car"], protocol)
        assert [len(sample.label.classes) for sample in samples] == expected


def test_training_clips_boxes_under_a_protocol_that_scores_them_unclipped(tmp_path):
    for split, expected in (("test", [-20, 5, 40, 45]), ("train", [0, 5, 40, 45])):
        write_pair(tmp_path / split, [(200_000, -20, 5, 60, 40, 0)])
        (sample,) = DataSet(tmp_path).list_samples(split, SMALL, ["car"], "prophesee")
        assert sample.label.corners.tolist() == [expected]


def test_a_box_of_exactly_the_minimum_size_counts_at_any_position(tmp_path):
    write_pair(tmp_path / "test", [(200_000, x, 5, 20, 40, 0) for x in np.arange(0.1, 280, 0.7)])
    (sample,) = DataSet(tmp_path).list_samples("test", SMALL, ["car"], "prophesee")
    assert len(sample.label.classes) == 400


def test_a_time_with_only_other_classes_is_scored_but_not_trained_on(tmp_path):
    for split, expected in (("test", [1, 0]), ("train", [1])):
        write_pair(tmp_path / split, [(200_000, 5, 5, 40, 40, 0), (300_000, 5, 5, 40, 40, 1)])
        assert [
            len(sample.label.classes) for sample in DataSet(tmp_path).list_samples(split, SMALL, ["car"])
        ] == expected
