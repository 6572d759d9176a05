"""Scalars for TensorBoard, written on the calling thread.

Lightning's `TensorBoardLogger` writes on a background thread, which prints a traceback when the disk fills up.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

EVENT_FILE_NAME = "events.out.tfevents"


class CsvAndTensorBoardLogger(CSVLogger):
    """Also appends each row of `metrics.csv` to an event file beside it."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        super().log_metrics(dict(metrics), step)
        values = [Summary.Value(tag=name, simple_value=float(value)) for name, value in metrics.items()]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        with Path(self.log_dir, EVENT_FILE_NAME).open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
