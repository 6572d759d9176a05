"""The text format of a command's result."""

import pytest

from sfod_lava.cli.results import CommandResult
from sfod_lava.cli.terminal import format_result
from sfod_lava.report.table import TEXT, ReportTable


def test_columns_are_aligned_and_long_cells_wrap():
    rows = [["a" * 45, 0.002], ["b", 10.0]]
    table = ReportTable("Title", {"Layer": TEXT, "Energy": "J"}, rows, ["Energy"])
    assert format_result(
        CommandResult({"window_count": 1200, "ok": True, "hidden": None}, tables=[table])
    ).splitlines() == [
        "Title",
        f"  {'Layer':40}  Energy",
        f"  {'a' * 40}    2 mJ",
        "  aaaaa",
        f"  {'b':40}    10 J",
        f"  {'Total':40}    10 J",
        "",
        "window count  1,200",
        "ok            yes",
    ]


@pytest.mark.parametrize("terminal_type", ["xterm", "dumb"])
def test_names_are_printed_literally_in_any_environment(terminal_type, monkeypatch):
    for variable, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": terminal_type}.items():
        monkeypatch.setenv(variable, value)
    name = "[red]a[/b] :smile: \x1b[2J\a"
    expected = "[red]a[/b] :smile: ?[2J?"
    table = ReportTable(name, {name: TEXT}, [[name]])
    lines = format_result(CommandResult({"path": name * 20}, tables=[table])).splitlines()
    assert lines == [expected, f"  {expected}", f"  {expected}", "", f"path  {expected * 20}"]
