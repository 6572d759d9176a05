"""The input and output types of the readers in `layouts/`, and the helpers that they share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from sfod_lava.datasets.directories import SPLIT_DIRECTORY
from sfod_lava.errors import InputError
from sfod_lava.events.recording import Size
from sfod_lava.graph.nodes import Array

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".pgm", ".ppm")


@dataclass(frozen=True, slots=True, eq=False)
class LabelledImage:
    """A photograph, or one frame of a video."""

    path: Path  # of the image, or of the video file
    split: str
    corners: Array  # (n, 4): left, top, right and bottom, as fractions of the image
    names: Sequence[str]  # each box's class
    is_ignored: Array  # (n,) bool: crowds, and difficult or occluded objects
    labelled_classes: frozenset[str]  # objects of any other class may be present without a box
    size: Size | None = None  # as the annotation states it
    sequence: Path | None = None  # a video's directory
    frame_index: int = 0
    previous_path: Path | None = None  # of the preceding frame, if frames are image files


@dataclass(frozen=True)
class SourceFiles:
    """The files of the image source in `directory`.

    `paths` are all of its files, sorted. `root_paths` are the files directly in the data set's `root`, which may
    include a class list.
    """

    root: Path
    directory: Path
    paths: Sequence[Path]
    root_paths: Sequence[Path]
    expected_classes: Sequence[str] = ()  # names that are known to be classes

    def filter_by_suffix(self, *suffixes: str) -> list[Path]:
        """Return the paths with one of the lower-case `suffixes`, in any letter case."""
        return [path for path in self.paths if path.suffix.lower() in suffixes]

    def find_split(self, path: Path) -> str:
        """Return the split that the innermost directory above `path` names, or `train`."""
        return parse_split(*reversed(path.relative_to(self.root).parent.parts)) or "train"


def parse_split(*names: str) -> str | None:
    """Return the split in the first of `names` that has one, such as `val` for `instances_val2017`."""
    matches = (SPLIT_DIRECTORY.fullmatch(name.lower()) for name in names)
    return next((match[2] for match in matches if match), None)


def normalise_corners(corners: Array, size: Size, label_path: Path) -> Array:
    """Convert (n, 4) `corners` from pixels to fractions of an image of `size`. Errors name `label_path`."""
    if not np.isfinite(corners).all():
        raise InputError(f"{label_path} has a box with a missing or infinite coordinate; correct it")
    return corners.reshape(-1, 4) / np.tile(size, 2)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image lazily. A decoding error inside the block becomes an `InputError`."""
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be decoded as an image ({error}); replace or remove it") from None


def read_image_size(path: Path) -> Size:
    """Return the size of the image at `path`, without decoding its pixels."""
    with open_image(path) as image:
        return Size(*image.size)
