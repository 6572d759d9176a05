"""A detector that runs the head and non-maximum suppression on the GPU, in torch. Only the gpu backend imports it."""

import functools
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sfod_lava.engines.gpu.engine import GpuEngine
from sfod_lava.engines.gpu.session import GpuSession
from sfod_lava.engines.gpu.workspace import GpuWorkspace
from sfod_lava.events.boxes import Boxes
from sfod_lava.events.recording import Size
from sfod_lava.graph.fanout import Activity
from sfod_lava.graph.network import ExportedHead, HeadLevel, Network
from sfod_lava.graph.nodes import Array
from sfod_lava.heads.anchors import Anchors
from sfod_lava.kernels.gpu.replay import Replay
from sfod_lava.kernels.gpu.suppression import select_nonoverlapping_boxes


class GpuDetector:
    """Runs `network` on `engine`, which must support resident windows. Only boxes and counts are copied to the host."""

    def __init__(self, network: Network, engine: GpuEngine) -> None:
        self._network = network
        self._session = GpuSession(engine)
        head = cast(ExportedHead, network.head)
        shapes = tuple(network.graph[level.source].shape for level in head.levels)
        self._anchors = Anchors(head.decoder, network.encoder, shapes)
        self._levels = [(level.source, _upload_level(level, engine.device)) for level in head.levels]
        self._get_replay = functools.lru_cache(2)(self._create_replay)

    @staticmethod
    def is_supported(network: Network, engine: GpuEngine) -> bool:
        """Return whether `network` is a detector that reads firing rates, and its windows fit on the device."""
        reads_rates = not any(level.unit for level in network.head_levels)
        return network.task == "detection" and reads_rates and engine.max_resident_windows > 0

    def detect_objects(self, windows: Array | Tensor, sensors: Sequence[Size]) -> tuple[list[Boxes], Activity]:
        """Return each window's boxes in sensor pixels by descending score, and the (N, 2, producers) counts.

        `windows` is binary uint8 (N, steps, C, H, W).
        """
        tables = []
        counts = []
        for workspace, batch_counts in self._session.run_resident_batches(windows):
            tables.append(self._get_replay(workspace)().cpu().numpy())
            counts.append(batch_counts.cpu().numpy())
        input_size = (self._network.encoder.width, self._network.encoder.height)
        detections = []
        for table, sensor in zip(np.concatenate(tables), sensors, strict=True):
            rows = table[table[:, 4] >= 0]
            detections.append(
                Boxes(rows[:, :4], rows[:, 5].astype(np.int64), rows[:, 4]).rescale_corners(input_size, sensor)
            )
        return detections, Activity.unpack_counts(np.concatenate(counts))

    def _create_replay(self, workspace: GpuWorkspace) -> Replay[Tensor]:
        return Replay(functools.partial(self._compute_detections, workspace), self._session.device)

    def _compute_detections(self, workspace: GpuWorkspace) -> Tensor:
        """Return (N, boxes, 6): the corners, the score and the class. Unused rows have a score of -1."""
        maps = []
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that scores match the CPU's
            for source, tensors in self._levels:
                rates = workspace.get_spikes(source).sum(0, dtype=torch.float32) / self._network.graph.steps
                maps.append(_apply_level(tensors, rates.permute(0, 3, 1, 2)))
        logits, offsets = self._anchors.split_predictions(maps)
        head = self._anchors.head
        candidate_count = min(head.candidates, logits.shape[1])
        scores, anchor_indices = logits.mT.sigmoid().topk(candidate_count, 2)
        corners = self._anchors.clip_boxes(self._anchors.decode_boxes(offsets))
        corners = corners.take_along_dim(anchor_indices.flatten(1)[..., None], 1)
        class_corners = corners.unflatten(1, scores.shape[1:])
        is_selected = select_nonoverlapping_boxes(class_corners, scores > head.min_score, head.nms_iou, head.max_boxes)
        scores = scores.masked_fill(~is_selected, -1).flatten(1)
        best_scores, best_indices = scores.topk(min(head.max_boxes, scores.shape[1]), 1)
        columns = [
            corners.take_along_dim(best_indices[..., None], 1),
            best_scores[..., None],
            best_indices[..., None] // candidate_count,
        ]
        return torch.cat(columns, 2)


def _upload_level(level: HeadLevel, device: torch.device | str) -> list[Tensor]:
    """Return the scale, shift, weight and bias of `level` on `device`."""
    return [torch.from_numpy(array).to(device) for array in (level.scale, level.shift, level.weight, level.bias)]


def _apply_level(level_tensors: Sequence[Tensor], rates: Tensor) -> Tensor:
    """Apply the result of `_upload_level` to (N, C, H, W) firing `rates`."""
    scale, shift, weight, bias = level_tensors
    normalised = torch.addcmul(shift[:, None, None], rates, scale[:, None, None])
    return functional.conv2d(normalised, weight, bias, padding=weight.shape[-1] // 2)
