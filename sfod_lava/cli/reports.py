"""The commands that end in a report, `run` and `energy`: their options and handlers. The API is imported on demand."""

import argparse
import dataclasses
import math
import os
import re
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from sfod_lava.cli.results import CommandResult, Fields, list_recipe_overrides

if TYPE_CHECKING:
    from sfod_lava.api.verification import Verification
    from sfod_lava.evaluation.results import Evaluation
    from sfod_lava.report.runs import Summary

UNITS_PER_WATT = {"": 1, "W": 1, "mW": 1e3, "uW": 1e6, "\N{MICRO SIGN}W": 1e6}


def add_report_arguments(run: ArgumentParser, energy: ArgumentParser) -> None:
    """Add all arguments of `energy`, and those of `run` that concern its report."""
    energy.add_argument(
        "directory", metavar="DIR", help="the --out directory of `simulate` or `run`; NAME=DIR also names the run"
    )
    energy.add_argument(
        "--profile",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="hardware profiles, as names or TOML files; default: all shipped profiles",
    )
    for parser in (run, energy):
        parser.add_argument(
            "--rate", metavar="HZ", help="windows per second, or max for full speed; default: the sensor's"
        )
        parser.add_argument(
            "--power-budget",
            type=_parse_watts,
            metavar="WATTS",
            help="the chip's power budget, such as 0.5 or 500mW; exit with 1 unless the whole range is within it",
        )
    energy.add_argument(
        "--compare",
        nargs="+",
        action="extend",
        default=[],
        metavar="DIR",
        help="other simulations to compare, each as DIR or NAME=DIR",
    )
    energy.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="write an .html report, a .csv file, or the summary as .md or .tex",
    )
    energy.add_argument("--all", action="store_true", help="print every table, not only the main ones")


def _parse_watts(text: str) -> float:
    match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)\s*", text)
    watts = float(match[1]) / UNITS_PER_WATT[match[2]] if match and match[2] in UNITS_PER_WATT else 0
    if not 0 < watts < math.inf:
        raise argparse.ArgumentTypeError(f"'{text}' is not a positive power such as 0.5, 0.5W or 500mW")
    return watts


def flatten_evaluation(evaluation: "Evaluation") -> Fields:
    """Return the fields of `evaluation`, with its scores and tables at the top level, and without its curves."""
    fields = dataclasses.asdict(evaluation)
    del fields["precision_curves"]
    return {"samples": fields.pop("samples"), **fields.pop("scores"), **fields.pop("tables"), **fields}


def describe_verification(verification: "Verification") -> CommandResult:
    text_overrides: Fields = {
        "first_difference": verification.first_difference,
        "silent_layers": verification.silent_layers or None,
    }
    if not verification.spikes:
        text_overrides["passed"] = "no: no layer fired, so nothing was checked; give an input with more events"
    fields = {"passed": verification.passed, **dataclasses.asdict(verification)}
    return CommandResult(fields, text_overrides, verification.passed)


def _describe_summary(summary: "Summary") -> CommandResult:
    """Return the summary's tables and JSON. The first run's power budget decides whether it passed."""
    from sfod_lava.report.summary import build_run_summaries

    runs = build_run_summaries(summary)
    budget = next(iter(summary.runs.values())).budget
    fields = {"runs": runs, "power_budget": runs[0]["power_budget"]}
    text_overrides = {"runs": None, "power_budget": budget and f"{budget.status}: {budget.reason}"}
    return CommandResult(fields, text_overrides, not budget or budget.status == "within", summary.build_tables())


def handle_run(arguments: Namespace) -> CommandResult:
    from sfod_lava import api
    from sfod_lava.evaluation.results import CLASS_TABLE
    from sfod_lava.report.summary import build_energy_summary
    from sfod_lava.report.table import build_score_tables
    from sfod_lava.report.tables import build_energy_tables

    result = api.run(
        api.load_recipe(arguments.recipe, list_recipe_overrides(arguments)),
        out=arguments.out,
        data=arguments.data,
        progress=not arguments.quiet,
        device=arguments.device,
        overwrite=arguments.overwrite,
        rate=arguments.rate,
        power_budget=arguments.power_budget,
    )
    verification = describe_verification(result.verification)
    summary = _describe_summary(result.summary)
    energy_fields = build_energy_summary(result.energy)
    fields = {
        **{key: verification.fields[key] for key in ("compared", "mismatches", "first_difference", "silent_layers")},
        **flatten_evaluation(result.evaluation),
        "paper": energy_fields["paper"],
        "profiles": energy_fields["profiles"],
        "network": result.network,
        "report": result.report,
        **summary.fields,
    }
    hidden_fields = dict.fromkeys(("paper", "profiles", *result.evaluation.tables))
    score_tables = {title: rows for title, rows in result.evaluation.tables.items() if title != CLASS_TABLE}
    return CommandResult(
        fields,
        verification.text_overrides | hidden_fields | summary.text_overrides,
        verification.passed and summary.passed,
        [*build_energy_tables(result.energy), *build_score_tables(score_tables), *summary.tables],
    )


def _name_directories(arguments: list[str]) -> dict[str, str]:
    """Return each directory by its run's name: the NAME of NAME=DIR, else its base name if unique, else its path."""
    from sfod_lava.report.runs import make_names_unique

    base_names = [os.path.basename(os.path.abspath(argument)) for argument in arguments]
    names = []
    directories = []
    for argument, base_name in zip(arguments, base_names, strict=True):
        name, _, directory = argument.partition("=")
        if name and directory and not os.path.exists(argument):
            names.append(name)
            directories.append(directory)
        else:
            names.append(base_name if base_name and base_names.count(base_name) == 1 else argument)
            directories.append(argument)
    return dict(zip(make_names_unique(names), directories, strict=True))


def handle_energy(arguments: Namespace) -> CommandResult:
    from sfod_lava.energy import energy
    from sfod_lava.report import tables
    from sfod_lava.report.comparison import build_comparison_tables
    from sfod_lava.report.runs import summarize_runs
    from sfod_lava.report.saving import save_report
    from sfod_lava.report.summary import build_energy_summary

    directories = _name_directories([arguments.directory, *arguments.compare])
    reports = {name: energy(directory, arguments.profile, arguments.rate) for name, directory in directories.items()}
    for path in arguments.output:
        save_report(reports, path, overwrite=arguments.overwrite, power_budget=arguments.power_budget)
    summary = _describe_summary(summarize_runs(reports, arguments.power_budget))
    report, *others = reports.values()
    text_overrides: Fields = dict.fromkeys(("paper", "profiles", "layers", "tables", "idle_sample_size"))
    text_overrides["rate"] = str(report.rate)
    text_overrides["idle_counted"] = tables.describe_idle_steps(report.counts)
    main_tables = [
        *tables.build_energy_tables(report),
        tables.build_timing_table(report),
        *build_comparison_tables(report, others),
    ]
    printed_tables = tables.build_all_tables(report, others) if arguments.all else main_tables
    return CommandResult(
        build_energy_summary(report, others) | summary.fields,
        text_overrides | summary.text_overrides,
        summary.passed,
        [*printed_tables, *summary.tables],
    )
