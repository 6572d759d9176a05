"""YOLO: one text file for each image."""

import numpy as np

from sfod_lava.datasets.annotations import LabelledImage, SourceFiles
from sfod_lava.datasets.class_lists import assign_class_lists, merge_names
from sfod_lava.datasets.class_names import list_numeric_names
from sfod_lava.datasets.labels import read_yolo
from sfod_lava.datasets.layouts.pairing import find_class_lists, match_labels
from sfod_lava.errors import InputError
from sfod_lava.events.boxes import NO_BOXES
from sfod_lava.events.recording import Size


def read_yolo_images(files: SourceFiles) -> list[LabelledImage]:
    """Return the images of each directory with YOLO labels. An image without a label file has no objects."""
    pairs = match_labels(files, ".txt")
    directories = {image.parent for image, label in pairs.items() if label}
    annotations = {
        image: read_yolo(label, Size(1, 1)) if label else NO_BOXES
        for image, label in pairs.items()
        if image.parent in directories
    }
    if not annotations:
        return []
    label_paths = {image: label for image in annotations if (label := pairs[image])}
    used_ids = {label: set(annotations[image].classes.tolist()) for image, label in label_paths.items()}
    list_paths = find_class_lists(files)
    stated_names = assign_class_lists(used_ids, list_paths, files.expected_classes) if list_paths else {}
    all_names = merge_names(stated_names.values()) or list_numeric_names(set[int]().union(*used_ids.values()))
    classes = frozenset(all_names)
    images = []
    for image, boxes in annotations.items():
        names = stated_names.get(label_paths.get(image, image)) or all_names
        if (class_id := boxes.classes.max(initial=-1)) >= len(names):
            raise InputError(
                f"{pairs[image]} has class id {class_id}, but only {len(names)} classes have names; "
                f"list them all in {files.directory / 'classes.txt'}"
            )
        box_names = [names[index] for index in boxes.classes]
        is_ignored = np.zeros(len(box_names), bool)
        images.append(LabelledImage(image, files.find_split(image), boxes.corners, box_names, is_ignored, classes))
    return images
