"""Other tools can read the output files of `simulate`, and compute the same scores."""

import json

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sfod_lava import api
from sfod_lava.errors import InputError
from sfod_lava.evaluation.metrics import compute_average_precision
from sfod_lava.events.boxes import Boxes


def test_all_formats_have_the_same_boxes_and_the_video_has_every_window(finished_run, scenes, tmp_path):
    api.simulate(finished_run.network, next(scenes.glob("test/*.dat")), tmp_path, video=tmp_path / "a.mp4")
    lines = [json.loads(line) for line in (tmp_path / "detections.jsonl").read_text().splitlines()]
    expected = [(line["end_us"], *box["xywh"], box["score"]) for line in lines for box in line["boxes"]]
    coco = COCO(tmp_path / "detections.coco.json")
    rows = np.load(tmp_path / "detections_bbox.npy")
    coco_rows = [(coco.imgs[box["image_id"]]["end_us"], *box["bbox"], box["score"]) for box in coco.anns.values()]
    for actual in (coco_rows, rows[["t", "x", "y", "w", "h", "class_confidence"]].tolist()):
        np.testing.assert_allclose(actual, expected, atol=0.006, rtol=0)
    assert expected
    assert rows.itemsize == 40
    assert [category["name"] for category in coco.cats.values()] == ["car", "pedestrian"]
    video = cv2.VideoCapture(str(tmp_path / "a.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (3, 10)
    assert video.read()[1].std() > 10


def test_a_data_sets_boxes_are_named_as_prophesees_scorer_expects(finished_run, scenes):
    file_names = sorted(path.name for path in (finished_run.network.parent / "detections").iterdir())
    assert file_names == sorted(path.name for path in scenes.glob("test/*_bbox.npy"))


def test_a_video_that_cannot_be_written_is_rejected_before_the_run(finished_run, scenes, tmp_path):
    with pytest.raises(InputError, match="mp4"):
        api.simulate(finished_run.network, scenes, tmp_path / "out", video=tmp_path / "a.gif")
    assert not list(tmp_path.rglob("*.*"))


def create_boxes(xywh, classes, scores):
    return Boxes(np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]), classes, scores)


@pytest.mark.parametrize("seed", range(3))
def test_map_equals_that_of_pycocotools(seed, tmp_path):
    rng = np.random.default_rng(seed)
    labels = []
    detections = []
    coco_labels = []
    coco_detections = []
    for image_id in range(20):
        box_count = rng.integers(4)
        label_xywh = rng.uniform(10, 90, (box_count, 4))
        classes = rng.integers(3, size=box_count)
        detection_xywh = np.abs(np.tile(label_xywh, (3, 1)) + rng.normal(0, 5, (3 * box_count, 4)))
        scores = rng.random(3 * box_count)
        labels.append(create_boxes(label_xywh, classes, np.zeros_like(classes)))
        detections.append(create_boxes(detection_xywh, np.tile(classes, 3), scores))
        for bbox, class_id in zip(label_xywh.tolist(), classes.tolist(), strict=True):
            annotation = {"image_id": image_id, "category_id": class_id, "bbox": bbox}
            coco_labels.append(annotation | {"id": len(coco_labels) + 1, "area": bbox[2] * bbox[3], "iscrowd": 0})
        for bbox, class_id, score in zip(detection_xywh.tolist(), classes.tolist() * 3, scores, strict=True):
            coco_detections.append({"image_id": image_id, "category_id": class_id, "bbox": bbox, "score": score})
    ids = {"images": [{"id": index} for index in range(20)], "categories": [{"id": index} for index in range(3)]}
    (tmp_path / "labels.json").write_text(json.dumps({"annotations": coco_labels, "info": {}, **ids}))
    ground_truth = COCO(tmp_path / "labels.json")
    expected = COCOeval(ground_truth, ground_truth.loadRes(coco_detections), "bbox")
    expected.evaluate()
    expected.accumulate()
    expected.summarize()
    assert list(compute_average_precision(labels, detections).values()) == pytest.approx(expected.stats[:2])
    assert expected.stats[0] > 0.1


def test_evaluate_reports_its_protocol_and_both_firing_rates(finished_run, scenes, command):
    _, default_result = command("evaluate", finished_run.network, scenes)
    _, prophesee_result = command("evaluate", finished_run.network, scenes, "--protocol", "Prophesee")
    assert (default_result["protocol"], prophesee_result["protocol"]) == ("sfod-paper", "prophesee")
    assert prophesee_result["samples"] < default_result["samples"]
    counts = finished_run.simulation.counts
    assert (default_result["firing_rate"], default_result["backbone_firing_rate"]) == pytest.approx(
        (counts.firing_rate(), counts.firing_rate("backbone"))
    )
    assert default_result["firing_rate"] != default_result["backbone_firing_rate"]
    assert "sfod-paper" in finished_run.report.read_text()
