"""Write docs/reference.md from the command-line parser and the signatures of `sfod_lava.api`."""

import inspect
from pathlib import Path

from annotationlib import Format

from sfod_lava import api
from sfod_lava.cli.parser import create_parsers

PATH = Path(__file__).parent.parent / "docs/reference.md"
COMMON_OPTIONS = ("help", "json", "quiet")
INTRODUCTION = """\
# Reference

`scripts/write_reference.py` generates this page.
[Commands](commands.md) and [Python API](python.md) explain what each stage returns.

## Command line

Every command also takes `--json`, to print only one JSON object, and `-q` or `--quiet`, to show no progress.
"""


def describe_argument(action):
    """Return the table row of an argparse action."""
    value = ", ".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    if not action.option_strings:
        usage = f"[{value}]" if action.nargs == "?" else value
    elif action.nargs == 0:
        usage = ", ".join(action.option_strings)
    else:
        usage = f"{', '.join(action.option_strings)} {f'{{{value}}}' if action.choices else value}"
    description = (action.help or "") % vars(action)
    if action.required and action.option_strings:
        description += " (required)"
    return f"| `{usage}` | {description} |"


def describe_command(name, parser):
    rows = [describe_argument(action) for action in parser._actions if action.dest not in COMMON_OPTIONS]
    table = ["", "| Argument | Meaning |", "|---|---|", *rows] if rows else []
    return "\n".join([f"### sfod-lava {name}", "", parser.description, *table, ""])


def describe_function(name, function):
    signature = inspect.signature(function, annotation_format=Format.STRING)
    lines = f"{name}{signature.format(max_width=100, quote_annotation_strings=False)}".splitlines()
    return "\n".join(
        [f"### api.{name}", "", *(f"    {line}" for line in lines), "", inspect.getdoc(function) or "", ""]
    )


def render_reference():
    _, commands = create_parsers()
    functions = {name: getattr(api, name) for name in api.__all__ if inspect.isfunction(getattr(api, name))}
    sections = [INTRODUCTION, *(describe_command(*command) for command in commands.items())]
    sections += ["## Python\n", *(describe_function(*function) for function in functions.items())]
    return "\n".join(sections)


if __name__ == "__main__":
    PATH.write_text(render_reference())
