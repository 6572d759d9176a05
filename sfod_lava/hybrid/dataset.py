"""The training and test data of a hybrid network."""

import logging
from pathlib import Path
from typing import Any

from sfod_lava.errors import InputError
from sfod_lava.files import PathLike
from sfod_lava.hybrid.base import Hybrid

log = logging.getLogger(__name__)


class HybridDataset:
    """The data at `path` in the format that `model` reads, or the model's embedded data if `path` is None."""

    def __init__(self, model: Hybrid, path: PathLike | None) -> None:
        self.path = None if path is None else Path(path)
        self._model = model
        self._test_split: Any = None
        if self.path and not self.path.exists():
            raise InputError(f"{path} does not exist; give a data set's directory, or none for the embedded data")
        self.description = self.path.resolve().name if self.path else model.EMBEDDED_DATA

    def read_test_split(self) -> Any:
        """Return the test split, which is cached after the first call."""
        if self._test_split is None:
            log.info("Reading the test split of %s", self.description)
            self._test_split = self._model.read_data(self.path, "test")
        return self._test_split

    def read_training_split(self) -> Any:
        """Return the training split. `path` must be a directory or None."""
        if self.path and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; give the directory of an unpacked data set")
        log.info("Reading the training split of %s", self.description)
        return self._model.read_data(self.path, "train")
