"""Tables that compare one simulation with others."""

from collections.abc import Collection, Iterator, Sequence

from sfod_lava.energy.energy_estimate import STATIC_TERM, EnergyEstimate
from sfod_lava.energy.estimate import accumulate_estimates
from sfod_lava.energy.estimation import EnergyReport
from sfod_lava.graph.fanout import ACTIVE
from sfod_lava.report.table import TEXT, Cell, ReportTable


def build_comparison_tables(report: EnergyReport, others: Sequence[EnergyReport]) -> list[ReportTable]:
    """Return a table for each of `others`, titled "Comparison", "Comparison 2" and so on."""
    return [
        _build_table("Comparison" if number == 1 else f"Comparison {number}", report, other)
        for number, other in enumerate(others, start=1)
    ]


def _build_table(title: str, report: EnergyReport, other: EnergyReport) -> ReportTable:
    metrics = _collect_metrics(report)
    other_metrics = _collect_metrics(other)
    rows = [_build_row(name, metrics.get(name), other_metrics.get(name)) for name in metrics | other_metrics]
    for name, energy_estimate in report.profiles.items():
        if name in other.profiles:
            rows += _compare_profile(name, energy_estimate, other.profiles[name])
    columns = {
        "For one window": TEXT,
        f"This: {_describe_run(report)}": "",
        f"Other: {_describe_run(other)}": "",
        "Ratio": "",
        "Note": TEXT,
    }
    return ReportTable(title, columns, rows)


def _describe_run(report: EnergyReport) -> str:
    description = report.counts.description
    return f"{description.network.name} on {description.source}"


def _collect_metrics(report: EnergyReport) -> dict[str, float | None]:
    """Return the scores and counts of `report` that do not depend on a profile, by row name."""
    metrics: dict[str, float | None] = {}
    if checks := report.counts.description.checks:
        protocol = f" ({checks.protocol})" if checks.protocol else ""
        metrics |= {name + protocol: score for name, score in checks.scores.items()}
    metrics["Firing rate"] = report.counts.firing_rate()
    metrics["Accumulates"] = float(report.counts.mean.accumulates[ACTIVE].sum())
    metrics["The paper's formula (J)"] = report.paper.joules_per_window
    if report.rate.windows_per_second:
        metrics["Windows a second"] = report.rate.windows_per_second
    return metrics


def _compare_profile(name: str, energy_estimate: EnergyEstimate, other: EnergyEstimate) -> Iterator[list[Cell]]:
    """Yield the rows for energy, power and dynamic energy, summing only the terms that are known in both runs."""
    runs = {"this": energy_estimate, "the other": other}
    unknown_terms = list(dict.fromkeys([*energy_estimate.unknown, *other.unknown]))
    notes = [f"cannot run {label}" for label, run in runs.items() if run.fit and run.fit.broken]
    notes += [f"cannot keep up with {label}" for label, run in runs.items() if run.keeps_up is False]
    if unknown_terms:
        notes.append(f"without {', '.join(unknown_terms)}")
    joules = _compute_partial_total(energy_estimate, unknown_terms)
    other_joules = _compute_partial_total(other, unknown_terms)
    yield _build_row(f"{name} (J)", joules, other_joules, "; ".join(notes))
    if joules is None or other_joules is None:
        return
    if energy_estimate.windows_per_second and other.windows_per_second:
        yield _build_row(
            f"{name} (W)", joules * energy_estimate.windows_per_second, other_joules * other.windows_per_second
        )
    if energy_estimate.dynamic_joules_per_window is not None:
        excluded_terms = [*unknown_terms, STATIC_TERM]
        yield _build_row(
            f"{name} dynamic (J)",
            _compute_partial_total(energy_estimate, excluded_terms),
            _compute_partial_total(other, excluded_terms),
        )


def _compute_partial_total(energy_estimate: EnergyEstimate, excluded_terms: Collection[str]) -> float | None:
    if energy_estimate.total_joules is None:
        return None
    return accumulate_estimates(
        joules for term, joules in energy_estimate.terms.items() if term not in excluded_terms
    ).value


def _build_row(name: str, value: float | None, other_value: float | None, note: str = "") -> list[Cell]:
    ratio = value / other_value if value is not None and other_value else ""
    return [name, value, other_value, ratio, note]
