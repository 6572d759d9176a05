"""A failing run must terminate promptly, report its cause, and leak no processes or files."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from sfod_lava.errors import RunError
from sfod_lava.runtime import SpikingNetwork, fused
from sfod_lava.runtime.processes.io import Sink, SinkModel
from sfod_lava.runtime.recording import create_source
from sfod_lava.runtime.supervisor import run_to_end
from tests.support.faults import count_live_processes, has_exited, run_with_fault
from tests.support.fuzzing import STORED
from tests.support.graphs import build_zero_weight_chain

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def raise_error(*_):
    raise ZeroDivisionError("the cause")


@pytest.mark.parametrize(
    ("fault", "message"),
    [(raise_error, "ZeroDivisionError: the cause"), (lambda *_: os.kill(os.getpid(), 9), "SIGKILL")],
)
def test_a_failing_worker_ends_the_run(fault, message):
    source = create_source(np.ones((5, 3)))
    Sink(source.out, fault)
    with pytest.raises(RunError, match=message):
        run_to_end(source, 10**9)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("method", ["__init__", "accept_frame"])
def test_a_failing_fused_model_ends_the_run(method, monkeypatch):
    monkeypatch.setattr(fused.FusedTimeline, method, raise_error)
    network = SpikingNetwork(build_zero_weight_chain((3, 1, 1), [], [2]))
    create_source(np.ones((5, 1, 1, 3), np.uint8)).out.connect(network.inp)
    with pytest.raises(RunError, match="the cause"):
        run_to_end(network, 5)
    assert not multiprocessing.active_children()


ENDLESS_RUN_SCRIPT = """
import numpy as np
from sfod_lava.runtime.processes.io import Sink
from sfod_lava.runtime.recording import create_source
from sfod_lava.runtime.supervisor import run_to_end
source = create_source(np.ones((5, 3)))
Sink(source.out, lambda step, frame: step or print("running", flush=True))
run_to_end(source, 10**9)
"""


@linux_only
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_workers_do_not_outlive_their_parent(signal_number):
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){ENDLESS_RUN_SCRIPT}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as parent:
        assert parent.stdout.readline() == b"running\n"
        assert count_live_processes(parent.pid) > 3
        parent.send_signal(signal_number)
        parent.wait(30)
    assert has_exited(parent.pid)


def test_a_worker_that_is_killed_during_startup_ends_the_run(monkeypatch):
    source = create_source(np.ones((5, 3)))
    Sink(source.out, print)
    monkeypatch.setattr(SinkModel, "__init__", lambda *_: os.kill(os.getpid(), 9))
    with pytest.raises(RunError, match="exited with code -9 during startup"):
        run_to_end(source, 5)
    assert not multiprocessing.active_children()


REPEATED_RUNS_SCRIPT = """
import gc, json, os, resource
import numpy as np
from sfod_lava.graph import Dense, GraphBuilder, Neuron
from tests.support.lava_stream import run_stream

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
builder = GraphBuilder((200, 1, 1))
graph = builder.create_graph([builder.add_layer("out", "input", Dense(np.ones((200, 200))), Neuron(1))], 2)
samples = []
for run in range(200):
    (result,) = run_stream(graph, [np.ones((2, 200, 1, 1), np.uint8)], "stock" if run % 10 else "cpu", True)
    if run in (19, 199):
        gc.collect()
        counts = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
        pages = int(open("/proc/self/statm").read().split()[1])
        samples.append([*counts, len(open("/proc/self/maps").readlines()), pages])
print(json.dumps([int(result.activity.sum()), samples]))
"""


@linux_only
def test_two_hundred_runs_leak_no_descriptors_threads_or_memory():
    output = subprocess.check_output([sys.executable, "-c", REPEATED_RUNS_SCRIPT])
    operation_count, samples = json.loads(output)
    file_growth, thread_growth, map_growth, page_growth = np.subtract(samples[1], samples[0])
    assert operation_count, samples
    assert file_growth <= 0, samples
    assert thread_growth <= 0, samples
    assert map_growth < 30, samples
    assert page_growth * 4096 < 8e6, samples


def test_stock_reports_a_sufficient_open_file_limit(scenes, tmp_path):
    arguments = (
        "simulate",
        STORED / "network-1.net",
        next(scenes.glob("test/*.dat")),
        "--windows",
        1,
        "--backend",
        "stock",
        "--out",
        tmp_path,
    )
    status, message, _ = run_with_fault(arguments, file_limit=200)
    file_limit = int(re.search(r"ulimit -n (\d+)", message)[1])
    assert status == 2
    assert 200 < file_limit <= 1024
    assert not list(tmp_path.iterdir())
    assert run_with_fault(arguments, file_limit=file_limit)[:2] == (0, "")
