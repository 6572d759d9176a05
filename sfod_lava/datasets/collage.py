"""Detection scenes composed from the cut-outs of a classification data set, such as N-CARS's cars and background.

A patch's position, size and irregular edge are sampled before the choice between an object and background, so the
seams carry no information about that choice.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sfod_lava.datasets.class_lists import write_class_list
from sfod_lava.datasets.samples import DataSet
from sfod_lava.errors import InputError
from sfod_lava.events.boxes import create_box_records
from sfod_lava.events.dataset_writer import create_dataset_directory, write_scenes
from sfod_lava.events.recording import Events, Recording, Size
from sfod_lava.graph.nodes import Array

BACKGROUND = "background"
SCALE_RANGE = (0.7, 1.6)  # sampled log-uniformly
MAX_SIZE_FRACTION = 0.7  # of the scene's width or height, for one patch
BACKGROUND_PATCH_RANGE = (4, 24)  # the number of background patches under the foreground
MAX_FOREGROUND_PATCHES = 8
PLACEMENT_ATTEMPTS = 40
DECOY_CANDIDATES = 6  # background cut-outs, of which the closest in size replaces an object
MAX_OVERLAP = 0.15  # between two foreground patches, as a fraction of the smaller
FADE_FRACTION = 0.06  # of a patch's width or height: the border in which it blends into the patches under it


class Rectangle(NamedTuple):
    """The area of a patch, in the scene's pixels."""

    left: int
    top: int
    width: int
    height: int

    def compute_overlap(self, other: "Rectangle") -> float:
        """Return the area of the intersection, as a fraction of the smaller rectangle."""
        width = min(self.left + self.width, other.left + other.width) - max(self.left, other.left)
        height = min(self.top + self.height, other.top + other.height) - max(self.top, other.top)
        return max(0, width) * max(0, height) / min(self.width * self.height, other.width * other.height)


