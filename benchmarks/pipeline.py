"""Time `simulate` from an event file to boxes and counts against the engine alone, and time the voxel cube encoder.

One window of the recording is repeated to make a short file and one ten times as long.
"""

import argparse
import json
import re
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sfod_lava import netx
from sfod_lava.engines import create_engine
from sfod_lava.events import Events, open_recording
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.events.voxel import RecordingWindows, encode_voxel_cube


def measure_median_seconds(function, repeats=9):
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def get_memory_bytes(pid):
    """Return the proportional set size of a process and its descendants. Linux only."""
    try:
        process_bytes = int(re.search(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) * 1024
        return process_bytes + sum(map(get_memory_bytes, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    except (OSError, TypeError):  # the process has exited
        return 0


def run_command(*arguments):
    """Run the CLI, and return its JSON and its peak memory in bytes, sampled every second."""
    line = [sys.executable, "-m", "sfod_lava", *map(str, arguments), "--json", "-q"]
    peak = 0
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        while not select.select([process.stdout], [], [], 1)[0]:
            peak = max(peak, get_memory_bytes(process.pid))
        return json.load(process.stdout), peak


def run_benchmark(network_path, recording_path, short_window_count, backend, directory):
    network = netx.load(network_path)
    encoder = network.encoder
    windows = RecordingWindows(open_recording(recording_path), network.encoder)
    start = windows.starts[0]
    events = windows.recording.between(start, start + encoder.window_us)
    seconds = measure_median_seconds(lambda: encode_voxel_cube(events, start, encoder, windows.sensor))
    print(f"voxel cube: {len(events.t) / seconds / 1e6:.0f} M events/s")
    seconds = measure_median_seconds(lambda: windows.encode_window(start))
    print(f"with reading: {len(events.t) / seconds / 1e6:.0f} M events/s")
    engine = create_engine(network.graph, backend)
    cube = windows.encode_window(start)[None]
    for count in (short_window_count, 10 * short_window_count):
        path = directory / "long.dat"
        write_dat(path, events._replace(t=events.t - start), windows.sensor)
        with path.open("ab") as file:
            for window in range(1, count):
                write_dat(
                    directory / "part.dat",
                    Events(events.t - start + window * encoder.window_us, *events[1:]),
                    windows.sensor,
                )
                file.write((directory / "part.dat").read_bytes()[-8 * len(events.t) :])
        before = measure_median_seconds(
            lambda: engine.run(cube), short_window_count
        )  # and after, as a shared machine's speed drifts
        started = time.perf_counter()
        result, peak = run_command(
            "simulate", network_path, path, "--out", directory / str(count), "--backend", backend
        )
        window_seconds = result["seconds_per_window"]
        total_seconds = time.perf_counter() - started
        engine_seconds = (before + measure_median_seconds(lambda: engine.run(cube), short_window_count)) / 2
        print(
            f"{result['windows']} windows: {1e3 * window_seconds:.1f} ms a window, "
            f"{window_seconds / engine_seconds:.2f} x the engine's {1e3 * engine_seconds:.1f}; "
            f"{total_seconds:.1f} s with start-up; all processes {peak / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network")
    parser.add_argument("recording")
    parser.add_argument("--windows", type=int, default=30, help="in the shorter recording")
    parser.add_argument("--backend", choices=["cpu", "gpu"], default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run_benchmark(arguments.network, arguments.recording, arguments.windows, arguments.backend, Path(scratch))
