"""Pascal VOC: one XML file for each image."""

from pathlib import Path

from sfod_lava.datasets.annotations import LabelledImage, SourceFiles, normalise_corners, read_image_size
from sfod_lava.datasets.class_lists import read_class_list
from sfod_lava.datasets.labels import read_voc
from sfod_lava.datasets.layouts.pairing import find_class_lists, match_labels
from sfod_lava.files import read_text


def read_voc_images(files: SourceFiles) -> list[LabelledImage]:
    """Return the images in `files` that have an XML file. If `ImageSets/Main` exists, only those that it lists."""
    pairs = {image: label for image, label in match_labels(files, ".xml").items() if label}
    if not pairs:
        return []
    splits = _read_image_sets(files)
    annotations = {image: read_voc(label) for image, label in pairs.items() if not splits or image.stem in splits}
    classes = frozenset[str]().union(
        *map(read_class_list, find_class_lists(files)), *(voc.names for voc in annotations.values())
    )
    return [
        LabelledImage(
            path=image,
            split=splits.get(image.stem) or files.find_split(image),
            corners=normalise_corners(voc.corners, voc.sensor or read_image_size(image), pairs[image]),
            names=voc.names,
            is_ignored=voc.is_difficult,
            labelled_classes=classes,
            size=voc.sensor,
        )
        for image, voc in annotations.items()
    ]


def _read_image_sets(files: SourceFiles) -> dict[str, str]:
    """Map each listed image's name to its split."""
    lists: dict[str, Path] = {path.stem: path for path in files.paths if path.match("ImageSets/Main/*.txt")}
    splits: dict[str, str] = {}
    for name in ("trainval", "train", "val", "test"):
        if name in lists:
            stems = filter(None, map(str.strip, read_text(lists[name]).splitlines()))
            splits |= dict.fromkeys(stems, "train" if name == "trainval" else name)
    return splits
