"""A dry run of GEN1 training on generated recordings that have the real data set's irregularities.

It starts `run`, kills it, resumes it to the end, and prints the peak memory of each part. Its scores are meaningless.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pipeline import get_memory_bytes

from sfod_lava.events import Size
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.events.generated import generate_scene

SENSOR = Size(304, 240)
SCENE_US = 300_000
LEGACY_BOX_RECORD = [
    ("ts", "<u8"),
    *((name, "<f4") for name in "xywh"),
    ("class_id", "u1"),
    ("confidence", "<f4"),
    ("track_id", "<u4"),
]


def write_irregular_dataset(directory: Path, recording_count: int, seconds: float) -> None:
    """Write recordings that each repeat one of four scenes, have one labelled time, and have one of five
    irregularities.
    """
    scenes = [generate_scene(SENSOR, SCENE_US, np.random.default_rng(seed)) for seed in range(4)]
    repeats = max(1, round(seconds * 1e6 / SCENE_US))
    for index in range(recording_count + 6):
        split_directory = directory / (
            f"train_{'ab'[index % 2]}" if index < recording_count else "val_a" if index == recording_count else "test_a"
        )
        split_directory.mkdir(parents=True, exist_ok=True)
        (events, boxes) = scenes[index % 4]
        irregularity = index % 5
        start_us = {1: (1 << 32) - 150_000, 2: 1_677_325_148_906_694}.get(irregularity, 0)
        times = (events.t + SCENE_US * np.arange(repeats)[:, None]).ravel() + start_us
        events = events.select_rows(np.tile(np.arange(len(events.t)), repeats))._replace(t=times)
        events.t[1000::5000] -= 700
        events.x[::9000] = 400
        boxes = boxes[boxes["t"] == 200_000].repeat(2)[1:]
        boxes = np.concatenate([boxes, boxes[:1].repeat(3)])
        boxes["t"] += start_us
        boxes[["x", "y", "w", "h"]][-3:] = [(-20, 200, 70, 70), (0, 0, *SENSOR), (500, 0, 40, 40)]
        if irregularity == 1:
            boxes["t"] %= 1 << 32
        if irregularity == 2:
            fields = [events.t, events.x.astype(int) - (events.x == 400) * 500, events.y, np.where(events.on, 1, -1)]
            np.save(split_directory / f"{index}_td.npy", np.rec.fromarrays(fields, names="t,x,y,p"))
        else:
            write_dat(split_directory / f"{index}_td.dat", events, SENSOR, "Generated events, not a recording")
        if irregularity == 3:
            boxes = boxes[["t", "x", "y", "w", "h", "class_id", "class_confidence", "track_id"]].astype(
                LEGACY_BOX_RECORD
            )
        np.save(split_directory / f"{index}_bbox.npy", boxes[:0] if index % 10 == 4 else boxes)


def run_with_memory_sampling(command: list[str], until: Path | None = None) -> tuple[str, float]:
    """Run `command`, and return its stdout and peak memory in GB. Its process group is killed once `until` exists."""
    # A pipe would block, because nothing reads it while the process runs.
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(command, stdout=output, start_new_session=True) as process,
    ):
        peak = 0
        while process.poll() is None:
            peak = max(peak, get_memory_bytes(process.pid))
            if until and until.exists():
                os.killpg(process.pid, signal.SIGKILL)
            time.sleep(1)
        output.seek(0)
        return output.read(), peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new directory for the data and the run")
    parser.add_argument("--recordings", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=3, help="of each recording")
    parser.add_argument("--recipe", default="gen1")
    parser.add_argument("--only-kill", action="store_true", help="stop after the killed part")
    arguments = parser.parse_args()
    data = arguments.directory / "data"
    out = arguments.directory / "run"
    write_irregular_dataset(data, arguments.recordings, arguments.seconds)
    command = [sys.executable, "-m", "sfod_lava", "run", arguments.recipe, "--data", str(data), "--out", str(out)]
    command += ["--set", "training.epochs=1", "--json"]
    print(
        f"Killed at its first checkpoint: {run_with_memory_sampling(command, out / 'checkpoint.npz')[1]:.2f} GB",
        flush=True,
    )
    if not arguments.only_kill:
        output, peak = run_with_memory_sampling(command)
        result = json.loads(output)
        print(
            f"Resumed: {peak:.2f} GB",
            {key: result[key] for key in ("samples", "protocol", "map", "compared", "mismatches")},
        )


if __name__ == "__main__":
    main()
