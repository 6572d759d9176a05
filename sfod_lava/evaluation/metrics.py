"""Accuracy, and COCO's mean average precision."""

import contextlib
import io
import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sfod_lava.datasets.samples import Sample
from sfod_lava.errors import InputError
from sfod_lava.evaluation.results import CLASS_TABLE, Evaluation
from sfod_lava.events.boxes import NO_BOXES, Boxes
from sfod_lava.graph.nodes import Array
from sfod_lava.inference.decoding import Prediction


def score_predictions(samples: Sequence[Sample], predictions: Sequence[Prediction]) -> dict[str, float]:
    """Score one prediction per sample: `accuracy` for classes, or the result of `compute_average_precision` for boxes.

    Detections below the protocol's minimum size are dropped, as its labels are.
    """
    return evaluate_predictions(samples, predictions).scores


def evaluate_predictions(samples: Sequence[Sample], predictions: Sequence[Prediction]) -> Evaluation:
    """Return the scores of `score_predictions`, with each labelled class's precision curve or accuracy."""
    class_names = samples[0].class_names
    if isinstance(samples[0].label, Boxes):
        classes, precision = _compute_precision(*_list_counted_boxes(samples, predictions))
        curves = {
            class_names[class_id]: tuple(precision[0, :, index].tolist())
            for index, class_id in enumerate(classes if class_names else ())
        }
        return Evaluation(len(samples), _average_precision(classes, precision, class_names), precision_curves=curves)
    is_correct = np.array([prediction == sample.label for sample, prediction in zip(samples, predictions, strict=True)])
    labels = np.array([sample.label for sample in samples])
    rows = {
        name: {"accuracy": float(is_correct[labels == class_id].mean())}
        for class_id, name in enumerate(class_names)
        if class_id in labels
    }
    return Evaluation(len(samples), {"accuracy": float(is_correct.mean())}, {CLASS_TABLE: rows})


def compute_precision_curves(samples: Sequence[Sample], detections: Sequence[Boxes]) -> dict[str, Array]:
    """Return each labelled class's precision at IoU 0.5, at 101 recalls from 0 to 1. Its mean is the class's AP."""
    curves = evaluate_predictions(samples, detections).precision_curves
    return {name: np.array(precision) for name, precision in curves.items()}


def _list_counted_boxes(
    samples: Sequence[Sample], detections: Sequence[Any]
) -> tuple[list[Boxes], list[Boxes], list[Boxes]]:
    """Return each sample's labels, the detections that its protocol counts, and its ignore regions."""
    labels = [cast(Boxes, sample.label) for sample in samples]
    filtered_detections = [
        sample.protocol.filter_detections(boxes) if sample.protocol else boxes
        for sample, boxes in zip(samples, detections, strict=True)
    ]
    return labels, filtered_detections, [sample.ignore_regions or NO_BOXES for sample in samples]


def compute_average_precision(
    labels: Sequence[Boxes],
    detections: Sequence[Boxes],
    ignore_regions: Sequence[Boxes] = (),
    class_names: Sequence[str] = (),
) -> dict[str, float]:
    """Return `map`, `map50`, and `ap50_NAME` for each of `class_names` that has a labelled box.

    The first three arguments hold one entry for each image. `ignore_regions` count as COCO's crowds.
    """
    return _average_precision(*_compute_precision(labels, detections, ignore_regions), class_names)


def _average_precision(classes: Sequence[int], precision: Array, class_names: Sequence[str]) -> dict[str, float]:
    scores = {"map": float(precision.mean()), "map50": float(precision[0].mean())}
    for index, class_id in enumerate(classes if class_names else ()):
        scores[f"ap50_{class_names[class_id]}"] = float(precision[0, :, index].mean())
    return scores


def _compute_precision(
    labels: Sequence[Boxes], detections: Sequence[Boxes], ignore_regions: Sequence[Boxes]
) -> tuple[list[int], Array]:
    """Return the labelled class ids, and the precision by IoU (0.5 to 0.95), recall and class."""
    classes = sorted({class_id for boxes in labels for class_id in boxes.classes.tolist()})
    if not classes:
        raise InputError("no sample has a labelled box, so there is no mAP; give data with box labels")
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress
        evaluation = COCOeval(
            _convert_to_coco(labels, classes, ignore_regions), _convert_to_coco(detections, classes), "bbox"
        )
        # Compute only the reported metrics: all box sizes together, and up to 100 boxes per image.
        settings = evaluation.params
        settings.areaRng = settings.areaRng[:1]
        settings.areaRngLbl = ["all"]
        settings.maxDets = [100]
        evaluation.evaluate()
        evaluation.accumulate()
    return classes, evaluation.eval["precision"][..., 0, 0]


def _convert_to_coco(images: Sequence[Boxes], classes: Sequence[int], crowds: Sequence[Boxes] = ()) -> Any:
    annotation_ids = itertools.count(1)
    annotations = [
        annotation
        for image_id, boxes in enumerate(images)
        for annotation in boxes.create_coco_annotations(image_id, annotation_ids)
    ]
    annotations += [
        annotation
        for image_id, boxes in enumerate(crowds)
        for annotation in boxes.create_coco_annotations(image_id, annotation_ids, True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": category} for category in classes],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
