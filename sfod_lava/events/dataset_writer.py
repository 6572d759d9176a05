"""Write generated scenes as a data set in GEN1's layout."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.events.recording import Events, Size
from sfod_lava.files import write_atomically
from sfod_lava.graph.nodes import Array

SPLITS = ("train", "val", "test")  # a split's index is part of its scenes' seeds

type SceneGenerator = Callable[[np.random.Generator], tuple[Events, Array]]  # returns events and box records


@contextmanager
def create_dataset_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `directory` if the block succeeds. `directory` must be absent or empty."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} exists and is not an empty directory; specify a new one")
    with write_atomically(directory) as temporary_directory:
        yield temporary_directory


def write_scenes(
    directory: Path,
    generators: Mapping[str, SceneGenerator],
    scene_counts: Mapping[str, int],
    sensor: Size,
    seed: int,
    comment: str,
) -> None:
    """Write `scene_counts[split]` scenes of `generators[split]` into a subdirectory for each split.

    Each scene has its own random generator, derived from `seed`. `comment` is the first line of each DAT header.
    """
    for split, generate_scene in generators.items():
        (directory / split).mkdir(parents=True)
        for index in range(scene_counts[split]):
            events, boxes = generate_scene(np.random.default_rng([seed, index, 1 + SPLITS.index(split)]))
            write_dat(directory / split / f"scene{index:05}_td.dat", events, sensor, comment)
            np.save(directory / split / f"scene{index:05}_bbox.npy", boxes)
