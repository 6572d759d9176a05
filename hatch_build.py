"""Build hook that bundles Lava, whose metadata requires Python 3.10 and so cannot be a dependency."""

import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PRETRAINED_WEIGHTS_PREFIX = "lava/lib/dl/slayer/object_detection/models/Trained_"  # 50 MB of YOLO checkpoints


def download_wheels(requirements_path: Path, output_directory: Path) -> list[Path]:
    """Download the wheels in `requirements_path` from pip's configured index, and verify their hashes."""
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--require-hashes"]
    paths = [f"--requirement={requirements_path}", f"--dest={output_directory}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *paths], check=True)
    return sorted(output_directory.glob("*.whl"))


class LavaBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add the unmodified `lava` package and each wheel's licence file to the build."""
        self._temporary_directory = TemporaryDirectory()
        staging_directory = Path(self._temporary_directory.name)
        for wheel_path in download_wheels(Path(self.root, "lava-wheels.txt"), staging_directory):
            distribution = wheel_path.name.partition("-")[0]
            with zipfile.ZipFile(wheel_path) as wheel:
                for member in wheel.namelist():
                    if member.endswith(".dist-info/LICENSE"):
                        license_path = wheel.extract(member, staging_directory)
                        build_data["force_include"][license_path] = f"lava/LICENSE.{distribution}"
                    elif member.startswith("lava/") and not member.startswith(PRETRAINED_WEIGHTS_PREFIX):
                        source_path = wheel.extract(member, staging_directory)
                        build_data["force_include"][source_path] = member

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary_directory.cleanup()
