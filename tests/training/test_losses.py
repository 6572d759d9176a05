"""The detection losses."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.models.detection._utils import BoxCoder, SSDMatcher
from torchvision.ops import box_iou, generalized_box_iou, sigmoid_focal_loss

from sfod_lava.events.boxes import Boxes
from sfod_lava.heads.anchors import Anchors
from sfod_lava.heads.box_geometry import compute_iou
from sfod_lava.inference.detection import detect_boxes
from sfod_lava.models.presets import PRESETS
from sfod_lava.training import losses
from sfod_lava.training.labels import IGNORE, IGNORE_CLASS_BASE, pad_boxes

CHAIN = PRESETS["sfod-chain"]
ANCHORS = Anchors(CHAIN.decoder, CHAIN.encoder, [(1, 12, 16), (1, 6, 8)])
ANCHOR_BOXES = torch.from_numpy(ANCHORS.boxes)
BOX_CODER = BoxCoder(CHAIN.decoder.box_weights)
LOSS_FUNCTIONS = [losses.compute_ssd_loss, losses.compute_aligned_loss]


def make_labels(*images):
    arrays = [np.array(rows, np.float32).reshape(-1, 5) for rows in images]
    return pad_boxes([Boxes(rows[:, :4], rows[:, 4].astype(int), np.ones(len(rows))) for rows in arrays])


def make_predictions(image_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(image_count, len(ANCHOR_BOXES), size) for size in (2, 4)]
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def generate_boxes(rng, count):
    top_left = rng.uniform(0, 150, (count, 2))
    return np.column_stack([top_left, top_left + rng.uniform(2, 100, (count, 2)), rng.integers(0, 2, count)])


def compute_reference_loss(logits, offsets, labels):
    """Compute the SSD loss with torchvision's matcher and box coder, one image at a time."""
    class_targets = torch.zeros_like(logits)
    offset_targets = torch.zeros_like(offsets)
    for image, rows in enumerate(labels):
        if len(rows := rows[rows[:, 4] >= 0]):
            matches = SSDMatcher(0.5)(box_iou(rows[:, :4], ANCHOR_BOXES))
            is_matched = matches >= 0
            matched_rows = rows[matches[is_matched]]
            class_targets[image, is_matched, matched_rows[:, 4].long()] = 1
            encoded = BOX_CODER.encode_single(matched_rows[:, :4], ANCHOR_BOXES[is_matched])
            offset_targets[image, is_matched] = encoded
    positive = class_targets.any(2)
    box_loss = functional.smooth_l1_loss(offsets[positive], offset_targets[positive], reduction="sum")
    return (sigmoid_focal_loss(logits, class_targets, reduction="sum") + box_loss) / max(1, positive.sum())


@pytest.mark.parametrize("box_counts", [(0, 0), (1, 0, 5), (30, 8)])
def test_ssd_loss_and_gradients_equal_torchvisions(box_counts):
    rng = np.random.default_rng(0)
    labels = make_labels(*(generate_boxes(rng, count) for count in box_counts))
    predictions = make_predictions(len(labels))
    actual = losses.compute_ssd_loss(ANCHORS, *predictions, labels)
    expected = compute_reference_loss(*predictions, labels)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, predictions), torch.autograd.grad(expected, predictions))


def test_decoding_and_giou_equal_torchvisions():
    offsets = make_predictions(1)[1][0] * 10
    boxes = ANCHORS.decode_boxes(offsets)
    torch.testing.assert_close(boxes, BOX_CODER.decode_single(offsets, ANCHOR_BOXES), atol=1e-2, rtol=1e-5)
    actual = compute_iou(boxes[:20, None], boxes[20:60], generalized=True)
    torch.testing.assert_close(actual, generalized_box_iou(boxes[:20], boxes[20:60]))


@pytest.mark.parametrize("compute_loss", LOSS_FUNCTIONS)
@pytest.mark.parametrize(("code", "expected"), [(IGNORE, [False, False]), (IGNORE_CLASS_BASE - 1, [True, False])])
def test_ignore_region_removes_negatives_of_its_classes_only(compute_loss, code, expected):
    logits, offsets = make_predictions(1)
    labels = make_labels([[0, 0, 128, 192, code], [50, 60, 76, 120, 1]])
    compute_loss(ANCHORS, logits - 4, offsets * 0, labels).backward()
    has_gradient = logits.grad[0] != 0
    assert has_gradient[0].tolist() == expected  # the top left default box, which overhangs the input
    assert has_gradient[ANCHOR_BOXES[:, 0] > 128].all()
    assert (logits.grad[0, :, 1] < 0).any()  # the object inside the region is still a positive


@pytest.mark.parametrize("source", ["labels", "teacher"])
def test_minimising_the_aligned_loss_detects_small_and_large_objects_confidently(source):
    rows = [[27, 40, 37, 70, 0], [90, 2, 160, 190, 0], [170, 100, 250, 150, 1]]
    labels = make_labels(rows)
    predictions = fit_predictions(lambda *outputs: losses.compute_aligned_loss(ANCHORS, *outputs, labels))
    if source == "teacher":
        teacher = predictions
        predictions = fit_predictions(
            lambda *outputs: losses.compute_aligned_imitation_loss(ANCHORS, *outputs, *teacher)
        )
    detections = detect_boxes(ANCHORS, *(values[0].numpy() for values in predictions))
    confident = detections.scores > 0.4
    best_iou, indices = box_iou(labels[0, :3, :4], torch.from_numpy(detections.corners[confident])).max(1)
    assert confident.sum() == 3
    assert best_iou.min() > 0.85
    assert detections.classes[indices].tolist() == [0, 0, 1]


def fit_predictions(compute_loss):
    logits = torch.full((1, len(ANCHOR_BOXES), 2), -4.0, requires_grad=True)
    offsets = torch.zeros(1, len(ANCHOR_BOXES), 4, requires_grad=True)
    optimizer = torch.optim.Adam([logits, offsets], 0.1)
    for _ in range(150):
        optimizer.zero_grad()
        compute_loss(logits, offsets).backward()
        optimizer.step()
    return logits.detach(), offsets.detach()


@pytest.mark.parametrize("compute_loss", LOSS_FUNCTIONS)
def test_losses_need_no_values_on_the_host(compute_loss):
    """The meta device has shapes but no data, so it rejects the operations that a CUDA graph cannot capture."""
    logits, offsets = (values.to("meta") for values in make_predictions(2))
    loss = compute_loss(ANCHORS, logits, offsets, make_labels([], []).to("meta"))
    assert torch.autograd.grad(loss, offsets)[0].shape == offsets.shape
