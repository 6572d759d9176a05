"""Format a command's result as aligned plain text. Rich is imported on demand, so that `--help` stays fast."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from sfod_lava.cli.results import CommandResult

if TYPE_CHECKING:
    import rich.table

    from sfod_lava.report.table import ReportTable

MICRO_SIGN = "\N{MICRO SIGN}"
MAX_CELL_WIDTH = 40  # characters; longer table cells wrap
COLUMN_PADDING = (0, 2, 0, 0)  # top, right, bottom, left


def format_result(outcome: CommandResult) -> str:
    """Return the non-empty tables of `outcome`, then its fields, with no colour and no truncation."""
    lines = []
    for table in outcome.tables:
        if table.rows:
            lines += [*_format_table(table), ""]
    fields = {key: outcome.text_overrides.get(key, value) for key, value in outcome.fields.items()}
    return "\n".join(lines + _format_fields(fields))


def make_encodable(text: str, encoding: str | None) -> str:
    """Replace each character that `encoding` lacks with a single encodable one, so that columns stay aligned."""
    encoding = encoding or "utf-8"
    if not MICRO_SIGN.encode(encoding, "ignore"):
        text = text.replace(MICRO_SIGN, "u")
    return text.encode(encoding, "replace").decode(encoding)


def replace_control_characters(text: str) -> str:
    """Replace control characters with "?": names from input files must not inject terminal escape sequences."""
    return "".join(character if character.isprintable() else "?" for character in text)


def _format_table(table: "ReportTable") -> list[str]:
    import rich.table

    from sfod_lava.report.table import TEXT

    grid = rich.table.Table.grid(padding=COLUMN_PADDING)
    for unit in table.columns.values():
        grid.add_column(justify="left" if unit == TEXT else "right", max_width=MAX_CELL_WIDTH, overflow="fold")
    rows = [list(table.columns), *map(table.format_row, table.rows)]
    if table.total:
        rows.append(table.format_row(table.total))
    for row in rows:
        grid.add_row(*(replace_control_characters(re.sub(r"\s", " ", cell)) for cell in row))
    return [replace_control_characters(table.title), *(f"  {line}".rstrip() for line in _render_lines(grid))]


def _format_fields(fields: Mapping[str, Any]) -> list[str]:
    import rich.table

    grid = rich.table.Table.grid(padding=COLUMN_PADDING)
    for name, text in _iterate_field_rows(fields):
        grid.add_row(replace_control_characters(name), replace_control_characters(text))
    return [line.rstrip() for line in _render_lines(grid)]


def _render_lines(grid: "rich.table.Table") -> list[str]:
    """Render `grid` at its natural width, treating its cells as literal text."""
    from rich.console import Console

    # Rich ignores the width on a dumb terminal unless the height is also set.
    console = Console(width=sys.maxsize, height=1, markup=False, emoji=False, highlight=False)
    return ["".join(segment.text for segment in line) for line in console.render_lines(grid, pad=False)]


def _iterate_field_rows(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield (label, text) for each field that is not None. The items of a mapping are indented below its label."""
    for key, value in fields.items():
        label = key.replace("_", " ")
        if isinstance(value, Mapping):
            yield label, ""
            yield from ((f"  {name}", _format_value(item)) for name, item in value.items())
        elif key == "notes":
            yield from (("note", note) for note in value)
        elif value is not None:
            yield label, _format_value(value)


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
