"""Generate scenes of colliding objects, and questions about them, in CLEVRER's formats."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events.dataset_writer import SPLITS
from sfod_lava.files import PathLike, write_atomically
from sfod_lava.hybrid.reasoning.clevrer import QUESTION_FILES
from sfod_lava.hybrid.reasoning.dynamics import RADIUS, SURFACE, Scene
from sfod_lava.hybrid.reasoning.questions import QuestionGenerator
from sfod_lava.hybrid.reasoning.scene import ATTRIBUTES

FRAME_COUNT = 128
# The ranges exclude their upper bounds.
OBJECT_COUNT_RANGE = (4, 7)
RESTING_COUNT_RANGE = (1, 4)
SPEED_RANGE = (1.2, 2.4)
FINAL_ENTRY_RANGE = (105, 125)  # frames
FINAL_ENTRY_PROBABILITY = 0.75  # that the last object enters in that range, which gives future collisions to predict
MIN_COLLISIONS = 2
MAX_EVENTS = 16
MIN_COLLISION_INTERVAL = 3  # frames, so that the order of collisions is unambiguous


def generate_video(
    split: str, index: int, seed: int = 0, include_questions: bool = True
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the JSON of one video's annotation file, and its entry in a question file.

    The scene index is derived from `split` and `index`, and is unique across splits.
    """
    scene_index = len(SPLITS) * index + SPLITS.index(split)
    rng = np.random.default_rng([seed, scene_index, 1])
    scene = _draw_scene(rng)
    while not _is_valid_scene(scene):
        scene = _draw_scene(rng)
    questions = QuestionGenerator(scene.derive_symbolic_scene(), rng).generate_questions() if include_questions else []
    return _build_annotation(scene, scene_index), {"scene_index": scene_index, "questions": questions}


def _build_annotation(scene: Scene, scene_index: int) -> dict[str, Any]:
    motion = scene.motion
    frame_states = zip(motion.positions.tolist(), motion.velocities.tolist(), motion.is_present.tolist(), strict=True)
    frames = []
    for frame_id, states in enumerate(frame_states):
        objects = [
            {
                "object_id": object_id,
                "location": [*position, RADIUS],
                "velocity": [*velocity, 0],
                "inside_camera_view": is_visible,
            }
            for object_id, (position, velocity, is_visible) in enumerate(zip(*states, strict=True))
        ]
        frames.append({"frame_id": frame_id, "objects": objects})
    return {
        "scene_index": scene_index,
        "object_property": [
            {"object_id": object_id, **dict(zip(ATTRIBUTES, values, strict=True))}
            for object_id, values in enumerate(scene.attributes)
        ],
        "motion_trajectory": frames,
        "collision": [{"object_ids": pair, "frame_id": frame_id} for frame_id, *pair in motion.collisions.tolist()],
    }


def write_videos(folder: PathLike, scenes: Mapping[str, int], seed: int = 0) -> Path:
    """Write generated annotation and question files in CLEVRER's layout, and return their directory.

    Args:
        folder: The output directory, which must be new or empty.
        scenes: The number of videos in each split, "train" and "test".
        seed: Seed of the scenes and questions.
    """
    directory = Path(folder)
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{folder} exists and is not an empty directory; choose a new path")
    with write_atomically(folder) as temporary_directory:
        temporary_directory.mkdir()
        for split, video_count in scenes.items():
            videos = [generate_video(split, index, seed) for index in range(video_count)]
            for annotation, _ in videos:
                name = f"annotation_{annotation['scene_index']:05}.json"
                (temporary_directory / name).write_text(json.dumps(annotation))
            (temporary_directory / QUESTION_FILES[split][0]).write_text(json.dumps([entry for _, entry in videos]))
    return directory


def _draw_scene(rng: np.random.Generator) -> Scene:
    """Return a scene in which some objects start at rest, and the others enter at the edge, aimed at an object."""
    object_count = rng.integers(*OBJECT_COUNT_RANGE)
    resting_count = rng.integers(*RESTING_COUNT_RANGE)
    half_size = np.array(SURFACE.half_size)
    positions = rng.uniform(-0.6, 0.6, (object_count, 2)) * half_size
    velocities = np.zeros((object_count, 2))
    entry_frames = np.where(np.arange(object_count) < resting_count, 0, -1)
    radii = np.full(object_count, RADIUS)
    launch_frames = np.sort(rng.integers(1, FINAL_ENTRY_RANGE[0], object_count - resting_count))
    if rng.random() < FINAL_ENTRY_PROBABILITY:
        launch_frames[-1] = rng.integers(*FINAL_ENTRY_RANGE)
    for index, launch_frame in enumerate(launch_frames, int(resting_count)):
        motion = SURFACE.simulate_discs(positions, velocities, radii, entry_frames, launch_frame + 1)
        target_position = motion.positions[-1, rng.integers(index)] + rng.normal(0, RADIUS, 2)
        edge_direction = rng.uniform(-1, 1, 2)
        positions[index] = edge_direction / np.abs(edge_direction).max() * half_size * 0.999
        entry_frames[index] = launch_frame
        direction = target_position - positions[index]
        velocities[index] = rng.uniform(*SPEED_RANGE) * direction / np.linalg.norm(direction)
    combinations = list(product(*ATTRIBUTES.values()))
    attributes = [combinations[index] for index in rng.choice(len(combinations), object_count, replace=False)]
    return Scene(attributes, SURFACE.simulate_discs(positions, velocities, radii, entry_frames, FRAME_COUNT))


def _is_valid_scene(scene: Scene) -> bool:
    """Return whether the scene's collisions and events are within the limits, and no object enters close to another."""
    positions, _, is_present, collisions = scene.motion
    if len(collisions) < MIN_COLLISIONS or np.diff(collisions[:, 0]).min() < MIN_COLLISION_INTERVAL:
        return False
    event_count = len(collisions) + np.count_nonzero(is_present[1:] != is_present[:-1])
    entry_frames = is_present.argmax(0)
    objects = np.arange(is_present.shape[1])
    entry_distances = np.linalg.norm(positions[entry_frames] - positions[entry_frames, objects][:, None], axis=2)
    is_too_close = (entry_distances < 3 * RADIUS) & is_present[entry_frames] & (objects != objects[:, None])
    return bool(event_count <= MAX_EVENTS and not is_too_close.any())
