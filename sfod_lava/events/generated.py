"""The built-in data set: generated street scenes, written in GEN1's layout."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from sfod_lava.events.boxes import create_box_records
from sfod_lava.events.camera import EventCamera
from sfod_lava.events.dataset_writer import create_dataset_directory, write_scenes
from sfod_lava.events.recording import Events, Size
from sfod_lava.events.street import StreetScene
from sfod_lava.events.voxel import encode_voxel_cube
from sfod_lava.files import PathLike
from sfod_lava.graph.network import Encoder
from sfod_lava.graph.nodes import Array

FRAME_INTERVAL_US = 20_000
LABEL_INTERVAL_US = 100_000


def generate_scene(size: Size, duration_us: int, rng: np.random.Generator) -> tuple[Events, Array]:
    """Return the events of a random street scene of `size` pixels, and its box records every `LABEL_INTERVAL_US`."""
    scene = StreetScene(size, duration_us * 1e-6, rng)
    camera = EventCamera(threshold=rng.uniform(0.12, 0.22), noise_hz=rng.uniform(0.1, 1))
    frames = (scene.render_frame(t * 1e-6) for t in range(0, duration_us + FRAME_INTERVAL_US, FRAME_INTERVAL_US))
    boxes = [
        (t, *moving_object.compute_box(t * 1e-6), moving_object.class_id, track_id, 1)
        for t in range(LABEL_INTERVAL_US, duration_us + 1, LABEL_INTERVAL_US)
        for track_id, moving_object in enumerate(scene.objects)
    ]
    return camera.simulate_events(frames, FRAME_INTERVAL_US, rng), create_box_records(boxes)


def generate_windows(encoder: Encoder, window_count: int, seed: int = 0) -> Array:
    """Return (window_count, steps, C, H, W) input spikes of generated scenes, for use without a recording."""
    size = Size(encoder.width, encoder.height)
    scenes = (
        generate_scene(size, encoder.window_us, np.random.default_rng([seed, index])) for index in range(window_count)
    )
    return np.stack([encode_voxel_cube(events, 0, encoder, size) for events, _ in scenes])


def generate_dataset(
    folder: PathLike, scenes: Mapping[str, int], size: Size, duration_us: int = 300_000, seed: int = 0
) -> Path:
    """Write `scenes[split]` street scenes for each split into `folder`, and return its path.

    `folder` must be absent or empty. Each scene has `size` pixels and lasts `duration_us` microseconds. The same `seed`
    gives the same files.
    """
    generators = dict.fromkeys(scenes, partial(generate_scene, size, duration_us))
    with create_dataset_directory(Path(folder)) as directory:
        write_scenes(directory, generators, scenes, size, seed, "Generated events, not a recording")
    return Path(folder)
