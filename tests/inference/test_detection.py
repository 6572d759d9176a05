"""The NumPy head, anchors and non-maximum suppression against torch and torchvision."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import batched_nms, clip_boxes_to_image

from sfod_lava.graph.network import Encoder, HeadLevel
from sfod_lava.heads.anchors import Anchors
from sfod_lava.heads.ssd import SsdHead
from sfod_lava.inference.detection import detect_boxes
from sfod_lava.inference.head_levels import apply_level

ENCODER = Encoder(width=304, height=240)
LEVEL_SHAPES = [(1, 30, 38), (1, 15, 19), (1, 8, 10), (1, 4, 5), (1, 2, 3), (1, 1, 2)]


@pytest.mark.parametrize("head", [SsdHead(), SsdHead(aspect_ratios=((1.4, 2),), scales=(0.22, 0.4))])
def test_default_boxes_equal_torchvisions(head):
    shapes = LEVEL_SHAPES[: head.level_count]
    generator = DefaultBoxGenerator([list(ratios) for ratios in head.aspect_ratios], *head.scales)
    images = ImageList(torch.empty(1, 0, 240, 304), [(240, 304)])
    expected = generator(images, [torch.empty(1, *shape) for shape in shapes])[0]
    np.testing.assert_array_equal(Anchors(head, ENCODER, shapes).boxes, expected.numpy(), strict=True)


def detect_with_torchvision(anchors, logits, offsets):
    head = anchors.head
    scores, indices = logits.sigmoid().topk(min(head.candidates, len(logits)), dim=0)
    is_candidate = scores > head.min_score
    classes = is_candidate.nonzero()[:, 1]
    corners = BoxCoder(head.box_weights).decode_single(offsets, torch.from_numpy(anchors.boxes))
    corners = clip_boxes_to_image(corners[indices[is_candidate]], (ENCODER.height, ENCODER.width))
    selected = batched_nms(corners, scores[is_candidate], classes, head.nms_iou)[: head.max_boxes]
    return corners[selected], classes[selected], scores[is_candidate][selected]


@pytest.mark.parametrize(
    "settings",
    [{}, {"nms_iou": 0.02}, {"candidates": 7}, {"candidates": 10_000, "min_score": 0.3, "max_boxes": 1000}],
    ids=str,
)
def test_detections_equal_torchvisions(settings):
    anchors = Anchors(SsdHead(**settings), ENCODER, LEVEL_SHAPES)
    generator = torch.Generator().manual_seed(0)
    logit_count = 3 * len(anchors.boxes)
    logits = torch.linspace(-40, 1, logit_count)[torch.randperm(logit_count, generator=generator)].reshape(-1, 3)
    offsets = 5 * torch.randn(len(logits), 4, generator=generator)
    corners, classes, scores = detect_with_torchvision(anchors, logits, offsets)
    actual = detect_boxes(anchors, logits.numpy(), offsets.numpy())
    assert len(scores) > 10
    np.testing.assert_array_equal(actual.classes, classes.numpy(), strict=True)
    np.testing.assert_allclose(actual.scores, scores.numpy(), rtol=1e-6, strict=True)
    np.testing.assert_allclose(actual.corners, corners.numpy(), atol=1e-3, strict=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("logit", "expected_indices"), [(0, [0, 1, 2, 0, 1, 2]), (-1000, [])])
def test_equal_scores_select_the_first_anchors_of_each_class(logit, expected_indices):
    anchors = Anchors(SsdHead(candidates=3, nms_iou=1), ENCODER, LEVEL_SHAPES)
    logits = np.full((len(anchors.boxes), 2), logit, np.float32)
    detections = detect_boxes(anchors, logits, np.zeros_like(anchors.boxes))
    np.testing.assert_allclose(detections.corners, anchors.clip_boxes(anchors.boxes[expected_indices]), atol=1e-4)


@pytest.mark.parametrize("kernel_size", [1, 3, 5])
@pytest.mark.parametrize("map_size", [(1, 1), (4, 7)])
def test_level_output_and_mac_count_equal_torchs(kernel_size, map_size):
    rng = np.random.default_rng(0)
    shapes = [(2, 5, *map_size), (5,), (5,), (6, 5, kernel_size, kernel_size), (6,)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    level = HeadLevel("source", *arrays[1:])
    values, scale, shift, weight, bias = map(torch.from_numpy, arrays)
    normalised = values * scale[:, None, None] + shift[:, None, None]
    expected = torch.conv2d(normalised, weight, bias, padding=kernel_size // 2)
    np.testing.assert_allclose(apply_level(level, arrays[0]), expected.numpy(), atol=1e-4, strict=True)
    convolution_macs = torch.conv2d(torch.ones_like(values[0]), torch.ones_like(weight), padding=kernel_size // 2).sum()
    assert level.count_macs(values.shape[1:]) == convolution_macs + values[0].numel()


def test_simulate_and_evaluate_on_the_cpu_do_not_import_torch(finished_run, scenes, tmp_path):
    program = """
import sys
from sfod_lava import api
network, data, output = sys.argv[1:]
api.simulate(network, data, output)
print(api.evaluate(network, data).scores["map"])
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", program, finished_run.network, scenes, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == finished_run.evaluation.scores["map"]
