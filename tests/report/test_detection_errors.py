from types import SimpleNamespace

import numpy as np
from PIL import Image

from sfod_lava.evaluation.metrics import compute_precision_curves
from sfod_lava.events.boxes import NO_BOXES, Boxes
from sfod_lava.report.detection_errors import find_missed_labels, select_worst_samples


def create_boxes(lefts, scores=1.0, classes=0):
    corners = np.array([[left, 0, left + 10, 10] for left in lefts], np.float32)
    return Boxes(corners, np.resize(classes, len(lefts)), np.resize(np.float32(scores), len(lefts)))


def test_a_label_needs_a_confident_overlapping_detection_of_its_class():
    labels = create_boxes([0, 20, 40, 60])
    detections = create_boxes([1, 20, 40, 66], scores=[0.9, 0.1, 0.9, 0.9], classes=[0, 0, 1, 0])
    assert find_missed_labels(labels, detections).tolist() == [False, True, True, True]


def test_the_worst_sample_of_every_recording_precedes_any_second_sample():
    label_counts = [("a", 2), ("a", 3), ("b", 1), ("c", 1)]
    samples = [SimpleNamespace(windows=name, label=create_boxes(range(0, 20 * n, 20))) for name, n in label_counts]
    assert select_worst_samples(samples, [NO_BOXES] * 3 + [create_boxes([0])], 12) == [1, 2, 0]


def test_a_precision_curve_is_zero_beyond_the_maximum_recall():
    sample = SimpleNamespace(label=create_boxes([0, 20]), protocol=None, ignore_regions=None, class_names=["car"])
    curve = compute_precision_curves([sample], [create_boxes([50, 0], scores=[0.9, 0.8])])["car"]
    np.testing.assert_allclose(curve, [0.5] * 51 + [0] * 50)


def test_evaluate_draws_the_figure_and_does_not_overwrite_an_existing_file(finished_run, scenes, tmp_path, command):
    path = tmp_path / "errors.png"
    assert command("evaluate", finished_run.network, scenes, "-o", path)[0] == 0
    assert Image.open(path).size == (1300, 1300)
    path.write_text("notes")
    status, message = command("evaluate", finished_run.network, scenes, "-o", path)
    assert status == 2
    assert "--overwrite" in message
    assert path.read_text() == "notes"
    assert "only a detector" in command("evaluate", "ncars", scenes, "-o", tmp_path / "other.png")[1]
