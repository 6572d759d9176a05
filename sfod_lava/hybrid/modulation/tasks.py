"""Permutation tasks in groups of related ones, and the recordings whose inputs they permute."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from sfod_lava.datasets.samples import DataSet
from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.events.camera import EventCamera
from sfod_lava.events.voxel import encode_voxel_cube
from sfod_lava.graph.network import Encoder
from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.images import load_digit_images
from sfod_lava.hybrid.recipes import TASKS_PER_GROUP

SHUFFLED_FRACTION_RANGE = (300 / 2312, 400 / 2312)  # of the inputs, between consecutive tasks of a group
SACCADE_POINTS = np.array([(0, 0), (1, 0.5), (0, 1), (0, 0)]) - (0.5, 0.5)  # N-MNIST's triangle, as (y, x)
SACCADE_AMPLITUDE = 0.15  # as a fraction of the sensor's height
MARGIN_FRACTION = 0.12  # of the sensor's height
FRAME_INTERVAL_COUNT = 9  # per recording
RECORDINGS_PER_TRAINING_DIGIT = 3
CAMERA = EventCamera(threshold=0.5, interpolation=1, noise_hz=0.5)


class PackedRecordings(NamedTuple):
    """Labelled recordings, with one bit per input and step."""

    packed_spikes: Array  # (N, steps, inputs / 8) uint8
    labels: Array  # (N,) class indices

    def unpack_spikes(self, indices: Array | slice, permutation: Array) -> Array:
        """Return the (N, steps, inputs) spikes of the recordings at `indices`, with a task's input `permutation`."""
        return np.unpackbits(self.packed_spikes[indices], axis=2, count=len(permutation)).take(permutation, 2)


def generate_permutations(task_count: int, input_count: int, rng: np.random.Generator) -> Array:
    """Return (task_count, input_count) permutations.

    The first of each group is independent. Each later one shuffles a contiguous range of its predecessor.
    """
    permutations: list[Array] = []
    for task in range(task_count):
        permutation = permutations[-1].copy() if task % TASKS_PER_GROUP else rng.permutation(input_count)
        length = int(input_count * rng.uniform(*SHUFFLED_FRACTION_RANGE))
        start = rng.integers(input_count - length + 1)
        rng.shuffle(permutation[start : start + length])
        permutations.append(permutation)
    return np.stack(permutations)


def compute_similarity(permutations: Array) -> Array:
    """Return the (N, N) fractions of positions at which two of the N `permutations` are equal."""
    return np.stack([(permutations == permutation).mean(1, dtype=np.float32) for permutation in permutations])


def read_recordings(directory: Path, split: str, encoder: Encoder, class_count: int) -> PackedRecordings:
    """Read and encode a split of the classification data set in `directory`, which must have `class_count` classes."""
    dataset = DataSet(directory, Size(*encoder.sensor) if encoder.sensor else None)
    dataset.require_task("classification")
    if len(dataset.classes) != class_count:
        raise InputError(
            f"{directory} has {len(dataset.classes)} classes, but the recipe has {class_count}; "
            f"set classes={len(dataset.classes)}"
        )
    samples = dataset.list_samples(split, encoder, dataset.classes)
    packed_spikes = np.stack([_pack_cube(sample.encode_cube()) for sample in samples])
    return PackedRecordings(packed_spikes, np.array([sample.label for sample in samples]))


def simulate_digit_recordings(split: str, encoder: Encoder) -> PackedRecordings:
    """Return simulated recordings of scikit-learn's digits, from a camera that follows N-MNIST's saccades."""
    size = Size(encoder.width, encoder.height)
    margin = math.ceil(MARGIN_FRACTION * encoder.height)
    digits = load_digit_images(split, (1, max(1, size.height - 2 * margin), max(1, size.width - 2 * margin)))
    images = np.pad(digits.pixels[:, 0] / 255, [(0, 0), (margin, margin), (margin, margin)])
    rng = np.random.default_rng(split == "train")
    repeat_count = RECORDINGS_PER_TRAINING_DIGIT if split == "train" else 1
    frame_positions = np.linspace(0, len(SACCADE_POINTS) - 1, FRAME_INTERVAL_COUNT + 1)
    coordinates = [np.interp(frame_positions, range(len(SACCADE_POINTS)), axis) for axis in SACCADE_POINTS.T]
    trajectory = np.stack(coordinates, 1) * SACCADE_AMPLITUDE * size.height
    cubes = []
    for image in images.repeat(repeat_count, 0):
        offsets = trajectory + rng.uniform(-0.5, 0.5, 2)
        frames = (0.1 + 0.9 * ndimage.shift(image, offset, order=1) for offset in offsets)
        events = CAMERA.simulate_events(frames, encoder.window_us // FRAME_INTERVAL_COUNT, rng)
        cubes.append(_pack_cube(encode_voxel_cube(events, 0, encoder, size)))
    return PackedRecordings(np.stack(cubes), digits.labels.repeat(repeat_count))


def _pack_cube(cube: Array) -> Array:
    return np.packbits(cube.reshape(len(cube), -1), axis=1)
