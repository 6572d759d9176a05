"""The arguments and the handler of `sfod-lava fit`. The API is imported on demand."""

import dataclasses
import shlex
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from sfod_lava.cli.options import NETWORK_HELP, add_override_option, add_profile_option, parse_positive_integer
from sfod_lava.cli.results import CommandResult, Fields, list_recipe_overrides

if TYPE_CHECKING:
    from sfod_lava.compiler.fitting import Fit

HIDDEN_FIELDS = ("layers", "broken", "unproven", "cores_per_chip", "costliest_layers", "suggestions", "budget_cores")


def add_fit_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fit` to its `parser`."""
    parser.add_argument("net", help=f"{NETWORK_HELP}, a run's directory, or an untrained recipe or preset")
    add_profile_option(parser)
    parser.add_argument("--chips", type=parse_positive_integer, metavar="N", help="the budget in chips; default: 1")
    parser.add_argument("--cores", type=parse_positive_integer, metavar="N", help="the budget in cores")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write the most capable recipe within the budget to this .toml file"
    )
    parser.add_argument("--data", metavar="DIR", help="a data set that gives the sensor, classes and window length")
    add_override_option(parser)


def handle_fit(arguments: Namespace) -> CommandResult:
    """Check a network against the budget, or with --output write a recipe that is scaled to it."""
    return _fit_recipe(arguments) if arguments.output else _check_budget(arguments)


def _describe_fit(fit: "Fit", budget_cores: int) -> tuple[Fields, Fields]:
    """Return the JSON fields of `fit`, and the values that replace them in the text output."""
    from sfod_lava.report.summary import build_fit_summary

    is_within_budget = fit.is_within_budget(budget_cores)
    fields = {"fits": is_within_budget, "budget_cores": budget_cores, **build_fit_summary(fit)}
    text_overrides: Fields = dict.fromkeys(HIDDEN_FIELDS)
    usage = f"{fit.cores:,} cores are {fit.cores / budget_cores:.0%} of the budget of {budget_cores:,}"
    if not fit.broken:
        text_overrides["fits"] = f"{'yes' if is_within_budget else 'no'}: {usage}"
        text_overrides["runs"] = f"only on {fit.chips:,} chips" if fit.chips > 1 else "on one chip"
    return fields, text_overrides


def _check_budget(arguments: Namespace) -> CommandResult:
    from sfod_lava import api
    from sfod_lava.report.fit_tables import build_costliest_layer_table, build_fit_tables

    changes = list_recipe_overrides(arguments)
    result = api.check_budget(
        arguments.net, arguments.profile, changes, chips=arguments.chips, cores=arguments.cores, data=arguments.data
    )
    fields, text_overrides = _describe_fit(result.fit, result.budget_cores)
    tables = build_fit_tables(arguments.profile, result.fit)
    fields["costliest_layers"] = [layer.name for layer in result.fit.list_costliest_layers()]
    fields["suggestions"] = list(map(dataclasses.asdict, result.suggestions))
    if result.fit.cores > result.budget_cores:
        tables.append(build_costliest_layer_table(result.fit))
        fields["notes"] = [
            f"{'another' if index else 'the smallest'} change that fits, with {suggestion.cores:,} cores: "
            + " ".join(f"--set {shlex.quote(change)}" for change in suggestion.changes)
            for index, suggestion in enumerate(result.suggestions)
        ] + ["with a recipe or a run's directory, -o FILE.toml writes the most capable recipe within the budget"]
    return CommandResult(fields, text_overrides, tables=tables)


def _fit_recipe(arguments: Namespace) -> CommandResult:
    from sfod_lava import api
    from sfod_lava.report.fit_tables import build_fit_tables

    result = api.fit_recipe(
        arguments.net,
        arguments.output,
        arguments.profile,
        list_recipe_overrides(arguments),
        chips=arguments.chips,
        cores=arguments.cores,
        data=arguments.data,
        overwrite=arguments.overwrite,
    )
    fields, text_overrides = _describe_fit(result.fit, result.budget_cores)
    recipe = result.recipe
    encoder = recipe.model.encoder
    fields |= {
        "sensor": encoder.sensor and "{}x{}".format(*encoder.sensor),
        "input": f"{encoder.width}x{encoder.height}",
        "window_us": None if recipe.window_from_data else encoder.window_us,
        "steps": encoder.steps,
        "classes": None if recipe.classes_from_data else recipe.model.classes,
        "capability": result.capability,
        "recipe": arguments.output,
        "notes": result.notes,
    }
    text_overrides["capability"] = f"{result.capability:.2f} of the original's (an unvalidated proxy for accuracy)"
    return CommandResult(fields, text_overrides, tables=build_fit_tables(arguments.profile, result.fit))
