"""Boxes as delimited text under a header, as written by hand, by a spreadsheet or by a script."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sfod_lava.datasets.labels import (
    EMPTY_TABLE,
    LabelTable,
    check_pixel_coordinates,
    convert_label_times,
    encode_class_names,
)
from sfod_lava.errors import InputError
from sfod_lava.events.boxes import MAX_CORNER
from sfod_lava.events.formats import columns, text
from sfod_lava.events.recording import Size
from sfod_lava.graph.nodes import Array

# Column names are compared in the form that `_normalise_header` returns.
LEFT = ("x", "left", "xmin", "minx", "x1", "xtl")
TOP = ("y", "top", "ymin", "miny", "y1", "ytl")
WIDTH = ("w", "width")
HEIGHT = ("h", "height")
# In order of precedence: beside two corners, `width` and `height` may be the image's.
GEOMETRIES = {
    "corners": (LEFT, TOP, ("right", "xmax", "maxx", "x2", "xbr"), ("bottom", "ymax", "maxy", "y2", "ybr")),
    "corner and size": (LEFT, TOP, WIDTH, HEIGHT),
    "centre and size": (("cx", "xc", "xcenter", "centerx"), ("cy", "yc", "ycenter", "centery"), WIDTH, HEIGHT),
}
CLASS_HEADERS = ("classname", "categoryname", "class", "label", "category", "classid", "categoryid", "labelid")
TRACK_HEADERS = ("trackid", "trackerid")
FILE_HEADERS = ("filename", "file", "recording")
UNUSED_HEADERS = ("", "id", "index", "confidence", "classconfidence", "score")
IMAGE_SIZE_HEADERS = tuple(
    (*(prefix + name for prefix in ("image", "img", "frame") for name in names), *names) for names in (WIDTH, HEIGHT)
)
GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2}(?:[.,]\d{3})+")
# Empty or missing, a spreadsheet's error value, or with a control character or a byte that is not UTF-8.
INVALID_NAME = re.compile(r"|nan|#.*|.*[\0-\x1f\ufffd].*", re.DOTALL)


class _Layout(NamedTuple):
    """The header of a file, and the index of the column for each field."""

    separator: str | None
    headers: list[str]
    geometry: str  # a key of GEOMETRIES
    box_columns: list[int]
    size_columns: list[int]  # a further width and height, or none
    time_column: int | None
    class_column: int | None
    track_column: int | None
    file_column: int | None


class _Row(NamedTuple):
    time: float  # 0 without a time column
    box: list[float]  # the box columns and then the size columns; empty for a time without objects
    class_name: str
    track: str
    file_name: str


def read_box_csv(path: Path, unit: str | None = None) -> LabelTable:
    """Read a CSV file with one box per row. `unit` is the time unit, unless the time column's header states one."""
    lines = enumerate(text.read_lines(path), 1)
    layout = _find_layout(path, lines)
    if layout is None:
        return EMPTY_TABLE
    rows = [row for number, line in lines if (row := _parse_row(f"{path}, line {number}", layout, line, unit))]
    if len(file_names := {row.file_name for row in rows}) > 1:
        raise InputError(f"{path} labels {len(file_names)} files; save the rows of each recording as NAME_bbox.csv")
    box_rows = [row for row in rows if row.box]
    class_cells = [row.class_name for row in box_rows]
    if all(re.fullmatch(r"[-+]?\d{1,18}(?:[.,]0*)?", cell) for cell in class_cells):
        names: tuple[str, ...] = ()
        classes = np.array([float(cell.replace(",", ".")) for cell in class_cells])
    else:
        names, classes = encode_class_names(class_cells)
    values = np.array([row.box for row in box_rows]).reshape(-1, 4 + len(layout.size_columns))
    if not (np.abs(values) < MAX_CORNER).all():
        raise InputError(f"{path}: box coordinates must be below {MAX_CORNER:,} pixels; correct them")
    corners = _convert_to_corners(path, layout, values[:, :4])
    size = _find_image_size(path, corners, values[:, 4:])
    if layout.time_column is None:
        return LabelTable(corners, classes, names=names, size=size)
    times = convert_label_times(path, np.array([row.time for row in rows]), layout.headers[layout.time_column], unit)
    has_box = np.array([bool(row.box) for row in rows], bool)
    has_tracks = all(row.track for row in box_rows)
    track_ids = encode_class_names([row.track for row in box_rows])[1] if has_tracks else None
    empty_times = tuple(times[~has_box].tolist())
    return LabelTable(corners, classes, times[has_box], names, size, track_ids=track_ids, empty_times=empty_times)


