"""The sensing network's two training phases and its streaming evaluation.

It computes `features(now) = ANN(frame) + unit(SNN(events since that frame))`.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_iou

from sfod_lava.compiler.structure import compute_structure
from sfod_lava.datasets.samples import select_spaced_indices
from sfod_lava.energy.latency import estimate_ann_seconds, estimate_latency_seconds
from sfod_lava.energy.profiles import load_profile
from sfod_lava.engines import create_engine
from sfod_lava.engines.engine import Spikes
from sfod_lava.engines.reference import gather_spikes
from sfod_lava.errors import InputError
from sfod_lava.evaluation.results import Evaluation
from sfod_lava.events import Size
from sfod_lava.events.boxes import Boxes
from sfod_lava.events.dataset_writer import SPLITS
from sfod_lava.graph import Graph
from sfod_lava.graph.fanout import Activity
from sfod_lava.graph.network import Encoder
from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.base import HostCost, Hybrid, InferenceBatch
from sfod_lava.hybrid.recipes import SensingRecipe
from sfod_lava.hybrid.sensing.clips import TICKS_PER_FRAME, TICKS_PER_IMAGE, Clip
from sfod_lava.hybrid.sensing.queries import (
    TrackingQuery,
    compute_frame_ages,
    draw_query,
    draw_tick,
    gather_boxes,
    gather_images,
    list_queries,
    subtract_ticks,
)
from sfod_lava.hybrid.sensing.scenes import generate_clip
from sfod_lava.hybrid.sensing.tracker import Tracker, build_resnet, extract_templates
from sfod_lava.hybrid.sensing.videos import find_videos, read_video_clip
from sfod_lava.models.spiking_module import SpikingModule
from sfod_lava.training.batches import convert_to_spike_tensor
from sfod_lava.training.labels import pad_boxes
from sfod_lava.training.losses import compute_ssd_loss
from sfod_lava.training.stage import Stage

FEATURE_PENALTY = 0.01  # weight of the ANN's mean squared feature in its loss
CLIP_LENGTH_IN_LATENCIES = 4  # length of a generated clip, in ANN latencies
LATENCY_WINDOW_COUNT = 64  # windows whose spike counts determine the SNN's latency
SCORING_BATCH_SIZE = 128
SIMULATION_BATCH_SIZE = 1024


class SensingNetwork(Hybrid):
    """A tracker whose SNN predicts how the ANN's features have changed since the last processed frame."""

    EMBEDDED_DATA = "generated clips of colliding shapes"
    host: Tracker

    def __init__(self, recipe: SensingRecipe) -> None:
        super().__init__()
        self.recipe = recipe
        self._tick_us = recipe.frame_us // TICKS_PER_FRAME
        self._encoder = Encoder(**recipe.model_dump(include={"width", "height", "steps", "micro_bins"}))
        topology, self._output_name = build_resnet(self._encoder.shape, recipe)
        self.host = Tracker(recipe, self._encoder)
        self.circuit = SpikingModule(topology)

    def _measure_ann_cost(self) -> HostCost:
        return HostCost.measure_module(self.host.frames, torch.zeros(1, 3, self.recipe.height, self.recipe.width))

    def _compute_ann_latency_ticks(self) -> int:
        """Return the ANN's latency, rounded up to at least one frame period (the paper's equation 18)."""
        seconds = estimate_ann_seconds(*self._measure_ann_cost(), load_profile(self.recipe.profile))
        return TICKS_PER_FRAME * max(1, math.ceil(seconds * 1e6 / self.recipe.frame_us))

    def _estimate_snn_latency(self, graph: Graph, activity: Activity) -> float:
        """Return the seconds that the SNN and the head take for one prediction, on the recipe's profile."""
        structure = compute_structure(graph, *self._measure_prediction_cost())
        return estimate_latency_seconds(structure, activity, load_profile(self.recipe.profile))

    def read_data(self, path: Path | None, split: str) -> list[Clip]:
        size = Size(self.recipe.width, self.recipe.height)
        clip_count = self.recipe.scenes.get_count(split)
        tick_count = CLIP_LENGTH_IN_LATENCIES * self._compute_ann_latency_ticks() + 1
        split_index = SPLITS.index(split)
        # Reject a profile without timing now, instead of after training.
        graph = self.circuit.topology.build_graph([self._output_name], self.recipe.steps)
        self._estimate_snn_latency(graph, Activity(*np.ones((3, 1, 2, len(graph.producers)))))
        if path is None:
            return [
                generate_clip(
                    f"{split} {index}", size, tick_count, self._tick_us, self.create_rng(0, split_index, index)
                )
                for index in range(clip_count)
            ]
        clips = [
            read_video_clip(video_path, size, tick_count, self._tick_us, self.create_rng(0, split_index))
            for video_path in find_videos(path, split)[:clip_count]
        ]
        if path.is_dir():
            _require_labels(clips)
        return clips

    def create_stages(self, data: list[Clip]) -> Sequence[Stage]:
        recipe = self.recipe
        draw_ann_batch = partial(self._draw_ann_batch, data)
        draw_snn_batch = partial(self._draw_snn_batch, data, self._compute_ann_latency_ticks())
        stages = []
        for round_index in range(recipe.rounds):
            ann = nn.ModuleList([self.host.frames, self.host.head])
            snn = nn.ModuleList([self.circuit, self.host.unit, self.host.head])
            stages.append(
                self.create_stage("ANN", ann, recipe.ann, draw_ann_batch, self._compute_ann_loss, [1, round_index])
            )
            stages.append(
                self.create_stage("SNN", snn, recipe.snn, draw_snn_batch, self._compute_snn_loss, [2, round_index])
            )
        return stages

    def _draw_ann_batch(self, clips: list[Clip], rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return images and boxes. The two halves show the same targets, and are each other's templates."""
        first_half = [draw_query(clips, rng) for _ in range(math.ceil(self.recipe.ann.batch_size / 2))]
        queries = first_half + [draw_tick(query, rng) for query in first_half]
        return gather_images(queries), gather_boxes(queries)

    def _compute_ann_loss(self, images: Tensor, boxes: Tensor) -> Tensor:
        features = self.host.frames(images)
        templates = extract_templates(features, boxes).roll(len(boxes) // 2, 0)
        return self._compute_box_loss(features, templates, boxes) + FEATURE_PENALTY * features.square().mean()

    def _draw_snn_batch(
        self, clips: list[Clip], ann_latency_ticks: int, rng: np.random.Generator
    ) -> tuple[Tensor, ...]:
        """Return spikes, images and boxes. The last two have three parts: current, previous and template."""
        min_age = ann_latency_ticks // TICKS_PER_IMAGE
        max_age = 2 * ann_latency_ticks // TICKS_PER_IMAGE
        frame_ages = (TICKS_PER_IMAGE * rng.integers(min_age, max_age + 1, self.recipe.snn.batch_size)).tolist()
        current = [draw_query(clips, rng, min_tick=age) for age in frame_ages]
        queries = current + subtract_ticks(current, frame_ages) + [draw_tick(query, rng) for query in current]
        return (
            convert_to_spike_tensor(self._encode_windows(current, frame_ages)),
            gather_images(queries),
            gather_boxes(queries),
        )

    def _compute_snn_loss(self, spikes: Tensor, images: Tensor, boxes: Tensor) -> Tensor:
        """Return the box loss plus the error of the predicted feature change.

        The head also trains on the ANN's features of the current frame, so that the ANN alone does not degrade.
        """
        with torch.no_grad():
            current_features, previous_features, template_features = self.host.frames(images).chunk(3)
            current_boxes, _, template_boxes = boxes.chunk(3)
            templates = extract_templates(template_features, template_boxes)
        snn_output = self.circuit.compute_rates(spikes, [self._output_name], self.host.unit.unit.learnable)[0][0]
        feature_change = self.host.unit(snn_output)
        features = torch.cat([previous_features + feature_change, current_features])
        box_loss = self._compute_box_loss(features, templates.repeat(2, 1, 1, 1), current_boxes.repeat(2, 1))
        return 2 * box_loss + functional.mse_loss(feature_change, current_features - previous_features)

    def _compute_box_loss(self, features: Tensor, templates: Tensor, boxes: Tensor) -> Tensor:
        labels = pad_boxes(list(map(_wrap_corners, boxes.cpu().numpy()))).to(boxes.device)
        logits, offsets = self.host.head(features, templates)
        return compute_ssd_loss(self.host.head.anchors, logits, offsets, labels)

    def build_graph(self) -> Graph:
        return self.circuit.export_graph([self._output_name], self.recipe.steps)

    def _measure_prediction_cost(self) -> HostCost:
        """Return the cost of the decoding unit and the head for one prediction."""
        features = torch.zeros(1, *self.host.frames.shape)
        spike_trains = features[..., None].expand(*features.shape, self.recipe.steps)
        unit_cost = HostCost.measure_module(self.host.unit, spike_trains if self.host.unit.unit.learnable else features)
        head_cost = HostCost.measure_module(self.host.head, features, features[..., :1, :1])
        return HostCost(*np.add(unit_cost, head_cost).tolist())

    def compute_host_cost(self) -> HostCost:
        """Return the cost of one prediction, plus the ANN's cost amortized over the predictions that use it."""
        amortized_ann_cost = np.floor_divide(self._measure_ann_cost(), self._compute_ann_latency_ticks())
        return HostCost(*np.add(self._measure_prediction_cost(), amortized_ann_cost).tolist())

    def get_window_us(self) -> int:
        return self._tick_us

    def record_spikes(self, batch: InferenceBatch) -> Spikes:
        return self.circuit.record_spikes(batch.windows)

    def _encode_windows(self, queries: Sequence[TrackingQuery], frame_ages: Sequence[int], delay_us: int = 0) -> Array:
        """Return the voxel cubes of the events from `frame_ages` ticks before each query to `delay_us` before it."""
        windows = []
        for query, age in zip(queries, frame_ages, strict=True):
            start_us = (query.tick - age) * self._tick_us
            end_us = max(start_us + 1, query.tick * self._tick_us - delay_us)
            windows.append(query.clip.encode_window(start_us, end_us, self._encoder))
        return np.stack(windows)

    @torch.no_grad()
    def _compute_features(self, queries: Sequence[TrackingQuery]) -> Tensor:
        """Return the ANN's features for each query, processing each distinct image once."""
        image_keys = [(id(query.clip), query.tick // TICKS_PER_IMAGE) for query in queries]
        distinct_queries = dict(zip(image_keys, queries, strict=True))
        indices = {key: index for index, key in enumerate(distinct_queries)}
        features = self.host.frames(gather_images(list(distinct_queries.values())))
        return features[[indices[key] for key in image_keys]]

    @torch.no_grad()
    def _predict_boxes(
        self, queries: Sequence[TrackingQuery], frame_ages: Sequence[int], feature_change: Tensor | int = 0
    ) -> Tensor:
        """Return (N, 4) corners from frames that are `frame_ages` ticks old, with templates from the first frame."""
        initial_queries = [query._replace(tick=0) for query in queries]
        templates = extract_templates(self._compute_features(initial_queries), gather_boxes(initial_queries))
        features = self._compute_features(subtract_ticks(queries, frame_ages))
        return self.host.head.predict_boxes(features + feature_change, templates)

    def _build_batch(
        self, graph: Graph, queries: Sequence[TrackingQuery], ann_latency_ticks: int, delay_us: int = 0
    ) -> InferenceBatch:
        frame_ages = compute_frame_ages(queries, ann_latency_ticks)

        @torch.no_grad()
        def decode_boxes(spikes: Spikes) -> list[list[float]]:
            spike_trains = torch.from_numpy(gather_spikes(graph, self._output_name, spikes)).movedim(1, -1).float()
            feature_change = self.host.unit(spike_trains if self.host.unit.unit.learnable else spike_trains.mean(-1))
            return self._predict_boxes(queries, frame_ages, feature_change).tolist()

        def describe_prediction(window_index: int, corners: list[float]) -> dict[str, object]:
            clip, target_index, tick = queries[window_index]
            size = (self.recipe.width, self.recipe.height)
            xywh = _wrap_corners(np.array(corners)).rescale_corners(size, clip.source_size).xywh[0].tolist()
            return {"clip": clip.name, "target": target_index, "time_us": tick * self._tick_us, "xywh": xywh}

        return InferenceBatch(
            graph, self._encode_windows(queries, frame_ages, delay_us), decode_boxes, describe_prediction
        )

    def create_batches(self, graph: Graph, data: list[Clip], count: int) -> Iterator[InferenceBatch]:
        ann_latency_ticks = self._compute_ann_latency_ticks()
        queries = list_queries(data, ann_latency_ticks)
        selected = [queries[index] for index in select_spaced_indices(len(queries), count)]
        return (
            self._build_batch(graph, chunk, ann_latency_ticks) for chunk in batched(selected, SIMULATION_BATCH_SIZE)
        )

    def score_graph(self, graph: Graph, data: list[Clip], backend: str) -> Evaluation:
        """Return streaming IoUs: at every tick, the latest finished prediction is compared with the current box."""
        engine = create_engine(graph, backend)
        ann_latency_ticks = self._compute_ann_latency_ticks()
        activity = engine.run(next(self.create_batches(graph, data, LATENCY_WINDOW_COUNT)).windows).activity
        snn_latency_seconds = self._estimate_snn_latency(graph, activity)
        delay_ticks, delay_us = divmod(math.ceil(snn_latency_seconds * 1e6), self._tick_us)
        _require_labels(data)
        queries = list_queries(data, ann_latency_ticks)
        iou_chunks = []
        for chunk in batched(queries, SCORING_BATCH_SIZE):
            frame_ages = compute_frame_ages(chunk, ann_latency_ticks)
            delayed = [query._replace(tick=max(ann_latency_ticks, query.tick - delay_ticks)) for query in chunk]
            batch = self._build_batch(graph, delayed, ann_latency_ticks, delay_us)
            hybrid_boxes = torch.tensor(batch.decode_spikes(engine.run(batch.windows).spikes))
            ann_boxes = self._predict_boxes(chunk, frame_ages)
            current_labels = gather_boxes(chunk)
            frame_labels = gather_boxes(subtract_ticks(chunk, frame_ages))
            box_pairs = {
                "miou": (hybrid_boxes, current_labels),
                "miou_ann": (ann_boxes, current_labels),
                "miou_ann_offline": (ann_boxes, frame_labels),
                "miou_late_labels": (frame_labels, current_labels),
            }
            iou_chunks.append(torch.stack([box_iou(*pair).diagonal() for pair in box_pairs.values()]))
        ious = dict(zip(box_pairs, torch.cat(iou_chunks, 1), strict=True))
        scores = {name: float(values.mean()) for name, values in ious.items()}
        is_new_frame = torch.tensor(compute_frame_ages(queries, ann_latency_ticks)) == ann_latency_ticks
        scores["miou_ann_on_arrival"] = float(ious["miou_ann"][is_new_frame].mean())
        scores["latency_seconds"] = snn_latency_seconds
        scores["ann_latency_seconds"] = ann_latency_ticks * self._tick_us / 1e6
        return Evaluation(len(queries), scores)


def _require_labels(clips: list[Clip]) -> None:
    for clip in clips:
        if not clip.is_labelled:
            raise InputError(f"{clip.name} has only a first box, which only `simulate` accepts; add one box per frame")


def _wrap_corners(corners: Array) -> Boxes:
    """Return one box's (4,) `corners` as `Boxes` with class 0 and score 1."""
    return Boxes(corners[None], np.zeros(1, np.int64), np.ones(1))
