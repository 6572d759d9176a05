"""The arguments and the handler of `sfod-lava sweep`. The API is imported on demand."""

import dataclasses
from argparse import ArgumentParser, Namespace

from sfod_lava.cli.options import add_profile_option
from sfod_lava.cli.results import CommandResult, Fields, list_recipe_overrides
from sfod_lava.errors import InputError


def add_sweep_arguments(parser: ArgumentParser) -> None:
    """Add the arguments that `sweep` does not share with `train` to its `parser`."""
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=V1,V2",
        help="the values of width (a factor on all channel counts), steps, operations_penalty or any recipe key; "
        "repeatable; default: width=0.5,0.75,1",
    )
    add_profile_option(parser)
    parser.add_argument("--rate", metavar="HZ", help="windows per second for the power estimate; default: the sensor's")


def _parse_grid(options: list[str]) -> dict[str, list[object]]:
    """Return the values of each --vary option by key. They are TOML values, or else strings."""
    from sfod_lava.files.settings import parse_toml

    grid = {}
    for option in options:
        key, _, text = (part.strip() for part in option.partition("="))
        if not text or key in grid:
            raise InputError(f"--vary needs KEY=V1,V2 and each key once, as in width=0.5,1; got '{option}'")
        try:
            grid[key] = parse_toml(f"values = [{text}]", key)["values"]
        except InputError:
            grid[key] = [value.strip() for value in text.split(",")]
    return grid


def handle_sweep(arguments: Namespace) -> CommandResult:
    """Run the sweep, and return its table."""
    from sfod_lava import api
    from sfod_lava.report.sweep_results import build_sweep_table
    from sfod_lava.training.recipe import load_recipe

    result = api.sweep(
        load_recipe(arguments.recipe, list_recipe_overrides(arguments)),
        arguments.out,
        arguments.data,
        _parse_grid(arguments.vary),
        profile=arguments.profile,
        rate=arguments.rate,
        device=arguments.device,
        progress=not arguments.quiet,
        overwrite=arguments.overwrite,
    )
    fields: Fields = {
        "metric": result.metric,
        "points": list(map(dataclasses.asdict, result.points)),
        "power_front": [point.directory for point in result.power_front],
        "core_front": [point.directory for point in result.core_front],
        "best": result.best.directory,
        "figure": result.figure,
        "table": result.table,
    }
    hidden_fields = dict.fromkeys(("metric", "points", "power_front", "core_front"))
    return CommandResult(fields, hidden_fields, tables=[build_sweep_table(result.points, result.metric)])
