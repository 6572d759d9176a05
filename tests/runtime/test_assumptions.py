"""Edge cases in which Lava, SLAYER, Lightning and the event formats behave unexpectedly."""

import faery
import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.distributed import DistributedContext
from sfod_lava.engines import create_engine
from sfod_lava.errors import GraphError
from sfod_lava.events import open_recording
from sfod_lava.graph import Dense, GraphBuilder, Neuron
from sfod_lava.graph.graph_only import GraphOnlyNetwork
from sfod_lava.graph.nodes import Dynamics
from sfod_lava.models.tracing import trace_model
from sfod_lava.runtime.recording import record_network
from tests.support.recordings import read_all_events

from lava.lib.dl import slayer  # isort: skip
from lava.lib.dl.netx.hdf5 import Network  # isort: skip

CUBA = {"threshold": 0.5, "current_decay": 0.5, "voltage_decay": 0.1}
SPIKES = (torch.rand(2, 6, 12, generator=torch.Generator().manual_seed(0)) < 0.4).float()


def build_dense_graph(weight, recurrent=None, neuron=None, graded=False):
    builder = GraphBuilder((len(weight[0]), 1, 1), graded)
    return builder.create_graph([builder.add_layer("a", "input", Dense(weight, recurrent), neuron or Neuron(10))], 2)


@pytest.mark.parametrize(
    "matrices",
    [([[-64, -32], [-16, -64]],), ([[0, 0]],), ([[40, 0], [0, 40]], [[0, -64], [-64, 0]]), ([[201]], [[-20]])],
)
def test_lava_dl_raises_on_matrices_that_it_would_change(matrices, tmp_path):
    netx.save(GraphOnlyNetwork(build_dense_graph(*matrices)), tmp_path / "a.net")
    with pytest.raises((NotImplementedError, OverflowError)):
        Network(str(tmp_path / "a.net"))


def test_graded_input_wraps_a_current_at_32_bits_as_in_lava():
    graph = build_dense_graph([[254], [2]], graded=True)
    values = np.full((2, 1, 1, 1), 140_000, np.int32)
    stock = record_network(graph, values)["a"]
    assert 0 < stock.mean() < 1
    assert (stock == create_engine(graph).run(values[None]).spikes["a"][0]).all()


def test_a_sigma_delta_threshold_must_fit_32_bits():
    with pytest.raises(GraphError, match="32 bits"):
        build_dense_graph([[2]], neuron=Neuron(8192, dynamics=Dynamics.SIGMA_DELTA, shift=12))


def test_blocks_that_slayer_cannot_export_are_rejected():
    affine = slayer.block.cuba.Affine(CUBA | {"norm": slayer.neuron.norm.MeanOnlyBatchNorm}, 6, 2)
    biased = slayer.block.sigma_delta.Dense({"threshold": 0.1, "activation": torch.nn.functional.relu}, 6, 4)
    affine(SPIKES)
    biased(SPIKES)
    biased.neuron.set_bias(torch.ones(4))
    for block, example, cause in [
        (affine, SPIKES, "norm"),
        (biased, SPIKES, "set_bias"),
        (slayer.block.cuba.Dense(CUBA, (2, 2, 2), 4), torch.ones(1, 2, 2, 2, 3), "cannot export"),
    ]:
        with pytest.raises(GraphError, match=cause):
            trace_model(torch.nn.Sequential(block), example)


def test_an_input_block_keeps_its_scale_even_in_inference_mode():
    scaled = CUBA | {"scale": 4096}
    model = torch.nn.Sequential(slayer.block.cuba.Input(scaled), slayer.block.cuba.Dense(scaled, 6, 4))
    with torch.inference_mode():
        assert trace_model(model, SPIKES * 0.75).io_config.transform.weight == 4096


@pytest.mark.parametrize("version", ["dat1", "dat2", "evt2", "evt3"])
def test_files_written_by_faery_round_trip(version, tmp_path):
    rows = [(10, 1, 2, True), (20, 100, 200, False), (10_000_000, 3, 4, True)]
    path = tmp_path / ("a.dat" if version.startswith("dat") else "a.raw")
    faery.events_stream_from_array(np.array(rows, faery.EVENTS_DTYPE), (304, 240)).to_file(path, version=version)
    assert list(zip(*read_all_events(open_recording(path)), strict=True)) == rows


def test_evt3_timestamps_continue_after_a_long_gap(tmp_path):
    words = np.array([0x8000, 0x6005, 1, 0x2001, 0x8000 | 2500, 0x6005, 0x2002], "<u2")
    (tmp_path / "a.raw").write_bytes(b"% evt 3.0\n% end\n" + words.tobytes())
    assert read_all_events(open_recording(tmp_path / "a.raw")).t.tolist() == [5, 10_240_005]


def test_bs2_events_that_slayer_sorts_by_pixel_are_all_read(tmp_path):
    spikes = np.random.default_rng(0).random((2, 8, 8, 100)) < 0.05
    slayer.io.encode_2d_spikes(str(tmp_path / "a.bs2"), slayer.io.tensor_to_event(spikes.astype(float)))
    assert open_recording(tmp_path / "a.bs2").event_count == spikes.sum()


def test_an_interactive_slurm_job_keeps_its_ranks(monkeypatch):
    for name, value in {"JOB_NAME": "interactive", "NTASKS": "2", "NTASKS_PER_NODE": "2", "PROCID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert DistributedContext(1, 2).create_cluster_environment().global_rank() == 1


def test_lightning_ignores_an_hpc_checkpoint_in_the_working_directory(small_recipe, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("not a checkpoint")
    assert api.train(small_recipe, "run", scenes).steps == 6
