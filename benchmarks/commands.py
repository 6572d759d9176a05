"""Time each command and its Python function, on a small and on a large generated input.

A command's time is the wall time of a new process. A function's time is from this process, after one call on the small
input. Each is one run, so compile the kernels first, for example by running this script once.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sfod_lava import api
from sfod_lava.events import Size
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.events.generated import generate_dataset

sys.path.insert(0, str(Path(__file__).parents[1]))  # the writers are those of the tests
from tests.support.image_sets import write_voc
from tests.support.recordings import generate_events, save_events

SENSOR = Size(346, 260)
EVENTS_PER_SECOND = 1_000_000
DETECTOR = "street-chain"


class Scale(NamedTuple):
    seconds: float  # of the recording
    scene_count: int  # of each split; a scene has three samples
    image_count: int
    preset: str
    verified_windows: int


SCALES = (Scale(0.2, 2, 8, "sfod-tiny", 1), Scale(10, 40, 200, "sfod-r", 8))


class Case(NamedTuple):
    arguments: list[object]
    call_function: Callable[[], object]


def write_inputs(scale, directory):
    """Write a recording, a data set, images, a network and its counts into the new `directory`."""
    directory.mkdir()
    events = generate_events(round(scale.seconds * EVENTS_PER_SECOND), duration=int(scale.seconds * 1e6), sensor=SENSOR)
    write_dat(directory / "events.dat", events, SENSOR)
    save_events(directory / "events.npy", events)
    generate_dataset(directory / "scenes", dict.fromkeys(("train", "val", "test"), scale.scene_count), Size(128, 96))
    write_voc(directory / "images", {"test": scale.image_count})
    api.export(scale.preset, directory / "network.net")
    api.simulate(directory / "network.net", directory / "events.dat", directory / "counts", max_windows=1)


def detect_objects(path):
    detector = api.Detector(DETECTOR, sensor=SENSOR)
    return [*detector.process_events(np.load(path)), *detector.flush_events()]


def list_cases(scale, inputs, output):
    """Return each command's case. `inputs` is the directory of `write_inputs`, and `output` a path to create."""
    recording = inputs / "events.dat"
    scenes = inputs / "scenes"
    network = inputs / "network.net"
    counts = inputs / "counts"
    epoch = "training.epochs=1"
    training = ["sfod-tiny", "--set", epoch, "--data", scenes, "--out", output]
    recipe = api.load_recipe("sfod-tiny", [epoch])
    netx_path = output.with_suffix(".net")
    report_path = output.with_suffix(".html")
    onnx_path = output.with_suffix(".onnx")
    small_network = inputs.with_name("0") / "network.net"
    return {
        "inspect": Case([recording], lambda: api.inspect(recording)),
        "simulate": Case([DETECTOR, recording, "--out", output], lambda: api.simulate(DETECTOR, recording, output)),
        "detect": Case([DETECTOR, recording], lambda: detect_objects(inputs / "events.npy")),
        "evaluate": Case([small_network, scenes], lambda: api.evaluate(small_network, scenes)),
        "energy": Case([counts, "-o", report_path], lambda: api.save_report(api.energy(counts), report_path)),
        "fit": Case([network], lambda: api.fit(network)),
        "view": Case([network, "-o", onnx_path], lambda: api.draw(network, onnx_path)),
        "export": Case([scale.preset, "-o", netx_path], lambda: api.export(scale.preset, netx_path)),
        "convert": Case(
            [DETECTOR, inputs / "images", "--out", output], lambda: api.convert(DETECTOR, inputs / "images", output)
        ),
        "verify": Case(
            [small_network, "--windows", scale.verified_windows],
            lambda: api.verify(small_network, windows=scale.verified_windows),
        ),
        "train": Case(training, lambda: api.train(recipe, output, scenes)),
        "sweep": Case([*training, "--vary", "steps=3,5"], lambda: api.sweep(recipe, output, scenes, {"steps": [3, 5]})),
    }


def measure_seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def run_python(*arguments):
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)


def run_benchmark(names, directory):
    output_paths = (directory / f"output-{index}" for index in itertools.count())
    for index, scale in enumerate(SCALES):
        write_inputs(scale, directory / str(index))

    def create_cases(index):
        return list_cases(SCALES[index], directory / str(index), next(output_paths))

    import_seconds = measure_seconds(run_python, "-c", "import torch, torchvision, lava.lib.dl.slayer")
    print(f"Importing torch, torchvision and SLAYER takes {import_seconds:.2f} s")
    print(f"{'seconds':10}{'command, small':>16}{'large':>8}{'function, small':>18}{'large':>8}")
    for name in names or create_cases(0):
        commands = [
            measure_seconds(run_python, "-m", "sfod_lava", name, *create_cases(i)[name].arguments) for i in (0, 1)
        ]
        _, *functions = [measure_seconds(create_cases(index)[name].call_function) for index in (0, 0, 1)]
        print(f"{name:10}{commands[0]:16.2f}{commands[1]:8.2f}{functions[0]:18.2f}{functions[1]:8.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help="default: all that read an input, except run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        run_benchmark(arguments.commands, Path(directory))


if __name__ == "__main__":
    main()
