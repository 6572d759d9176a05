"""Tracking queries, each of which asks for one target's box at one tick of a clip."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfod_lava.hybrid.sensing.clips import TICKS_PER_IMAGE, Clip


class TrackingQuery(NamedTuple):
    clip: Clip
    target_index: int
    tick: int


def list_queries(clips: list[Clip], first_tick: int) -> list[TrackingQuery]:
    """Return a query for every target at every tick from `first_tick` on, except each clip's last tick."""
    return [
        TrackingQuery(clip, target_index, tick)
        for clip in clips
        for tick in range(first_tick, len(clip.boxes) - 1)
        for target_index in range(clip.boxes.shape[1])
    ]


def draw_query(clips: list[Clip], rng: np.random.Generator, min_tick: int = 0) -> TrackingQuery:
    """Return a query for a random clip and target, at a random tick as in `draw_tick`."""
    clip = clips[rng.integers(len(clips))]
    target_index = int(rng.integers(clip.boxes.shape[1]))
    return draw_tick(TrackingQuery(clip, target_index, 0), rng, min_tick)


def draw_tick(query: TrackingQuery, rng: np.random.Generator, min_tick: int = 0) -> TrackingQuery:
    """Return `query` at a random tick that has a stored image, from `min_tick` on."""
    last_image_index = (len(query.clip.boxes) - 1) // TICKS_PER_IMAGE
    image_index = int(rng.integers(min_tick // TICKS_PER_IMAGE, last_image_index + 1))
    return query._replace(tick=TICKS_PER_IMAGE * image_index)


def compute_frame_ages(queries: Sequence[TrackingQuery], ann_latency_ticks: int) -> list[int]:
    """Return, for each query, the age in ticks of the newest frame that the ANN has finished processing."""
    return [ann_latency_ticks + query.tick % ann_latency_ticks for query in queries]


def subtract_ticks(queries: Sequence[TrackingQuery], tick_counts: Sequence[int]) -> list[TrackingQuery]:
    """Return each query moved back in time by its entry of `tick_counts`."""
    return [query._replace(tick=query.tick - count) for query, count in zip(queries, tick_counts, strict=True)]


def gather_boxes(queries: Sequence[TrackingQuery]) -> Tensor:
    """Return the (N, 4) ground-truth corners."""
    return torch.from_numpy(np.stack([query.clip.boxes[query.tick, query.target_index] for query in queries]))


def gather_images(queries: Sequence[TrackingQuery]) -> Tensor:
    """Return the (N, 3, H, W) uint8 images."""
    return torch.from_numpy(np.stack([query.clip.get_image(query.tick) for query in queries]))
