"""Losses against labels and against a teacher. None synchronises with the host, so a CUDA graph can capture them.

A detector's `logits` are (N, anchors, classes), its `offsets` (N, anchors, offset_count), and `labels` (N, rows, 5).
"""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from sfod_lava.heads.anchors import Anchors
from sfod_lava.heads.box_geometry import compute_iou
from sfod_lava.training.assignment import Targets, assign_by_alignment, assign_by_iou

TEACHER_SCORE = 0.3  # the score above which a teacher's box is a target of the SSD loss
ALIGNED_TEACHER_SCORE = 0.1  # the same for the aligned loss, which also weights each box by its score
QUALITY_WEIGHT = 2.0
GIOU_WEIGHT = 2.5


def compute_classification_loss(scores: Tensor, targets: Tensor, kind: str) -> Tensor:
    """Return the loss `kind`, "mse" or "cross-entropy", of (N, classes) `scores` for one-hot or soft `targets`."""
    if kind == "mse":
        return _normalise_loss(
            functional.mse_loss(scores, targets, reduction="sum"), scores.new_full((), scores.numel())
        )
    return _normalise_loss(functional.cross_entropy(scores, targets, reduction="sum"), scores.new_full((), len(scores)))


def convert_to_probabilities(scores: Tensor, kind: str) -> Tensor:
    """Return the class probabilities of a classifier that was trained with the loss `kind`."""
    return functional.normalize(scores.clamp(min=0) + 1e-6, p=1) if kind == "mse" else scores.softmax(1)


def compute_ssd_loss(anchors: Anchors, logits: Tensor, offsets: Tensor, labels: Tensor) -> Tensor:
    """Return the SSD loss per matched anchor: sigmoid focal loss on every anchor, and smooth L1 on the matched ones."""
    targets = assign_by_iou(anchors, labels.to(logits.device), logits.shape[2])
    class_loss = (sigmoid_focal_loss(logits, targets.scores) * targets.counted).sum()
    box_loss = _compute_smooth_l1_sum(offsets, anchors.encode_boxes(targets.boxes), targets.weights)
    return _normalise_loss(class_loss + box_loss, targets.weights.sum())


def compute_ssd_imitation_loss(
    logits: Tensor, offsets: Tensor, teacher_logits: Tensor, teacher_offsets: Tensor
) -> Tensor:
    """Return the SSD loss against a teacher's scores, and against its offsets where it scores above TEACHER_SCORE."""
    teacher_scores = teacher_logits.sigmoid()
    is_object = teacher_scores.amax(2) > TEACHER_SCORE
    class_loss = _compute_quality_focal_loss(logits, teacher_scores).sum()
    return _normalise_loss(
        class_loss + _compute_smooth_l1_sum(offsets, teacher_offsets, is_object), is_object.float().sum()
    )


def compute_aligned_loss(anchors: Anchors, logits: Tensor, offsets: Tensor, labels: Tensor) -> Tensor:
    """Return quality focal loss plus GIoU loss on task-aligned targets, so that a score estimates its box's IoU."""
    boxes = anchors.decode_boxes(offsets)
    return _compute_quality_loss(logits, boxes, assign_by_alignment(anchors, labels, logits.sigmoid(), boxes))


def compute_aligned_imitation_loss(
    anchors: Anchors, logits: Tensor, offsets: Tensor, teacher_logits: Tensor, teacher_offsets: Tensor
) -> Tensor:
    """Return the loss of `compute_aligned_loss`, with a teacher's scores and boxes as the targets."""
    scores = teacher_logits.sigmoid()
    weights = functional.threshold(scores.amax(2), ALIGNED_TEACHER_SCORE, 0)
    targets = Targets(anchors.decode_boxes(teacher_offsets), weights, scores, counted=torch.ones_like(scores))
    return _compute_quality_loss(logits, anchors.decode_boxes(offsets), targets)


def _compute_quality_loss(logits: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
    class_loss = (_compute_quality_focal_loss(logits, targets.scores) * targets.counted).sum()
    box_loss = ((1 - compute_iou(boxes, targets.boxes, generalized=True)) * targets.weights).sum()
    return _normalise_loss(QUALITY_WEIGHT * class_loss + GIOU_WEIGHT * box_loss, targets.weights.sum())


def _compute_quality_focal_loss(logits: Tensor, target_scores: Tensor) -> Tensor:
    """Return the unreduced focal loss for soft targets (Li et al. 2020)."""
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    return cross_entropy * (logits.sigmoid() - target_scores).square()


def _compute_smooth_l1_sum(offsets: Tensor, target_offsets: Tensor, weights: Tensor) -> Tensor:
    return (functional.smooth_l1_loss(offsets, target_offsets, reduction="none").sum(2) * weights).sum()


def _normalise_loss(loss: Tensor, count: Tensor) -> Tensor:
    """Divide by the sum of `count` over all processes, scaled so that DDP's mean is the loss of the full batch."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.all_reduce(count)
        loss = loss * torch.distributed.get_world_size()
    return loss / count.clamp(min=1)
