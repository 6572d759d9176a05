import json
import os
from pathlib import Path

import pytest
import torch

from sfod_lava import api, cli

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run the GPU kernels on Triton's NumPy interpreter

SMALL_RECIPE = """
preset = "sfod-tiny"

[model]
growth = 2
dense_layers = [1, 1, 1, 1]
fusion_channels = 4
pyramid = [8, 8]

[training]
epochs = 2
batch_size = 4
learning_rate = 1e-2
shift = 3

[generated]
train = 4
val = 1
test = 2
"""


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    os.environ["SFOD_LAVA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if "SFOD_LAVA_TEST_DATA" not in os.environ:
        pytest.skip("SFOD_LAVA_TEST_DATA does not name a directory of real recordings")
    return Path(os.environ["SFOD_LAVA_TEST_DATA"])


@pytest.fixture(scope="session")
def small_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipe") / "small.toml"
    path.write_text(SMALL_RECIPE)
    return path


@pytest.fixture(scope="session")
def finished_run(small_recipe, tmp_path_factory):
    """The result of `api.run` on a small detector. Tests must not modify its files."""
    return api.run(small_recipe, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def scenes(finished_run):
    return next(finished_run.network.parent.glob("generated-*"))


@pytest.fixture
def command(capfd):
    """A function that runs the CLI with --json, and returns the exit status and the parsed JSON, or else stderr."""

    def run_command(*arguments):
        capfd.readouterr()
        status = cli.main([*map(str, arguments), "--json", "--quiet"])
        stdout, stderr = capfd.readouterr()
        return status, json.loads(stdout) if stdout else stderr

    return run_command
