"""Time sfod-lava beside SpikingJelly, stock SLAYER and stock Lava, on the same topology and input, in one run.

A simulation is the spiking layers, from input that is already on the device. A training step adds the head, the loss,
clipping and AdamW. Each peer alternates with sfod-lava, because a shared machine's speed drifts. The headline is the
ratio to SpikingJelly's fastest variant; a variant that fails or times out is reported and skipped.
"""

import argparse
import contextlib
import json
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from cases import SFOD_LAVA, SFOD_LAVA_WITH_HEAD, SPIKINGJELLY, Case, Contestant
from workers import SPAWN, Measurement, Worker, WorkerError, acquire_lock

NAME_WIDTH = 64
type Row = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", metavar="JOB[:PRESET:BATCH]", help="JOB is simulate or train")
    parser.add_argument("--preset", default="sfod-r", help="for a case that names none")
    parser.add_argument("--batch", type=int, default=1, help="for a case that names none")
    parser.add_argument("--input", help="a recording, or a data set for its test split; default: generated scenes")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--repeats", type=int, default=5, help="turns of each peer")
    parser.add_argument("--only", type=re.compile, default="", metavar="REGEX", help="time only the peers that match")
    parser.add_argument("--timeout", type=float, default=1800, metavar="SECONDS", help="for compiling and warming up")
    parser.add_argument("--parallel", action="store_true", help="warm up all contestants at once, within one timeout")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="time only while holding an exclusive flock on FILE")
    parser.add_argument("--output", type=Path, metavar="FILE", help="append each result to FILE as a line of JSON")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {arguments.repeats}")
    cases = []
    for text in arguments.cases:
        if not (match := re.fullmatch(r"(simulate|train)(?::([^:]+):([1-9]\d*))?", text)):
            parser.error(f"expected a case such as simulate or train:sfod-r:16, got {text!r}")
        cases.append(Case(match[1], match[2] or arguments.preset, int(match[3] or arguments.batch), arguments.device))
    arguments.cases = list(dict.fromkeys(cases))
    return arguments


def _prepare_case(case: Case, scratch_directory: Path, source: str | None) -> tuple[str, list[Contestant]]:
    from workloads import prepare_case

    return prepare_case(case, case.get_directory(scratch_directory), source)


def compute_statistics(measurements: Sequence[Measurement], baseline_measurements: Sequence[Measurement]) -> Row:
    """Return a contestant's figures. Its ratios are the median, least and greatest over the pairs of turns."""
    seconds = np.array([measurement.seconds for measurement in measurements])
    last = measurements[-1]
    row = {"milliseconds": 1e3 * np.median(seconds), "peak_bytes": last.peak_bytes, "note": last.note}
    if len(baseline_measurements) == len(measurements):
        ratios = seconds / [measurement.seconds for measurement in baseline_measurements]
        row["ratios"] = np.percentile(ratios, [50, 0, 100]).tolist()
    return row


def format_row(row: Row) -> str:
    if "error" in row:
        return f"{row['contestant']:{NAME_WIDTH}}  no result: {row['error']}"
    ratios = "{:,.2f} ({:,.2f} to {:,.2f})".format(*row["ratios"]) if "ratios" in row else ""
    peak = f"{row['peak_bytes'] / 1e9:.2f} GB" if row["peak_bytes"] else ""
    return f"{row['contestant']:{NAME_WIDTH}}{row['milliseconds']:11,.2f} ms{ratios:>26}{peak:>10}  {row['note']}"


def format_headline(rows: Sequence[Row]) -> str | None:
    """Name SpikingJelly's fastest variant relative to sfod-lava, and count the variants that gave no result."""
    variants = [row for row in rows if row["contestant"].startswith(SPIKINGJELLY)]
    timed = [row for row in variants if "ratios" in row]
    if not timed:
        return None
    best = min(timed, key=lambda row: row["ratios"][0])
    return (
        f"{SFOD_LAVA} is {best['ratios'][0]:.2f} times as fast as {best['contestant']}, "
        f"the fastest of {len(timed)} variants measured ({len(variants)} tried)"
    )


