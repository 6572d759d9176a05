"""Labelled images: scikit-learn's digits, or a data set with one directory per class."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from sfod_lava.datasets.annotations import open_image, parse_split
from sfod_lava.errors import InputError
from sfod_lava.graph.nodes import Array, Shape

DIGITS_TRAINING_COUNT = 1200  # the first of the 1,797 images; the others are the test split
DIGITS_WHITE_LEVEL = 16
WHITE_LEVELS = (1, *((1 << bits) - 1 for bits in (8, 10, 12, 14, 16)))


class LabelledImages(NamedTuple):
    pixels: Array  # (N, C, H, W) uint8
    labels: Array  # (N,) class indices


def load_digit_images(split: str, shape: Shape) -> LabelledImages:
    """Return a split of Alpaydin and Kaynak's 8x8 handwritten digits, resized to the (C, H, W) `shape`."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    indices = slice(DIGITS_TRAINING_COUNT) if split == "train" else slice(DIGITS_TRAINING_COUNT, None)
    grey_images = (digits.images[indices] * (255 / DIGITS_WHITE_LEVEL)).round().astype(np.uint8)
    pixels = np.stack([_convert_image(Image.fromarray(image), shape) for image in grey_images])
    return LabelledImages(pixels, digits.target[indices].astype(np.int64))


def read_class_directories(root: Path, split: str, shape: Shape, class_count: int) -> LabelledImages:
    """Read `root/SPLIT/CLASS/*`, in any format that Pillow supports, resized to the (C, H, W) `shape`.

    Class indices follow the sorted, lower-case class names of all splits, which must number `class_count`.
    """
    suffixes = Image.registered_extensions()
    paths = [
        path
        for path in sorted(root.glob("*/*/*"))
        if path.suffix.lower() in suffixes
        and parse_split(path.parts[-3])
        and not any(part.startswith(".") for part in path.parts[-3:])
    ]
    class_names = sorted({path.parent.name.lower() for path in paths})
    split_paths = [path for path in paths if path.parts[-3].lower() == split]
    if not split_paths:
        raise InputError(f"{root} has no images in {split}/CLASS directories; create one directory per class")
    if len(class_names) != class_count:
        raise InputError(
            f"{root} has {len(class_names)} classes, but the recipe has {class_count}; set classes={len(class_names)}"
        )
    labels = np.array([class_names.index(path.parent.name.lower()) for path in split_paths])
    white_level = _find_white_level(paths)
    return LabelledImages(np.stack([_read_image(path, shape, white_level) for path in split_paths]), labels)


def _has_wide_pixels(image: Image.Image) -> bool:
    """Return whether `image` has integer or float pixels of more than 8 bits, which `convert` would clip."""
    return image.mode.startswith(("I", "F"))


def _find_white_level(paths: list[Path]) -> float:
    """Return the smallest standard white level that covers every image in `paths` with more than 8 bits per pixel."""
    maximum = 0.0
    for path in paths:
        with open_image(path) as image:
            if _has_wide_pixels(image):
                maximum = max(maximum, float(np.asarray(image).max()))
    return next((level for level in WHITE_LEVELS if maximum <= level), maximum)


def _read_image(path: Path, shape: Shape, white_level: float) -> Array:
    with open_image(path) as image:
        if not _has_wide_pixels(image):
            return _convert_image(image, shape)
        pixels = (np.asarray(image, float) * (255 / white_level)).round().clip(0, 255)
        return _convert_image(Image.fromarray(pixels.astype(np.uint8)), shape)


def _convert_image(image: Image.Image, shape: Shape) -> Array:
    """Return `image` as a uint8 array of the (C, H, W) `shape`."""
    channels, height, width = shape
    resized = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)
