"""Tell recordings from label files, and pair those that have the same name."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

from sfod_lava.datasets.box_csv import has_box_header
from sfod_lava.datasets.directories import (
    CSV_LABEL_PATTERN,
    LABEL_SUFFIXES,
    MATLAB_SUFFIX,
    LabelFormat,
    RecordingEntry,
    SplitFile,
    get_recording_stem,
    has_original_format,
    is_recording,
)
from sfod_lava.errors import InputError
from sfod_lava.events.formats import columns, text

CSV_SUFFIXES = (".csv", ".tsv")
FORMATS_BY_SUFFIX: dict[str, LabelFormat] = {".npy": "box", ".xml": "VOC", ".txt": "YOLO"}
PRECEDENCE = (*LABEL_SUFFIXES, *CSV_SUFFIXES)  # between label files of one recording
# The names of parallel directories, which hold the two files of a pair.
LABEL_DIRECTORIES = {"labels", "annotations", "boxes", "bbox", "xml", "yolo", "voc"}
RECORDING_DIRECTORIES = {"images", "events", "recordings", "data", "numpy", "npy", "raw", "dat", "h5", "hdf5"}
PARALLEL_DIRECTORIES = LABEL_DIRECTORIES | RECORDING_DIRECTORIES

type PairKey = tuple[str, ...]  # the directory names that identify a pair, then its stem


class LabelName(NamedTuple):
    stem: str  # empty for a file such as labels.csv, which labels the only recording in its directory
    suffix: str  # one of PRECEDENCE


class FileRoles(NamedTuple):
    recordings: set[Path]
    labels: dict[Path, LabelName]


def create_pair_key(directory_names: Iterable[str], stem: str) -> PairKey:
    """Return the key that a recording shares with its label file, which omits the names of parallel directories."""
    return (*(name for name in directory_names if name.lower() not in PARALLEL_DIRECTORIES), stem)


def classify_files(root: Path, paths: Sequence[Path], bag_directories: set[Path]) -> FileRoles:
    """Return the recordings and label files among `paths`, which are below `root` and include `bag_directories`.

    Text files can be either, so their content is read where their names and directories do not decide.
    """

    def is_in_label_directory(path: Path) -> bool:
        return any(name.lower() in LABEL_DIRECTORIES for name in path.parts[len(root.parts) : -1])

    recordings = set(filter(is_recording, paths)) | bag_directories
    binary_stems = {get_recording_stem(path.name) for path in recordings if path.suffix.lower() not in CSV_SUFFIXES}
    stems = {get_recording_stem(path.name) for path in recordings}
    labels = {}
    for path in paths:
        name = path.name.lower()
        if suffix := next((suffix for suffix in LABEL_SUFFIXES if name.endswith(suffix)), None):
            labels[path] = LabelName(name.removesuffix(suffix), suffix)
        elif match := CSV_LABEL_PATTERN.search(name):
            stem = get_recording_stem(f"{name[: match.start()]}.csv")
            if stem in stems or not _is_event_table(path):
                labels[path] = LabelName(stem, path.suffix.lower())
            else:  # such as hdr_boxes.csv
                recordings.add(path)
        elif name.endswith(CSV_SUFFIXES):
            stem = get_recording_stem(name)
            if (stem in binary_stems or is_in_label_directory(path)) and not _is_event_table(path):
                labels[path] = LabelName(stem, path.suffix.lower())
    recordings -= labels.keys()
    text_paths = {path for path, name in labels.items() if name.suffix == ".txt" and not is_in_label_directory(path)}
    originals = set(filter(has_original_format, recordings))
    unmatched_stems = {name.stem for path, name in labels.items() if path not in text_paths}
    unmatched_stems |= {get_recording_stem(path.name) for path in originals}
    unmatched_stems -= {get_recording_stem(path.name) for path in recordings - originals}
    text_recordings = {path for path in text_paths if labels[path].stem in unmatched_stems and _is_event_table(path)}
    labels = {path: labels[path] for path in labels.keys() - text_recordings}
    recordings |= text_recordings
    converted_keys = set(map(_create_recording_key, recordings - originals if originals else ()))
    recordings -= {path for path in originals if _create_recording_key(path) in converted_keys}
    matlab_paths = {path for path in recordings if path.suffix.lower() == MATLAB_SUFFIX}
    if 2 * len(matlab_paths) <= len(recordings):  # among other recordings, they hold calibrations and the like
        label_stems = {name.stem for name in labels.values()}
        recordings -= {path for path in matlab_paths if get_recording_stem(path.name) not in label_stems}
    return FileRoles(recordings, labels)


def _create_recording_key(path: Path) -> PairKey:
    return create_pair_key(path.parent.parts, get_recording_stem(path.name))


def _is_event_table(path: Path) -> bool:
    """Return whether the text file has a header of events, or a first row of four numbers with a polarity."""
    try:
        lines = list(islice(text.read_lines(path), text.MAX_PREAMBLE_LINES))
    except InputError:  # a line is too long
        return False
    if any(map(text.V2E_TIME_HEADER.search, lines)):
        return True
    layout = text.find_layout(lines, columns.FIELDS)
    if layout is None or layout.time_header:
        return layout is not None
    cells = text.split_cells(lines[layout.first_row_index], layout.separator)
    polarity_columns = {layout.column_indices[order[-1]] for order in columns.COLUMN_ORDERS.values()}
    return any(text.POLARITY.fullmatch(cells[column].strip()) for column in polarity_columns)


def match_label_files(files: Sequence[SplitFile], roles: FileRoles) -> list[RecordingEntry]:
    """Pair the recordings of one split, or of none, with their label files.

    A pair has the same stem and the same path relative to its split directory. It may be in one directory, or in
    parallel ones such as numpy/train and xml/train, or train/images and train/labels.
    """
    recordings = [file for file in files if file.path in roles.recordings]
    label_paths = defaultdict(list)
    for file in files:
        if name := roles.labels.get(file.path):
            label_paths[_create_file_key(file, name.stem)].append(file.path)
    if not label_paths:
        return _list_unlabelled_recordings(files, roles)
    keys = [_create_file_key(file, get_recording_stem(file.path.name)) for file in recordings]
    stems_by_directory = defaultdict(list)
    for key in keys:
        stems_by_directory[key[:-1]].append(key[-1])
    entries = []
    recordings_by_label: dict[Path, Path] = {}
    for file, key in zip(recordings, keys, strict=True):
        is_only_recording = len(stems_by_directory[key[:-1]]) == 1
        directory_candidates = label_paths.get((*key[:-1], ""), []) if is_only_recording else []
        bag_candidates = [
            path for path in label_paths.get((*key[:-1], file.path.name, ""), []) if path.parent == file.path
        ]
        candidates = label_paths.get(key) or bag_candidates or directory_candidates
        label_path = _select_label_file(file.path, candidates, roles)
        if label_path and recordings_by_label.setdefault(label_path, file.path) != file.path:
            other_recording = recordings_by_label[label_path]
            raise InputError(f"{label_path} labels both {other_recording} and {file.path}; move one out")
        label_format = FORMATS_BY_SUFFIX.get(label_path.suffix.lower(), "CSV") if label_path else None
        entries.append(RecordingEntry(file.path, label_path, None, label_format))
    if recordings_by_label:
        return entries
    for directory_key, stems in stems_by_directory.items():
        if shared_paths := list(filter(has_box_header, label_paths.get((*directory_key, ""), []))):
            raise InputError(
                f"{shared_paths[0]} is the only label file for {len(stems)} recordings; "
                "save the rows of each recording as NAME_bbox.csv"
            )
    return _list_unlabelled_recordings(files, roles)


def _create_file_key(file: SplitFile, stem: str) -> PairKey:
    return create_pair_key(file.path.parts[len(file.split_directory.parts) : -1], stem)


def _list_unlabelled_recordings(files: Sequence[SplitFile], roles: FileRoles) -> list[RecordingEntry]:
    """Return the recordings with the names of their class directories. Text files in those are recordings too."""
    recordings = [file for file in files if file.path in roles.recordings and file.path.suffix.lower() != ".txt"]
    for file in (file for file in files if file.path.suffix.lower() == ".txt"):
        if file.path in roles.recordings:
            recordings.append(file)
        elif file.path in roles.labels and file.path.parent != file.split_directory:
            is_in_class_directory = file.split and file.path.parent.name.lower() not in LABEL_DIRECTORIES
            if is_in_class_directory or _is_event_table(file.path):
                recordings.append(file)
    if not recordings:
        return []
    # Without splits, the class directories are those in the deepest directory that holds all recordings.
    common_depth = len(Path(commonpath([file.path.parent for file in recordings])).parts)
    entries = []
    for file in recordings:
        directory_names = file.path.parts[len(file.split_directory.parts) if file.split else common_depth : -1]
        entries.append(RecordingEntry(file.path, class_name=directory_names[0].lower() if directory_names else None))
    return entries


def check_box_files(files: Sequence[SplitFile], entries: Sequence[RecordingEntry], roles: FileRoles) -> None:
    """Raise InputError if a `.npy` box file in `files` has no recording in `entries`, which suggests missing data."""
    used_paths = {entry.label_path for entry in entries}
    box_files = [file for file in files if file.path in roles.labels and file.path.suffix.lower() == ".npy"]
    used_stems = {(file.path.parent, roles.labels[file.path].stem) for file in box_files if file.path in used_paths}
    for file in box_files:
        if (file.path.parent, roles.labels[file.path].stem) not in used_stems:
            raise InputError(f"{file.path} has no matching NAME_td.dat; add its events or move it out")


def _select_label_file(recording_path: Path, label_paths: list[Path], roles: FileRoles) -> Path | None:
    """Return the one of `label_paths` with the suffix of highest precedence, preferring the recording's directory."""
    if not label_paths:
        return None
    suffix = min((roles.labels[path].suffix for path in label_paths), key=PRECEDENCE.index)
    candidates = [path for path in label_paths if roles.labels[path].suffix == suffix]
    candidates = [path for path in candidates if path.parent == recording_path.parent] or candidates
    if len(candidates) > 1:
        raise InputError(f"{recording_path} has two label files, {candidates[0]} and {candidates[1]}; move one out")
    return candidates[0]
