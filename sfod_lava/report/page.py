"""The self-contained HTML report."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from sfod_lava.energy.energy_estimate import STATIC_ROW
from sfod_lava.energy.estimation import EnergyReport
from sfod_lava.energy.profiles import Processor
from sfod_lava.evaluation.results import CLASS_TABLE
from sfod_lava.report import charts, plots, tables
from sfod_lava.report.comparison import build_comparison_tables
from sfod_lava.report.overview import format_range
from sfod_lava.report.runs import Summary, summarize_runs
from sfod_lava.report.table import ReportTable, build_score_tables
from sfod_lava.report.units import format_percent, format_si

MAX_CARD_CLASSES = 5


@cache
def _load_templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("sfod_lava.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"si": format_si, "percent": format_percent, "range": format_range}
    return templates


def render_tables(report_tables: Sequence[ReportTable]) -> str:
    """Return `report_tables` as an HTML fragment without styles or scripts, for a notebook."""
    render_table = vars(_load_templates().get_template("macros.html.jinja").module)["render_table"]
    return "".join(render_table(table, "h4", is_sortable=False) for table in report_tables)


def render_report(report: EnergyReport) -> str:
    """Return the HTML of `report` alone."""
    return render_summary(summarize_runs(report))


def render_summary(summary: Summary) -> str:
    """Return the HTML report of the first run in `summary`, with a comparison against the others."""
    name, *other_names = summary.reports
    report, *others = summary.reports.values()
    overview = summary.runs[name]
    target = overview.target
    profiles = report.profiles
    counts = report.counts
    checks = counts.description.checks
    class_rows = {class_name: {"Score": score} for class_name, score in overview.class_scores.items()}
    scores = (checks.tables if checks else {}) | ({CLASS_TABLE: class_rows} if class_rows else {})
    return (
        _load_templates()
        .get_template("report.html.jinja")
        .render(
            overview=overview,
            max_card_classes=MAX_CARD_CLASSES,
            summary_tables=summary.build_tables() if others else [],
            curve_plots=plots.plot_curves(checks) if checks else [],
            energy_bars=charts.build_energy_bars(target) if target else [],
            static_row=STATIC_ROW,
            core_map=charts.build_core_map(target.fit) if target and target.fit else None,
            report=report,
            counts=counts,
            description=counts.description,
            firing_rate=counts.firing_rate(),
            backbone_firing_rate=counts.firing_rate("backbone"),
            idle_steps=tables.describe_idle_steps(counts),
            score_tables=build_score_tables(scores),
            comparison_tables=dict(zip(other_names, build_comparison_tables(report, others), strict=True)),
            energy_tables=tables.build_energy_tables(report),
            timing_tables=[tables.build_timing_table(report), tables.build_roofline_table(report)],
            breakdown_tables=[tables.build_breakdown_table(report, grouping) for grouping in ("Stage", "Layer")],
            activity_tables=[tables.build_activity_table(report), tables.build_percentile_table(report)],
            profile_tables={name: tables.build_profile_tables(name, estimate) for name, estimate in profiles.items()},
            provenance_table=tables.build_provenance_table(report),
            accumulates_plot=plots.plot_accumulates(counts),
            roofline_plots=[
                plots.plot_roofline(name, counts, estimate.profile)
                for name, estimate in profiles.items()
                if isinstance(estimate.profile, Processor)
            ],
        )
    )
