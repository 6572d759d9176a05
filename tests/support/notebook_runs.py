"""Run a notebook's code."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_notebook(name, **settings):
    """Run a notebook, overriding its first cell's variables with `settings`, and return its global variables."""
    cells = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())["cells"]
    first_cell, *other_cells = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    namespace = {}
    exec(first_cell, namespace)
    namespace.update(settings)
    exec("\n".join(other_cells), namespace)
    return namespace
