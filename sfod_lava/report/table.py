"""The table type that the terminal, CSV, JSON and HTML outputs all render."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sfod_lava.report.units import format_percent, format_si

type Cell = str | float | None  # None means unknown; "" means not applicable
# Column formats other than an SI unit. `--json` prints these values.
TEXT = "text"
FRACTION = "fraction"
INTEGER = "whole"


@dataclass(frozen=True)
class ReportTable:
    """Unformatted rows, with a unit for each column. The title and column headers are keys in JSON and CSV output."""

    title: str
    columns: dict[str, str]  # header -> SI unit ("" if dimensionless), TEXT, FRACTION or INTEGER
    rows: list[list[Cell]]
    summed_columns: Sequence[str] = ()
    note: str = ""  # only in HTML

    @property
    def total(self) -> list[Cell] | None:
        """The row with the sums of `summed_columns`, or None if there are none."""
        if not self.summed_columns:
            return None
        sums: list[Cell] = ["Total"]
        for index, header in list(enumerate(self.columns))[1:]:
            sums.append(compute_cell_sum([row[index] for row in self.rows]) if header in self.summed_columns else "")
        return sums

    def format_row(self, row: Sequence[Cell]) -> list[str]:
        """Return each cell of `row` as text, in the format of its column."""
        return [_format_cell(cell, unit) for cell, unit in zip(row, self.columns.values(), strict=True)]


def build_score_tables(scores: Mapping[str, Mapping[str, Mapping[str, float]]]) -> list[ReportTable]:
    """Return tables of the fractions in `scores`, which is indexed by title, row name and column header."""
    tables = []
    for title, rows in scores.items():
        headers = list(dict.fromkeys(header for row in rows.values() for header in row))
        cells: list[list[Cell]] = [[name, *map(row.get, headers)] for name, row in rows.items()]
        tables.append(ReportTable(title.capitalize(), {"": TEXT} | dict.fromkeys(headers, FRACTION), cells))
    return tables


def compute_cell_sum(cells: Sequence[Cell]) -> Cell:
    """Return the sum of the numeric `cells`, or the first cell if none is numeric."""
    numbers = [cell for cell in cells if isinstance(cell, int | float)]
    return sum(numbers) if numbers else cells[0]


def _format_cell(cell: Cell, unit: str) -> str:
    if isinstance(cell, str):
        return cell
    if cell is None or unit not in (FRACTION, INTEGER):
        return format_si(cell, unit)
    return format_percent(cell) if unit == FRACTION else f"{cell:,.0f}"