class CollageGenerator:
    """Generates scenes of `size` pixels from one split's cut-outs. `objects` has a list of cut-outs for each class."""

    def __init__(
        self, objects: Sequence[Sequence[Recording]], background: Sequence[Recording], size: Size, duration_us: int
    ) -> None:
        self._objects = objects
        self._background = background
        self._size = size
        self._duration_us = duration_us

    def generate_scene(self, rng: np.random.Generator) -> tuple[Events, Array]:
        """Return a scene's events, and the box records of its objects at its end."""
        patches = []
        for _ in range(rng.integers(*BACKGROUND_PATCH_RANGE)):
            cutout = _choose_cutout(self._background, rng)
            patches.append((cutout, self._choose_rectangle(cutout.extent, rng, overhang=0.5)))
        boxes: list[tuple[float, ...]] = []
        foreground: list[Rectangle] = []
        for _ in range(PLACEMENT_ATTEMPTS):
            class_id = int(rng.integers(len(self._objects)))
            cutout = _choose_cutout(self._objects[class_id], rng)
            rectangle = self._choose_rectangle(cutout.extent, rng)
            is_full = len(foreground) >= MAX_FOREGROUND_PATCHES
            if is_full or any(rectangle.compute_overlap(other) > MAX_OVERLAP for other in foreground):
                continue
            foreground.append(rectangle)
            if rng.random() < 0.5:
                patches.append((cutout, rectangle))
                boxes.append((self._duration_us, *rectangle, class_id, len(foreground), 1))
            else:
                patches.append((self._choose_decoy(cutout.extent, rng), rectangle))
        return self._compose_patches(patches, rng), create_box_records(boxes)

    def _choose_decoy(self, extent: Size, rng: np.random.Generator) -> Recording:
        """Return a background cut-out of a size close to `extent`, because strong rescaling would reveal its class."""
        candidates = [_choose_cutout(self._background, rng) for _ in range(DECOY_CANDIDATES)]
        log_ratios = np.log([candidate.extent for candidate in candidates]) - np.log(extent)
        return candidates[np.square(log_ratios).sum(1).argmin()]

    def _choose_rectangle(self, extent: Size, rng: np.random.Generator, overhang: float = 0) -> Rectangle:
        """Return a random area for a cut-out of `extent`. The fraction `overhang` of it may lie outside the scene."""
        scale = min(np.exp(rng.uniform(*np.log(SCALE_RANGE))), *(MAX_SIZE_FRACTION * np.divide(self._size, extent)))
        size = np.maximum(2, np.multiply(extent, scale).round().astype(int))
        margin = (size * overhang).astype(int)
        return Rectangle(*rng.integers(-margin, self._size - size + margin + 1).tolist(), *size.tolist())

    def _compose_patches(self, patches: list[tuple[Recording, Rectangle]], rng: np.random.Generator) -> Events:
        """Return the events of `patches`, of which later ones occlude earlier ones, sorted by time.

        Each pixel takes all its events from one pixel of one patch, so seams do not have a higher event density.
        """
        patch_indices, source_pixels = np.full((2, self._size.height, self._size.width), -1)
        for index, (cutout, rectangle) in enumerate(patches):
            x, y, cutout_pixels = self._map_pixels(rectangle, cutout.extent, rng)
            patch_indices[y, x] = index
            source_pixels[y, x] = cutout_pixels
        chunks = [
            self._copy_events(cutout, np.flatnonzero(patch_indices == index), source_pixels)
            for index, (cutout, _) in enumerate(patches)
        ]
        events = Events(*map(np.concatenate, zip(*chunks, strict=True)))
        return events.select_rows(np.argsort(events.t, kind="stable"))

    def _map_pixels(self, rectangle: Rectangle, extent: Size, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Return the scene's x and y that a patch covers, and for each the flat pixel index in its cut-out."""
        left, top, width, height = rectangle
        visible_x = np.arange(max(0, -left), min(width, self._size.width - left))
        visible_y = np.arange(max(0, -top), min(height, self._size.height - top))
        edge_distance_x = np.minimum(visible_x + 1, width - visible_x) / width
        edge_distance_y = np.minimum(visible_y + 1, height - visible_y) / height
        opacity = np.minimum(*np.meshgrid(edge_distance_x, edge_distance_y)) / FADE_FRACTION
        rows, columns = np.nonzero(rng.random(opacity.shape) < opacity)
        x = visible_x[columns]
        y = visible_y[rows]
        # Sampling a random point in each pixel avoids block artefacts in an enlarged patch.
        source_x = ((x + rng.random(len(x))) * extent.width / width).astype(int)
        source_y = ((y + rng.random(len(y))) * extent.height / height).astype(int)
        return x + left, y + top, source_y * extent.width + source_x

    def _copy_events(self, cutout: Recording, target_pixels: Array, source_pixels: Array) -> Events:
        """Copy the events of `cutout` to the scene's flat `target_pixels`, each from its entry in `source_pixels`."""
        start_us = cutout.span[0]
        events = cutout.between(start_us, start_us + self._duration_us)
        events = events.select_rows(events.is_inside(cutout.extent))
        # Group the targets by source pixel. Each event is then repeated for every target in its pixel's group.
        sources = source_pixels.flat[target_pixels]
        grouped_targets = target_pixels[np.argsort(sources, kind="stable")]
        group_sizes = np.bincount(sources, minlength=cutout.extent.width * cutout.extent.height)
        group_starts = group_sizes.cumsum() - group_sizes
        event_pixels = events.y.astype(int) * cutout.extent.width + events.x
        copy_counts = group_sizes[event_pixels]
        copy_indices = np.arange(copy_counts.sum()) - np.repeat(copy_counts.cumsum() - copy_counts, copy_counts)
        targets = grouped_targets[np.repeat(group_starts[event_pixels], copy_counts) + copy_indices]
        y, x = np.divmod(targets, self._size.width)
        return Events.from_arrays(np.repeat(events.t - start_us, copy_counts), x, y, np.repeat(events.on, copy_counts))


def _choose_cutout(cutouts: Sequence[Recording], rng: np.random.Generator) -> Recording:
    return cutouts[int(rng.integers(len(cutouts)))]


def write_collage_dataset(
    directory: Path, cutouts: DataSet, scene_counts: Mapping[str, int], size: Size, duration_us: int, seed: int
) -> None:
    """Write `scene_counts[split]` collages of `size` pixels for each split into the new `directory`, in GEN1's layout.

    A split's scenes use only the same split of `cutouts`, a classification data set with a `background` class.
    """
    object_names = [name for name in cutouts.classes if name != BACKGROUND]

    def open_cutouts(split: str, name: str) -> list[Recording]:
        entries = [entry for entry in cutouts.entries.get(split, []) if entry.class_name == name]
        if not entries:
            raise InputError(
                f"{cutouts.directory} has no {split} recordings of {name} to compose scenes from; give N-CARS"
            )
        return [cutouts.get_recording(entry) for entry in entries]

    generators = {}
    for split, scene_count in scene_counts.items():
        if scene_count:
            objects = [open_cutouts(split, name) for name in object_names or ["objects"]]
            generators[split] = CollageGenerator(
                objects, open_cutouts(split, BACKGROUND), size, duration_us
            ).generate_scene
    # N-CARS names its directory in the plural, and GEN1 its class in the singular.
    classes = ["car" if name == "cars" else name for name in object_names]
    comment = "Pieced together from cut-outs, not a recording"
    with create_dataset_directory(directory) as temporary_directory:
        write_scenes(temporary_directory, generators, scene_counts, size, seed, comment)
        write_class_list(temporary_directory / "classes.txt", classes)