def compare_case(baseline: Worker, peers: Sequence[Worker], machine: str, arguments: argparse.Namespace) -> list[Row]:
    """Time the contestants of one case, and print and save each row as soon as it is complete."""
    rows: list[Row] = []

    def record_result(worker: Worker, figures: Row) -> None:
        row = {"case": str(worker.case), "machine": machine, "contestant": worker.name, **figures}
        row["warmup_seconds"] = worker.warmup_seconds
        rows.append(row)
        print(format_row(row), flush=True)
        if arguments.output:
            with arguments.output.open("a") as file:
                print(json.dumps(row), file=file)

    print(f"\n{baseline.case} on {machine}")
    print(f"{'':{NAME_WIDTH}}{'median':>14}{'time ratio (range)':>26}{'peak':>10}", flush=True)
    baseline_measurements = []
    with contextlib.suppress(WorkerError):  # raised again and reported below
        baseline_measurements.append(baseline.measure_step(arguments.timeout))
    for peer in peers:
        measurements = []
        paired_measurements = []
        try:
            for _ in range(arguments.repeats):
                measurements.append(peer.measure_step(arguments.timeout))
                with contextlib.suppress(WorkerError):
                    paired_measurements.append(baseline.measure_step(arguments.timeout))
        except WorkerError as error:
            record_result(peer, {"error": str(error)})
        else:
            record_result(peer, compute_statistics(measurements, paired_measurements))
        peer.stop_process()
        baseline_measurements += paired_measurements
    try:
        baseline_measurements.append(baseline.measure_step(arguments.timeout))
    except WorkerError as error:
        record_result(baseline, {"error": str(error)})
    else:
        record_result(baseline, compute_statistics(baseline_measurements, []))
    baseline.stop_process()
    if headline := format_headline(rows):
        print(headline, flush=True)
    return rows


def compare_cases(arguments: argparse.Namespace, scratch_directory: Path) -> list[Row]:
    deadline = time.monotonic() + arguments.timeout
    with ProcessPoolExecutor(len(arguments.cases) if arguments.parallel else 1, SPAWN) as executor:
        plans = [executor.submit(_prepare_case, case, scratch_directory, arguments.input) for case in arguments.cases]
    groups = []
    for case, plan in zip(arguments.cases, plans, strict=True):
        machine, contestants = plan.result()
        selected = [SFOD_LAVA, *(contestant for contestant in contestants if arguments.only.search(str(contestant)))]
        directory = case.get_directory(scratch_directory)
        groups.append((machine, [Worker(case, contestant, directory) for contestant in selected]))
    all_workers = [worker for _, workers in groups for worker in workers]
    parallel_workers = all_workers if arguments.parallel else []

    with contextlib.ExitStack() as stack:
        for worker in all_workers:
            stack.callback(worker.stop_process)
        for worker in parallel_workers:
            worker.start_process()
        for worker in parallel_workers:
            worker.poll_warmup(deadline - time.monotonic())
        stack.enter_context(acquire_lock(arguments.lock))
        for worker in parallel_workers:  # stops those still compiling, which would disturb the timing
            with contextlib.suppress(WorkerError):
                worker.wait_until_ready(timeout=0)
        return [
            row for machine, (baseline, *peers) in groups for row in compare_case(baseline, peers, machine, arguments)
        ]


def main() -> int:
    """Return 1 if sfod-lava itself gave no result in some case."""
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch_directory:
        rows = compare_cases(arguments, Path(scratch_directory))
    return int(any("error" in row for row in rows if row["contestant"] in (SFOD_LAVA, SFOD_LAVA_WITH_HEAD)))


if __name__ == "__main__":
    sys.exit(main())
