"""The bundled Lava, the extras, the scripts' interpreter search, and imports on the GPU benchmark host."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import files
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest

from sfod_lava.api.installation import BUNDLED_VERSIONS
from sfod_lava.extras import EXTRA_PACKAGES
from tests.support.recordings import generate_events

ROOT = Path(__file__).parents[2]
OPTIONAL_PACKAGES = [package for packages in EXTRA_PACKAGES.values() for package in packages]
RUN_CLI = "from sfod_lava.cli import main; sys.exit(main())"

# Python 3.12 evaluates annotations at import time. ruff's F821 and TC004 catch the names that are undefined by then.
EVALUATE_ANNOTATIONS = """
import annotationlib, gc, importlib, pkgutil, types
import sfod_lava

for module_info in pkgutil.walk_packages(sfod_lava.__path__, "sfod_lava."):
    if not module_info.name.startswith(("sfod_lava.__main__", "sfod_lava.exchange.")):
        annotationlib.get_annotations(importlib.import_module(module_info.name))
for definition in gc.get_objects():
    if issubclass(type(definition), (type, types.FunctionType)):
        if str(getattr(definition, "__module__", "")).startswith("sfod_lava."):
            annotationlib.get_annotations(definition)
"""


def run_without_packages(packages, code, *arguments):
    prelude = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    return subprocess.run([sys.executable, "-c", prelude + code, *map(str, arguments)], capture_output=True, text=True)


def write_hdf5_recording(path, **compression):
    with h5py.File(path, "w") as file:
        for name, field in zip("txyp", generate_events(300), strict=True):
            file.create_dataset(f"events/{name}", data=field, **compression)


def run_environment_script(tmp_path, **variables):
    """Source environment.sh with a PATH that has its utilities and no Python."""
    for utility in ("cat", "cksum", "dirname"):
        (tmp_path / utility).symlink_to(shutil.which(utility))
    environment = {"PATH": str(tmp_path), "SFOD_LAVA_VENV": str(tmp_path / "venv"), **variables}
    command = [shutil.which("bash"), "-euo", "pipefail", ROOT / "scripts/environment.sh"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_reported_lava_versions_match_the_pins():
    pins = re.findall(r"^(\S+)==(\S+) --hash=", (ROOT / "lava-wheels.txt").read_text(), re.MULTILINE)
    assert dict(pins) == BUNDLED_VERSIONS


def test_distribution_includes_lava_licences_and_excludes_its_test_data():
    paths = {str(path) for path in files("sfod-lava")}
    assert {"lava/LICENSE.lava_nc", "lava/LICENSE.lava_dl", "lava/magma/runtime/LICENSE"} <= paths
    assert [path for path in paths if path.startswith("tests/") or path.endswith(".pt")] == []


def test_extras_match_pyproject():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extra, packages in EXTRA_PACKAGES.items():
        assert tuple(requirement.partition(">=")[0] for requirement in declared[extra]) == packages


def test_reshape_port_transforms_in_both_directions():
    from sfod_lava import runtime  # noqa: F401

    from lava.magma.core.process.ports.ports import ReshapePort  # isort: skip

    port = ReshapePort(new_shape=(6,), old_shape=(2, 3))
    assert port.get_transform_func_fwd()(np.zeros((2, 3))).shape == (6,)
    assert port.get_transform_func_bwd()(np.zeros(6)).shape == (2, 3)


def test_view_without_its_extra_gives_the_install_command(tmp_path):
    result = run_without_packages(OPTIONAL_PACKAGES, RUN_CLI, "view", "cars-nano", "-o", tmp_path / "graph.onnx")
    assert result.returncode == 2
    assert "pip install '.[view]'" in result.stderr


def test_only_plugin_filters_need_the_hdf5_extra(tmp_path):
    write_hdf5_recording(tmp_path / "gzip.h5", compression="gzip")
    write_hdf5_recording(tmp_path / "blosc.h5", **hdf5plugin.Blosc())
    gzip_result = run_without_packages(OPTIONAL_PACKAGES, RUN_CLI, "inspect", tmp_path / "gzip.h5")
    assert gzip_result.returncode == 0, gzip_result.stderr
    blosc_result = run_without_packages(OPTIONAL_PACKAGES, RUN_CLI, "inspect", tmp_path / "blosc.h5")
    assert blosc_result.returncode == 2
    assert "pip install '.[hdf5]'" in blosc_result.stderr


def test_modules_import_as_on_the_gpu_benchmark_host():
    result = run_without_packages(["faery", "nir", *OPTIONAL_PACKAGES], EVALUATE_ANNOTATIONS)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("variables", "expected_advice"), [({}, "uv python install"), ({"PYTHON": os.devnull}, "correct or unset PYTHON")]
)
def test_missing_interpreter_is_a_one_line_error(variables, expected_advice, tmp_path):
    result = run_environment_script(tmp_path, **variables)
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert expected_advice in message


def test_environment_of_another_python_version_is_not_modified(tmp_path):
    (tmp_path / "venv").mkdir()
    (tmp_path / "venv/pyvenv.cfg").touch()
    result = run_environment_script(tmp_path, PYTHON=sys.executable)
    assert result.returncode == 2
    assert "delete it" in result.stderr
    assert os.listdir(tmp_path / "venv") == ["pyvenv.cfg"]
