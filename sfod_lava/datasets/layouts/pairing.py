"""Match images to the label files of the same name, and find their class lists."""

from pathlib import Path

from sfod_lava.datasets.annotations import IMAGE_SUFFIXES, SourceFiles
from sfod_lava.datasets.class_lists import YAML_SUFFIXES, read_class_list

PARALLEL_DIRECTORIES = {"images", "jpegimages", "labels", "annotations"}
CLASS_LIST_NAMES = ("classes.txt", "obj.names")


def match_labels(files: SourceFiles, suffix: str) -> dict[Path, Path | None]:
    """Map each image to its label file with `suffix`, or to None.

    The label file is in the image's directory, or in a parallel one, such as `labels` for `images`.
    """

    def make_key(path: Path) -> tuple[str, ...]:
        parts = path.relative_to(files.directory).with_suffix("").parts
        return tuple(part for part in parts if part.lower() not in PARALLEL_DIRECTORIES)

    labels = {make_key(path): path for path in files.filter_by_suffix(suffix)}
    return {path: labels.get(make_key(path)) for path in files.filter_by_suffix(*IMAGE_SUFFIXES)}


def find_class_lists(files: SourceFiles) -> list[Path]:
    """Return the source's `classes.txt`, `obj.names` and YAML files with `names`; if it has none, the data set's."""

    def is_class_list(path: Path) -> bool:
        return path.name.lower() in CLASS_LIST_NAMES or (
            path.suffix.lower() in YAML_SUFFIXES and bool(read_class_list(path))
        )

    return list(filter(is_class_list, files.paths)) or list(filter(is_class_list, files.root_paths))
