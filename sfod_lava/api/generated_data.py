"""Generate a recipe's synthetic data set once, in a subdirectory of the output directory that its digest names."""

import logging
from collections.abc import Callable
from pathlib import Path

from sfod_lava.datasets.collage import write_collage_dataset
from sfod_lava.datasets.samples import DataSet
from sfod_lava.distributed import DistributedContext
from sfod_lava.errors import InputError
from sfod_lava.events.generated import generate_dataset
from sfod_lava.events.recording import Size
from sfod_lava.files.digest import compute_digest
from sfod_lava.files.locking import reserve_directory
from sfod_lava.training.recipe import Recipe

type SceneCounts = dict[str, int]  # by split
log = logging.getLogger(__name__)


def ensure_street_scenes(recipe: Recipe, output_directory: Path) -> Path:
    """Return the directory of the street scenes of `recipe`, and generate them if it does not exist."""
    if recipe.generated is None or recipe.generated.scenes != "streets":
        raise InputError(f"the recipe {recipe.name} needs data; give a data set with --data DIR")

    def write_scenes(directory: Path, scene_counts: SceneCounts, size: Size) -> None:
        generate_dataset(directory, scene_counts, size, seed=recipe.seed)

    return _ensure_scenes(recipe, output_directory, write_scenes)


def ensure_collages(recipe: Recipe, output_directory: Path, crops: DataSet) -> Path:
    """Return the directory of the detection scenes composed from `crops`, and generate them if it does not exist."""
    split_digests = [crops.compute_digest(split) for split in crops.entries]
    window_us = recipe.model.encoder.window_us
    crops.reserve_validation_split(recipe.training.holdout)

    def write_scenes(directory: Path, scene_counts: SceneCounts, size: Size) -> None:
        write_collage_dataset(directory, crops, scene_counts, size, window_us, recipe.seed)

    return _ensure_scenes(recipe, output_directory, write_scenes, split_digests, window_us, recipe.training.holdout)


def ensure_directory(directory: Path, write: Callable[[Path], None]) -> None:
    """Call `write(directory)` unless it exists. Its parent is locked meanwhile, as it is during training."""
    if directory.exists():
        return
    with reserve_directory(directory.parent):
        if not directory.exists():
            write(directory)


def _ensure_scenes(
    recipe: Recipe,
    output_directory: Path,
    write_scenes: Callable[[Path, SceneCounts, Size], None],
    *digest_inputs: object,
) -> Path:
    """Call `write_scenes` on rank 0. `digest_inputs` are the values besides `recipe` that determine the scenes."""
    scene_counts = recipe.generated.model_dump(exclude={"scenes"}) if recipe.generated else {}
    encoder = recipe.model.encoder
    size = recipe.sensor_size or Size(encoder.width, encoder.height)
    scene_directory = (
        output_directory / f"generated-{compute_digest(scene_counts, size, recipe.seed, *digest_inputs)[:12]}"
    )

    def generate_scenes(directory: Path) -> None:
        log.info("Generating %d scenes in %s", sum(scene_counts.values()), directory)
        write_scenes(directory, scene_counts, size)

    world = DistributedContext.read_environment()
    if world.rank == 0:
        ensure_directory(scene_directory, generate_scenes)
    world.gather_objects(None)  # a barrier: the other ranks wait for the files
    return scene_directory
