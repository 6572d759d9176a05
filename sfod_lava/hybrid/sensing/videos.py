"""Read clips from video files, each of which has a text file with its target's boxes."""

import re
from itertools import islice
from pathlib import Path

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.events.formats.text import (
    BLANK_OR_COMMENT,
    NUMBER,
    SEPARATORS,
    TextLayout,
    find_layout,
    read_lines,
    split_cells,
)
from sfod_lava.events.video_reader import VIDEO_SUFFIXES, VideoReader
from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.sensing.clips import Clip, simulate_camera

BOX_SUFFIXES = (".txt", ".csv")
BOX_FIELDS = (("x", "left"), ("y", "top"), ("w", "width"), ("h", "height"))  # accepted headers of each column
COORDINATE_HEADER = re.compile(r"c?[xy]\w{0,4}", re.IGNORECASE)


def find_videos(source: Path, split: str) -> list[Path]:
    """Return the videos in the `split` subdirectory of `source`, or `source` itself if it is a file."""
    if source.is_file():
        return [source]
    video_paths = [
        path
        for path in sorted(source.glob("*/*"))
        if path.parent.name.lower() == split and path.suffix.lower() in VIDEO_SUFFIXES and not path.name.startswith(".")
    ]
    if not video_paths:
        raise InputError(f"{source} has no videos in a {split} directory; add NAME.mp4, with its boxes in NAME.txt")
    return video_paths


def read_video_clip(path: Path, size: Size, min_tick_count: int, tick_us: int, rng: np.random.Generator) -> Clip:
    """Return the video at `path` as a clip with one target.

    Args:
        path: The video. Its box file has the same stem, and one box per frame or only the first frame's.
        size: The size to which images and boxes are scaled.
        min_tick_count: A video with fewer ticks is rejected.
        tick_us: The interval at which images and boxes are interpolated.
        rng: Source of the simulated camera's noise.
    """
    video = VideoReader(path)
    box_path = _find_box_file(path)
    xywh = read_track(box_path)
    corners = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    clipped = corners.clip(0, np.tile(video.size, 2))
    invisible_indices = np.flatnonzero((clipped[:, 2:] - clipped[:, :2]).min(1) <= 1)
    if invisible_indices.size:
        raise InputError(
            f"{box_path}: box {invisible_indices[0] + 1} covers at most a pixel of the {video.size} video; specify x, "
            "y, width and height in its pixels, and trim the video where the target leaves it"
        )
    images = list(video.read_frames(size, tick_us))
    if len(images) < min_tick_count:
        raise InputError(f"{path} is shorter than {(min_tick_count - 1) * tick_us / 1e6:g} s; use a longer video")
    if len(xywh) not in (1, video.frames_read):
        raise InputError(
            f"{path} has {video.frames_read} frames, but {box_path} has {len(xywh)} boxes; specify one per frame"
        )
    frame_positions = np.arange(len(images)) * tick_us / video.frame_us
    scaled_corners = corners * np.tile(np.divide(size, video.size), 2)
    coordinates = [np.interp(frame_positions, range(len(xywh)), coordinate) for coordinate in scaled_corners.T]
    boxes = np.stack(coordinates, 1)[:, None].astype(np.float32)
    stored_images, events = simulate_camera(images, tick_us, rng)
    return Clip(stored_images, events, boxes, path.name, video.size, is_labelled=len(xywh) > 1)


def _find_box_file(video_path: Path) -> Path:
    stem = video_path.stem
    paths = [path for path in video_path.parent.iterdir() if path.stem == stem and path.suffix.lower() in BOX_SUFFIXES]
    if len(paths) != 1:
        raise InputError(
            f"{video_path} needs exactly one {stem}.txt or {stem}.csv in its directory, with x, y, width and height "
            f"for each frame; found {len(paths)}"
        )
    return paths[0]


def read_track(path: Path) -> Array:
    """Return the (frames, 4) left, top, width and height in a text file, which may start with a title and a header."""
    lines = list(read_lines(path))
    layout = find_layout(lines, BOX_FIELDS)
    title_line_count = layout.first_row_index - (layout.time_header is not None) if layout else len(lines)
    for line_number, line in enumerate(lines[:title_line_count], start=1):
        if not BLANK_OR_COMMENT.fullmatch(line) and _is_tabular(line):
            raise _create_line_error(path, line_number, line)
    boxes = []
    if layout:
        for line_number, line in islice(enumerate(lines, start=1), layout.first_row_index, None):
            if not BLANK_OR_COMMENT.fullmatch(line):
                boxes.append(_parse_box(path, line_number, line, layout))
    if not boxes:
        raise InputError(f"{path} has no line with x, y, width and height; save one per frame, in UTF-8")
    return np.array(boxes)


def _parse_box(path: Path, line_number: int, line: str, layout: TextLayout) -> list[float]:
    cells = split_cells(line, layout.separator)
    values = [cells[index] for index in layout.column_indices if index < len(cells)]
    # NUMBER also matches true and false.
    is_numeric = all(NUMBER.fullmatch(value) and re.search(r"\d", value) for value in values)
    if len(values) != len(BOX_FIELDS) or not is_numeric:
        raise _create_line_error(path, line_number, line)
    box = [float(value.replace(",", ".")) for value in values]
    if min(box[2:]) <= 0 or not np.isfinite(box).all():
        raise InputError(
            f"{path}, line {line_number}: box {box} must be finite, with a positive width and height; "
            "trim the video where the target is out of view"
        )
    return box


def _create_line_error(path: Path, line_number: int, line: str) -> InputError:
    return InputError(f"{path}, line {line_number}: '{line.strip()[:80]}' is not x, y, width and height; correct it")


def _is_tabular(line: str) -> bool:
    """Return whether `line` is an unsupported header (such as x1, y1, x2, y2) or a malformed row, not a title."""
    words = line.split()
    coordinate_count = sum(bool(NUMBER.fullmatch(word) or COORDINATE_HEADER.fullmatch(word)) for word in words)
    cell_count = max(sum(map(bool, split_cells(line, separator))) for separator in SEPARATORS if separator)
    return cell_count >= len(BOX_FIELDS) - 1 or (coordinate_count >= 2 and 2 * coordinate_count >= len(words))