def has_box_header(path: Path) -> bool:
    """Return whether the text file `path` has a header that `read_box_csv` accepts."""
    try:
        return _find_layout(path, enumerate(text.read_lines(path), 1)) is not None
    except InputError:
        return False


def _normalise_header(header: str) -> str:
    """Return `header` as one lower-case word, without a prefix such as `bbox_` or a unit such as `(px)`."""
    word = re.sub(r"[\W_]", "", header.casefold()).replace("centre", "center")
    return re.sub(r"^b?box|(?:px|pixels?)$", "", word)


def _find_layout(path: Path, lines: Iterator[tuple[int, str]]) -> _Layout | None:
    """Consume the numbered `lines` up to the header, and return its layout. Return None if the file is empty."""
    is_empty = True
    for _, line in islice(lines, text.MAX_PREAMBLE_LINES):
        if "\0" in line:
            raise InputError(f"{path} is UTF-16, or not text; save it as CSV in UTF-8")
        for separator in text.SEPARATORS:
            headers = text.split_cells(line.translate(text.ASCII_REPLACEMENTS).lstrip("#%"), separator)
            if layout := _parse_header(path, headers, separator):
                return layout
        is_empty = is_empty and bool(text.BLANK_OR_COMMENT.fullmatch(line))
    if is_empty and next(lines, None) is None:
        return None
    raise InputError(
        f"{path} has no header that names a box's columns, so their order is unknown; add a first line such as "
        "t,x,y,w,h,class or t,xmin,ymin,xmax,ymax,class"
    )


def _parse_header(path: Path, headers: list[str], separator: str | None) -> _Layout | None:
    """Return the layout that the cells `headers` define, or None if they do not name the columns of a box."""
    names = list(map(_normalise_header, headers))

    def find_column(spellings: tuple[str, ...]) -> int | None:
        name = next((spelling for spelling in spellings if spelling in names), None)
        if name and names.count(name) > 1:
            raise InputError(f"{path} has two columns named '{headers[names.index(name)].strip()}'; remove one")
        return names.index(name) if name else None

    geometry = next((key for key, fields in GEOMETRIES.items() if all(set(field) & set(names) for field in fields)), "")
    if not geometry:
        return None
    box_columns = [column for field in GEOMETRIES[geometry] if (column := find_column(field)) is not None]
    time_columns = columns.find_fields(headers, columns.FIELDS[:1])
    other_columns = [
        time_columns[0] if time_columns else None,
        *map(find_column, (CLASS_HEADERS, TRACK_HEADERS, FILE_HEADERS)),
    ]
    size_columns = [column for column in map(find_column, IMAGE_SIZE_HEADERS) if column is not None]
    size_columns = size_columns if len(set(size_columns) - set(box_columns)) == 2 else []
    layout = _Layout(separator, headers, geometry, box_columns, size_columns, *other_columns)
    # A time or class column with an unknown name must not be mistaken for an absent one.
    known_names = {*UNUSED_HEADERS, *CLASS_HEADERS, *TRACK_HEADERS, *FILE_HEADERS}
    for column, name in enumerate(names):
        if name not in known_names and column not in (*box_columns, *size_columns, *other_columns):
            missing = "time (t)" if layout.time_column is None else "class" if layout.class_column is None else None
            if missing:
                raise InputError(
                    f"{path} has no single {missing} column, but the unknown column '{headers[column].strip()[:40]}'; "
                    "rename or remove it"
                )
    return layout


