"""MOTChallenge: a directory for each video, with `gt/gt.txt` and either `img1/` or one video file."""

import configparser
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sfod_lava.datasets.annotations import (
    IMAGE_SUFFIXES,
    LabelledImage,
    SourceFiles,
    normalise_corners,
    read_image_size,
)
from sfod_lava.datasets.class_lists import read_class_list
from sfod_lava.errors import InputError
from sfod_lava.events.recording import Size
from sfod_lava.events.video_reader import VIDEO_SUFFIXES, VideoReader
from sfod_lava.files import open_text, read_text
from sfod_lava.graph.nodes import Array

MIN_VISIBILITY = 0.35
MAX_FRAME_NUMBER = 10_000_000
CLASS_COLUMN_COUNT = 9  # MOT15 has 10 columns, and no class or visibility
PEDESTRIAN = "pedestrian"
# MOT16's class ids. A distractor is a rider, a static person, a mannequin, a reflection or a crowd.
OTHER_CLASS_NAMES = {3: "car", 4: "bicycle", 5: "motorbike", 6: "non-motorized vehicle"}
DISTRACTOR_IDS = (2, 7, 8, 12, 13)
OCCLUDER_IDS = (9, 10, 11)


def read_mot_images(files: SourceFiles) -> list[LabelledImage]:
    """Return the frames of every sequence in `files`, up to its last labelled frame."""
    label_paths = [path for path in files.paths if path.match("gt/gt.txt")]
    return [
        image for path in label_paths for image in _read_sequence(path, files.find_split(path), files.expected_classes)
    ]


def _read_sequence(label_path: Path, split: str, expected_classes: Sequence[str]) -> list[LabelledImage]:
    directory = label_path.parent.parent
    rows = _read_rows(label_path)
    frame_count = int(rows[-1, 0])
    rows, names, is_ignored = _classify_rows(rows, label_path, expected_classes)
    classes = frozenset(names.tolist())
    paths = _find_frames(directory, frame_count)
    is_video_file = paths[0].suffix.lower() in VIDEO_SUFFIXES
    size = _read_stated_size(directory) or (VideoReader(paths[0]).size if is_video_file else read_image_size(paths[0]))
    top_left = rows[:, 2:4] - 1  # MOT counts pixels from 1
    corners = normalise_corners(np.hstack([top_left, top_left + rows[:, 4:6]]), size, label_path)
    bounds = np.searchsorted(rows[:, 0], np.arange(frame_count + 1) + 1)
    return [
        LabelledImage(
            path=paths[index],
            split=split,
            corners=corners[frame_rows],
            names=names[frame_rows].tolist(),
            is_ignored=is_ignored[frame_rows],
            labelled_classes=classes,
            sequence=directory,
            frame_index=index,
            previous_path=paths[index - 1] if index and not is_video_file else None,
        )
        for index, frame_rows in enumerate(map(slice, bounds, bounds[1:]))
    ]


def _read_rows(path: Path) -> Array:
    """Return the rows of a `gt.txt` file, sorted by frame number."""
    expected = "comma-separated rows of frame (from 1), id, left, top, width, height and confidence"
    try:
        with open_text(path) as file, warnings.catch_warnings(action="ignore"):
            lines = filter(None, (line.rstrip(", \t\n") for line in file))
            rows = np.loadtxt(lines, delimiter=",", comments=None, quotechar='"', ndmin=2)
    except ValueError as error:
        raise InputError(f"{path} needs {expected}, in UTF-8 ({error}); correct it") from None
    if not np.isfinite(rows).all():
        raise InputError(f"{path} has a missing or infinite value in row {np.isfinite(rows).all(1).argmin() + 1}")
    if rows.shape[1] < 7 or not ((rows[:, 0] >= 1) & (rows[:, 0] <= MAX_FRAME_NUMBER)).all():
        raise InputError(f"{path} needs {expected}; correct it")
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _classify_rows(rows: Array, path: Path, expected_classes: Sequence[str]) -> tuple[Array, Array, Array]:
    """Return the rows that are objects, their class names, and which of them are ignored."""
    if rows.shape[1] != CLASS_COLUMN_COUNT:
        return rows, np.full(len(rows), PEDESTRIAN), rows[:, 6] == 0
    if (class_list := path.with_name("labels.txt")).is_file():  # as CVAT exports it
        used_ids = set(rows[:, 7].astype(int).tolist())
        names = dict(enumerate(read_class_list(class_list, used_ids, expected_classes, first_id=1), 1))
        is_ignored = rows[:, 6] == 0
    else:
        names = dict.fromkeys((-1, 1, *DISTRACTOR_IDS), PEDESTRIAN) | OTHER_CLASS_NAMES
        rows = rows[~np.isin(rows[:, 7], OCCLUDER_IDS)]
        # The confidence column is 0 for every class but pedestrians.
        is_ignored = np.isin(rows[:, 7], DISTRACTOR_IDS) | ((rows[:, 6] == 0) & (rows[:, 7] <= 1))
    if unknown_ids := set(rows[:, 7].tolist()) - names.keys():
        raise InputError(f"{path} has class id {min(unknown_ids):g}; list the class names from id 1 in {class_list}")
    is_occluded = (rows[:, 8] >= 0) & (rows[:, 8] < MIN_VISIBILITY)
    return rows, np.array([names[class_id] for class_id in rows[:, 7].tolist()]), is_ignored | is_occluded


def _find_frames(directory: Path, frame_count: int) -> list[Path]:
    """Return the file that holds each frame. Image files are numbered from 0 or from 1."""
    paths = sorted(path for path in (*directory.glob("*"), *directory.glob("img1/*")) if not path.name.startswith("."))
    frames = [path for path in paths if path.parent != directory and path.suffix.lower() in IMAGE_SUFFIXES]
    videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    if not frames and len(videos) == 1:
        return videos * frame_count
    frames.sort(key=lambda path: (len(path.stem), path.stem))
    if len(frames) < frame_count:
        raise InputError(
            f"{directory} labels {frame_count} frames, but has {len(frames)} images in img1 and {len(videos)} "
            "video files; it needs every frame, or one video"
        )
    return frames


def _read_stated_size(directory: Path) -> Size | None:
    """Return the size that the boxes refer to, which may differ from that of the stored frames."""
    path = directory / "seqinfo.ini"
    if not path.is_file():
        return None
    parser = configparser.ConfigParser(inline_comment_prefixes=("#", ";"))
    try:
        parser.read_string(read_text(path))
        return Size.from_pair((parser.getint("Sequence", "imWidth"), parser.getint("Sequence", "imHeight")))
    except (configparser.Error, ValueError, InputError) as error:
        raise InputError(f"{path} needs a positive imWidth and imHeight under [Sequence] ({error})") from None
