"""An event camera simulated from video frames, after Zhao et al. (2022), Supplementary Note 1."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sfod_lava.events.recording import Events
from sfod_lava.graph.nodes import Array

LOG_OFFSET = 0.02  # added to the brightness, to keep the logarithm of black finite


@dataclass(frozen=True)
class EventCamera:
    threshold: float = 0.12  # change of log brightness per event
    interpolation: int = 2  # intervals into which the time between two frames is divided
    noise_hz: float = 0.3  # rate of background events per pixel

    def simulate_events(self, frames: Iterable[Array], frame_us: int, rng: np.random.Generator) -> Events:
        """Return events sorted by time, from (H, W) `frames` of brightness in [0, 1] that are `frame_us` apart.

        A pixel whose log brightness has changed by more than `threshold` since its last event emits a Poisson number
        of events, with mean change / threshold, at random times within the interval.
        """
        chunks = []
        reference_level = None  # each pixel's log brightness at its last event
        interval_us = frame_us / self.interpolation
        for frame_index, (previous_frame, frame) in enumerate(pairwise(frames)):
            if reference_level is None:
                reference_level = np.log(previous_frame + LOG_OFFSET).ravel()
            for interval_index in range(self.interpolation):
                fraction = (interval_index + 1) / self.interpolation
                level = np.log(previous_frame + (frame - previous_frame) * fraction + LOG_OFFSET).ravel()
                change = level - reference_level
                changed_pixels = np.flatnonzero(np.abs(change) > self.threshold)
                reference_level[changed_pixels] = level[changed_pixels]
                signal_pixels = np.repeat(changed_pixels, rng.poisson(np.abs(change[changed_pixels]) / self.threshold))
                noise_count = rng.poisson(level.size * self.noise_hz * interval_us * 1e-6)
                noise_pixels = rng.integers(level.size, size=noise_count)
                on = np.concatenate([change[signal_pixels] > 0, rng.random(noise_count) < 0.5])
                y, x = np.divmod(np.concatenate([signal_pixels, noise_pixels]), previous_frame.shape[1])
                t = frame_index * frame_us + (interval_index + rng.random(len(on))) * interval_us
                chunks.append(Events.from_arrays(t, x, y, on))
        events = Events(*map(np.concatenate, zip(*chunks, strict=True)))
        return events.select_rows(np.argsort(events.t, kind="stable"))