def _parse_row(origin: str, layout: _Layout, line: str, unit: str | None) -> _Row | None:
    """Return the values in `line`, or None for an empty row, a comment or a repeated header. Errors name `origin`."""
    line = line.translate(text.ASCII_REPLACEMENTS)
    if text.BLANK_OR_COMMENT.fullmatch(line):
        return None
    cells = [cell.strip().lower() for cell in text.split_cells(line, layout.separator)]
    if any(cells[len(layout.headers) :]):
        raise InputError(f"{origin}: '{line.strip()[:80]}' has more cells than the header; correct it")
    is_complete = len(cells) >= len(layout.headers)
    cells += [""] * (len(layout.headers) - len(cells))
    if all(cells[column] == layout.headers[column].strip().lower() for column in layout.box_columns):
        return None

    def get_cell(column: int | None, default: str = "") -> str:
        return default if column is None else cells[column]

    time = 0.0
    if layout.time_column is not None:
        header = layout.headers[layout.time_column]
        has_fractions = (columns.resolve_time_unit(Path(origin), header, None) or unit) in ("s", "ms")
        time = _parse_number(origin, layout, cells, layout.time_column, has_fractions)
    class_name = get_cell(layout.class_column, "0")
    has_box = not is_complete or any(map(get_cell, (*layout.box_columns, layout.class_column)))
    box_columns = (*layout.box_columns, *layout.size_columns) if has_box else ()
    box = [_parse_number(origin, layout, cells, column, True) for column in box_columns]
    if has_box and INVALID_NAME.fullmatch(class_name):
        raise InputError(f"{origin}: the class must be an id, or a name in UTF-8, got '{class_name[:40]}'; correct it")
    return _Row(time, box, class_name, get_cell(layout.track_column), get_cell(layout.file_column))


def _parse_number(origin: str, layout: _Layout, cells: list[str], column: int, has_fractions: bool) -> float:
    """Return the number in `column`. Unless it `has_fractions`, a value such as 200.000 is ambiguous."""
    cell = cells[column]
    is_number = text.NUMBER.fullmatch(cell) and not cell.isalpha()
    is_decimal = is_number and has_fractions and not (layout.separator == "," and "," in cell)
    if GROUPED_DIGITS.fullmatch(cell) and not is_decimal:
        problem = "may have a thousands separator; save numbers without one"
    elif not is_number:
        problem = "is not a number; correct or remove the row"
    elif text.ROUNDED_NUMBER.fullmatch(cell):
        problem = "has lost digits; save integers with all digits"
    else:
        return float(cell.replace(",", "."))
    raise InputError(f"{origin}: the {layout.headers[column].strip()[:40]} value '{cell[:40]}' {problem}")


def _convert_to_corners(path: Path, layout: _Layout, values: Array) -> Array:
    """Return the (n, 4) `values` of the layout's box columns as left, top, right and bottom."""
    check_pixel_coordinates(path, values)
    first, second = np.hsplit(values, 2)
    sizes = second - first if layout.geometry == "corners" else second
    if (sizes < 0).any():
        row = values[(sizes < 0).any(1).argmax()].tolist()
        names = ", ".join(layout.headers[column].strip() for column in layout.box_columns)
        raise InputError(f"{path}: the box ({names}) = {row} has a negative size; correct it, or the header")
    top_left = first - sizes / 2 if layout.geometry == "centre and size" else first
    return np.hstack([top_left, top_left + sizes])


def _find_image_size(path: Path, corners: Array, sizes: Array) -> Size | None:
    """Return the image size in each row of the (n, 2) `sizes`, or None if they are absent or are the boxes' own."""
    if not sizes.size or np.allclose(sizes, corners[:, 2:] - corners[:, :2], atol=1):
        return None
    if (sizes != sizes[0]).any() or (sizes < 1).any():
        raise InputError(f"{path}: its width and height are neither the boxes' nor those of one image; remove them")
    return Size(*sizes[0].round().astype(int).tolist())
