"""The `doctor` command: check the installation."""

import platform
from importlib.metadata import version
from typing import Any

from sfod_lava.api.verification import verify
from sfod_lava.graph.network import Encoder
from sfod_lava.models.presets import Architecture

PACKAGES = ("sfod-lava", "torch", "numpy", "numba")
BUNDLED_VERSIONS = {"lava-nc": "0.10.0", "lava-dl": "0.6.0"}  # from lava-wheels.txt; they have no package metadata


def get_versions() -> dict[str, str]:
    """Return the versions of Python, this package and its main dependencies, by name."""
    installed_versions = {package: version(package) for package in PACKAGES}
    return {"python": platform.python_version()} | installed_versions | BUNDLED_VERSIONS


def doctor() -> dict[str, Any]:
    """Return the versions, and whether a small network gives the same spikes in SLAYER, on `cpu` and on stock Lava."""
    from sfod_lava.kernels.cpu.product import ISA
    from sfod_lava.models.untrained import create_untrained_model

    architecture = Architecture(classes=("a", "b"), encoder=Encoder(width=32, height=24), growth=4, dense_layers=(1,))
    model = create_untrained_model(architecture)
    result = verify(model.export_network(), model=model)
    check_fields = {"compared": result.compared, "mismatches": result.mismatches, "passed": result.passed}
    return {"versions": get_versions(), "instructions": ISA.name, **check_fields}
