"""Format report tables as CSV."""

import csv
import io
import re
from collections.abc import Iterable

from sfod_lava.report.table import FRACTION, INTEGER, TEXT, Cell, ReportTable

FORMULA_OR_NUMBER = re.compile(r"[\t\r]|\s*[-=+@]|[\d.,:/eE-]*\d$")


def format_csv(tables: Iterable[ReportTable]) -> str:
    """Return `tables` in long format: one line per cell, in SI units and at full precision.

    A pivot table can rebuild any of the tables from it.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["table", "line", "row", "column", "value", "unit"])
    for table in tables:
        rows = [*table.rows, table.total] if table.total else table.rows
        value_columns = list(table.columns.items())[1:]
        for line_number, (row_name, *cells) in enumerate(rows, start=1):
            for (column_header, unit), cell in zip(value_columns, cells, strict=True):
                if cell != "":
                    si_unit = "" if unit in (TEXT, FRACTION, INTEGER) else unit
                    fields = (table.title, line_number, row_name, column_header, cell, si_unit)
                    writer.writerow(map(_encode_cell, fields))
    return buffer.getvalue()


def _encode_cell(cell: Cell) -> Cell:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula, or convert (007 to 7)."""
    if isinstance(cell, str) and FORMULA_OR_NUMBER.match(cell):
        return f"'{cell}"
    return "unknown" if cell is None else cell
