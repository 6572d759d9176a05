"""The `convert` command: simulate event recordings from labelled images or video."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

from sfod_lava.datasets.annotations import LabelledImage, parse_split
from sfod_lava.datasets.class_lists import write_class_list
from sfod_lava.datasets.images import ImageDataSet
from sfod_lava.datasets.simulated import write_recordings
from sfod_lava.errors import InputError
from sfod_lava.files import PathLike, validate_output_directory, write_atomically
from sfod_lava.files.display import Displayable
from sfod_lava.progress import ProgressBar
from sfod_lava.training.recipe import Recipe, load_recipe


@dataclass(frozen=True, repr=False)
class Converted(Displayable):
    """The result of `convert`."""

    directory: Path
    windows: dict[str, int]  # by split
    classes: tuple[str, ...]


def convert(recipe: Recipe | PathLike, data: PathLike, out: PathLike, progress: bool = False) -> Converted:
    """Write one simulated window for each labelled image of `data`, as a data set of recordings in the directory `out`.

    The `recipe` gives the input's size and duration, the classes, the `[images]` settings and the seed.
    Source weights do not apply. `out` must be new or empty.
    """
    recipe = load_recipe(recipe)
    output_directory = validate_output_directory(out)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise InputError(f"{output_directory} is not empty; name a new directory")
    dataset = ImageDataSet.find_dataset(data, recipe.images.model_copy(update={"weights": {}}), recipe.model.classes)
    if dataset is None:
        raise InputError(f"{data} is not a directory of images or video with VOC, YOLO, COCO or MOT labels; give one")
    dataset.require_task(recipe.model.task)
    recipe = recipe.resolve_classes(dataset.classes)
    write_dataset(dataset, recipe, list(dataset.entries), output_directory, progress)
    window_counts = {split: len(images) for split, images in dataset.entries.items()}
    return Converted(output_directory, window_counts, tuple(recipe.model.classes))


def write_dataset(
    dataset: ImageDataSet, recipe: Recipe, splits: Sequence[str], directory: Path, progress: bool = False
) -> None:
    """Write `splits` of `dataset` into a new `directory`, atomically.

    The events are simulated on the CPU, so that the same seed gives the same files.
    """
    import torch

    from sfod_lava.training.image_batches import simulate_fixed_windows

    def get_recording_name(image: LabelledImage) -> str:
        if image.sequence and not parse_split(image.sequence.name):
            return image.sequence.name
        return dataset.source_names[image]

    classes = recipe.model.classes
    total = sum(len(dataset.get_images(split)) for split in splits)
    # An empty directory may be a link or the working directory, which a rename must not replace by name.
    with write_atomically(directory.resolve()) as staging, ProgressBar("Simulating", "window", total, progress) as bar:
        for split in splits:
            (staging / split).mkdir(parents=True)
            images = dataset.get_images(split)
            windows = simulate_fixed_windows(dataset, images, recipe, torch.device("cpu"), recipe.seed)
            for index, (name, group) in enumerate(groupby(images, get_recording_name)):
                image_count = len(list(group))
                prefix = staging / split / f"{index:03}-{name}"
                write_recordings(prefix, islice(windows, image_count), recipe.model.encoder, len(classes))
                bar.update(image_count)
        write_class_list(staging / "classes.txt", classes)
