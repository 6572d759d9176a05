"""The headline results of a run: accuracy, fit, power and latency, and whether the power is within a budget."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sfod_lava.energy.counts import RunChecks
from sfod_lava.energy.energy_estimate import EXCLUDED_POWER, EnergyEstimate
from sfod_lava.energy.estimate import Estimate
from sfod_lava.energy.estimation import EnergyReport
from sfod_lava.energy.profiles import Arithmetic, Chip
from sfod_lava.energy.rate import WindowRate
from sfod_lava.errors import InputError
from sfod_lava.evaluation.results import CLASS_TABLE
from sfod_lava.report.units import format_si

FEATURED_CHIP = "loihi2"
CLASS_SCORE_PREFIX = "ap50_"
SCORE_LABELS = {"accuracy": "Accuracy", "miou": "Streaming mIoU", "map50": "mAP@0.5", "map": "mAP"}


class BudgetCheck(NamedTuple):
    """The comparison of a target's power range with a budget of `watts`."""

    watts: float
    status: Literal["within", "straddles", "over", "unknown"]
    reason: str


@dataclass(frozen=True)
class Overview:
    """The headline results of one run on one target. None means unknown."""

    scores: dict[str, float]  # by a label of SCORE_LABELS, the main one first; empty if the run was not evaluated
    class_scores: dict[str, float]  # AP at IoU 0.5, or accuracy
    profile_name: str | None
    target: EnergyEstimate | None  # None if every profile is arithmetic
    watts: Estimate | None
    latency_seconds: Estimate | None
    budget: BudgetCheck | None  # None if no budget was set

    @property
    def excluded_power(self) -> tuple[str, ...]:
        """What `watts` never includes on a chip; empty for other targets."""
        return EXCLUDED_POWER if self.target and isinstance(self.target.profile, Chip) else ()


def validate_power_budget(power_budget: float | None) -> None:
    """Raise InputError unless `power_budget` is None or a positive, finite number of watts."""
    if power_budget is not None and not (isinstance(power_budget, int | float) and 0 < power_budget < math.inf):
        raise InputError(f"power_budget must be a positive number of watts, got {power_budget!r}")


def build_overview(report: EnergyReport, power_budget: float | None = None) -> Overview:
    """Return the headline results of `report`, with its power compared against `power_budget` watts.

    The target is FEATURED_CHIP if `report` has that profile, and otherwise its first chip or processor.
    """
    validate_power_budget(power_budget)
    names = [name for name, estimate in report.profiles.items() if not isinstance(estimate.profile, Arithmetic)]
    profile_name = FEATURED_CHIP if FEATURED_CHIP in names else next(iter(names), None)
    target = None if profile_name is None else report.profiles[profile_name]
    checks = report.counts.description.checks
    scores = checks.scores if checks else {}
    return Overview(
        scores={label: scores[key] for key, label in SCORE_LABELS.items() if key in scores},
        class_scores=_get_class_scores(checks) if checks else {},
        profile_name=profile_name,
        target=target,
        watts=target.power if target else None,
        latency_seconds=_get_latency(target) if target else None,
        budget=None if power_budget is None else _check_budget(target, report.rate, power_budget),
    )


def format_range(estimate: Estimate, unit: str) -> str:
    """Format the bounds of `estimate` as in "178 mW to 382 mW", or as one value if they round to the same text."""
    return " to ".join(dict.fromkeys(format_si(bound, unit) for bound in (estimate.low, estimate.high)))


def _get_class_scores(checks: RunChecks) -> dict[str, float]:
    accuracies = {
        name: row["accuracy"] for name, row in checks.tables.get(CLASS_TABLE, {}).items() if "accuracy" in row
    }
    return accuracies | {
        key.removeprefix(CLASS_SCORE_PREFIX): score
        for key, score in checks.scores.items()
        if key.startswith(CLASS_SCORE_PREFIX)
    }


def _get_latency(target: EnergyEstimate) -> Estimate | None:
    if not isinstance(target.profile, Chip) or not target.timings:  # a processor's roofline time is only a bound
        return None
    return target.timings["pipelined"].latency


def _check_budget(target: EnergyEstimate | None, rate: WindowRate, budget_watts: float) -> BudgetCheck:
    """Return "within" only if the target runs the network at the required rate, and its whole range is in budget."""
    if target is None:
        return BudgetCheck(budget_watts, "unknown", "an arithmetic profile has no power; add a chip's profile")
    if target.fit and target.fit.broken:
        return BudgetCheck(budget_watts, "unknown", f"{target.profile.title} {target.fit.verdict}")
    if rate.source == "unknown":
        return BudgetCheck(budget_watts, "unknown", "the counts record no window duration; set a rate with --rate")
    if (watts := target.power) is None:
        return BudgetCheck(budget_watts, "unknown", f"the power of {target.profile.title} is unknown")
    estimate = f"the estimate, {format_range(watts, 'W')},"
    budget = format_si(budget_watts, "W")
    if watts.low > budget_watts:
        return BudgetCheck(budget_watts, "over", f"{estimate} is above {budget}")
    if target.keeps_up is False:
        return BudgetCheck(budget_watts, "unknown", f"{target.profile.title} cannot keep up with the window rate")
    if target.unknown:
        return BudgetCheck(budget_watts, "unknown", f"{estimate} omits {', '.join(target.unknown)}")
    if watts.high > budget_watts:
        return BudgetCheck(budget_watts, "straddles", f"{estimate} straddles {budget}")
    if not isinstance(target.profile, Chip):
        return BudgetCheck(budget_watts, "unknown", f"{estimate} is a roofline bound, which real code exceeds")
    if (
        rate.windows_per_second
        and target.timings
        and target.timings["pipelined"].period.high > 1 / rate.windows_per_second
    ):
        return BudgetCheck(budget_watts, "unknown", f"{target.profile.title} cannot keep up at its longest step time")
    return BudgetCheck(budget_watts, "within", f"{estimate} is within {budget}")
