"""Write a report to a file."""

from pathlib import Path

from sfod_lava.errors import InputError
from sfod_lava.files import PathLike, write_result
from sfod_lava.report.csv_tables import format_csv
from sfod_lava.report.runs import Reports, Summary, make_names_unique, name_reports, summarize_runs
from sfod_lava.report.tables import build_all_tables


def save_report(
    report: Reports,
    path: PathLike,
    other: Reports | None = None,
    overwrite: bool = False,
    *,
    power_budget: float | None = None,
) -> None:
    """Write `report` to `path` as HTML (.html, .htm) or CSV (.csv), or its summary as Markdown (.md) or LaTeX (.tex).

    Args:
        report: The result of `energy`. If it is a sequence of them, or a mapping from each run's name to one, the
            first is described in full and compared with the rest.
        path: The output file, whose suffix selects the format.
        other: More runs to compare with, in any of the forms of `report`.
        overwrite: Whether to replace an existing file with different contents.
        power_budget: The watts to compare each run's power range with.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in FORMATTERS:
        raise InputError(f"{path} has the unsupported suffix '{suffix}'; end its name with .html, .csv, .md or .tex")
    runs = name_reports(report)
    other_runs = name_reports(other or ())
    names = make_names_unique([*runs, *other_runs])
    summary = summarize_runs(dict(zip(names, [*runs.values(), *other_runs.values()], strict=True)), power_budget)
    write_result(path, FORMATTERS[suffix](summary).encode(errors="backslashreplace"), overwrite)


def _format_html(summary: Summary) -> str:
    from sfod_lava.report.page import render_summary  # Jinja and Matplotlib are slow to import

    return render_summary(summary)


def _format_csv(summary: Summary) -> str:
    report, *others = summary.reports.values()
    return format_csv([*summary.build_tables(), *build_all_tables(report, others)])


FORMATTERS = {
    ".html": _format_html,
    ".htm": _format_html,
    ".csv": _format_csv,
    ".md": Summary.format_markdown,
    ".tex": Summary.format_latex,
}
