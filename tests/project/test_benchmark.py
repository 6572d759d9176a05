"""The benchmark runs and reports correctly. No test asserts a speed."""

import fcntl
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sfod_lava.events.generated import generate_windows
from sfod_lava.models.presets import PRESETS
from sfod_lava.models.untrained import create_seeded_model

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
COMPARE = [sys.executable, BENCHMARKS / "compare.py"]


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.parametrize(
    ("arguments", "peer"),
    [
        (["simulate", "--preset", "sfod-tiny", "--batch", "2"], "stock Lava"),
        (["train:sfod-tiny:2", "--parallel"], "stock SLAYER"),
    ],
)
def test_sfod_lava_and_a_peer_are_timed(arguments, peer, tmp_path):
    output_path = tmp_path / "results.jsonl"
    options = ["--repeats", "1", "--only", peer, "--output", output_path, "--lock", tmp_path / "lock"]
    run = subprocess.run([*COMPARE, *arguments, *options], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.findall(r"^(.+?) +[\d,.]+ ms", run.stdout, re.MULTILINE) == [peer, "sfod-lava"], run.stderr
    peer_row, baseline_row = map(json.loads, output_path.read_text().splitlines())
    assert peer_row["contestant"] == peer
    assert peer_row["ratios"][0] > 0
    assert baseline_row["peak_bytes"] > 0


def test_a_malformed_case_is_rejected():
    run = subprocess.run([*COMPARE, "train:sfod-r:0"], capture_output=True, text=True)
    assert run.returncode == 2
    assert "got 'train:sfod-r:0'" in run.stderr


def test_the_headline_names_the_fastest_variant_and_counts_failures(import_benchmark):
    rows = [
        {"contestant": "SpikingJelly, eager", "ratios": [7, 6, 8]},
        {"contestant": "SpikingJelly, compiled", "ratios": [3, 2, 9]},
        {"contestant": "SpikingJelly, frozen", "error": "timed out"},
        {"contestant": "stock SLAYER", "ratios": [2, 2, 2]},
    ]
    assert import_benchmark("compare").format_headline(rows) == (
        "sfod-lava is 3.00 times as fast as SpikingJelly, compiled, the fastest of 2 variants measured (3 tried)"
    )


@pytest.mark.parametrize(("timeout", "expected_message"), [(0, "timed out"), (300, "network.net")])
def test_a_worker_reports_why_it_has_no_result(timeout, expected_message, import_benchmark, tmp_path):
    cases = import_benchmark("cases")
    workers = import_benchmark("workers")
    worker = workers.Worker(cases.Case("simulate", "sfod-tiny", 1, "cpu"), cases.SFOD_LAVA, tmp_path)
    with pytest.raises(workers.WorkerError, match=expected_message):
        worker.wait_until_ready(timeout)
    with pytest.raises(workers.WorkerError, match=expected_message):
        worker.measure_step(300)


def test_the_lock_excludes_other_holders_until_released(import_benchmark, tmp_path):
    path = tmp_path / "lock"
    with path.open("a") as other_holder:
        with import_benchmark("workers").acquire_lock(path), pytest.raises(BlockingIOError):
            fcntl.flock(other_holder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(other_holder, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_spikingjelly_fires_from_rest_and_stays_channels_last(import_benchmark):
    pytest.importorskip("spikingjelly")
    network = create_seeded_model(PRESETS["sfod-tiny"], seed=0).export_network()
    outputs = [level.source for level in network.head_levels]
    windows = torch.from_numpy(generate_windows(network.encoder, 2))
    torch.manual_seed(0)
    peer = import_benchmark("peers").SpikingJelly(network.graph, outputs, import_benchmark("cases").Variant())
    assert 0.05 < peer.calibrate_norms(windows) < 0.4
    peer.eval().prepare_for_device(windows.device)
    block_outputs = []
    for block in peer.blocks:
        block.register_forward_hook(lambda block, inputs, spikes: block_outputs.append(spikes))
    with torch.no_grad():
        rates = peer(windows)
        torch.testing.assert_close(peer(windows), rates, rtol=0, atol=0)
    assert [level.shape[1:] for level in rates] == [network.graph[name].shape for name in outputs]
    assert all(level.any() for level in rates)
    assert {spikes.dtype for spikes in block_outputs} == {torch.bfloat16}
    assert all(spikes.is_contiguous(memory_format=torch.channels_last) for spikes in block_outputs)
