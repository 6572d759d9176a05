"""NetX files from other tools, compared with Intel's recorded results, Lava's loader and SLAYER."""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.engines import create_engine
from sfod_lava.engines.readout import VoltageReadout
from sfod_lava.errors import InputError
from sfod_lava.events import Events, Size
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.events.frames import open_frames
from sfod_lava.graph import Conv, Dense, GraphBuilder, Neuron
from sfod_lava.graph.graph_only import GraphOnlyNetwork
from sfod_lava.graph.nodes import Direct, Dynamics
from sfod_lava.runtime.recording import record_network
from tests.support.graphs import generate_foreign_case, list_layer_names
from tests.support.lava_stream import run_stream
from tests.support.slayers import cuba, export_slayer_blocks, generate_blocks, run_stock_loader, slayer

EXAMPLES_DIRECTORY = Path(os.environ.get("SFOD_LAVA_NETX_EXAMPLES", ""))
requires_netx_examples = pytest.mark.skipif(
    "SFOD_LAVA_NETX_EXAMPLES" not in os.environ, reason="SFOD_LAVA_NETX_EXAMPLES is not set; scripts/test sets it"
)


def load_recorded_array(name):
    """Load one of Intel's recorded (W, H, C, T) or (C, T) arrays as (T, C, H, W)."""
    array = np.load(EXAMPLES_DIRECTORY / "gts" / f"{name}.npy").T
    return array.reshape(*array.shape, *[1] * (4 - array.ndim))


def compute_layer_spikes(graph, inputs):
    layer_spikes = create_engine(graph).run(inputs[None], record=list_layer_names(graph)).spikes
    return [layer_spikes[name][0] for name in list_layer_names(graph)]


def assert_equal_and_nonzero(actual, expected):
    assert np.any(expected)
    np.testing.assert_array_equal(actual, expected)


@requires_netx_examples
def test_tinynet_matches_the_recorded_spikes():
    graph = netx.load(EXAMPLES_DIRECTORY / "tiny.net").replace_reset_interval(17).graph
    actual = compute_layer_spikes(
        graph, np.load(EXAMPLES_DIRECTORY / "gts/tinynet/input_bias.npy").T[None].repeat(15, 0)
    )
    for layer, name in zip(actual, ("input", "layer1", "output"), strict=True):
        assert_equal_and_nonzero(
            layer, np.moveaxis(np.load(EXAMPLES_DIRECTORY / f"gts/tinynet/{name}.npy")[0], -1, 0)[1:]
        )


@requires_netx_examples
def test_pilotnet_lif_matches_the_recorded_spikes_and_output_voltage():
    network = netx.load(EXAMPLES_DIRECTORY / "gts/pilotnet_lif/network.net").replace_reset_interval(17)
    frames = np.load(EXAMPLES_DIRECTORY / "gts/pilotnet_lif/image.npy").T[None].repeat(24, 0)
    names = ["input", *(f"conv-{number}" for number in range(5)), *(f"fc-{number}" for number in range(3))]
    for depth, (layer, name) in enumerate(zip(compute_layer_spikes(network.graph, frames), names, strict=False)):
        assert_equal_and_nonzero(layer[: 24 - depth], load_recorded_array(f"pilotnet_lif/{name}")[depth:])
    # The last layer never fires. Intel's recorded voltages are from another run, and do not match its fc-2.
    engine = create_engine(network.graph)
    readout = VoltageReadout(engine)
    (voltage,) = readout.read_voltages(engine.run(frames[None], record=readout.sources).spikes).values()
    synaptic_input = (
        64
        * load_recorded_array("pilotnet_lif/fc-2")[8:, :, 0, 0]
        @ network.graph.layers[-1].synapse.weight[0].astype(int)
    )
    assert_equal_and_nonzero(voltage[0, :16].ravel(), synaptic_input.cumsum())


@requires_netx_examples
def test_pilotnet_sdnn_matches_the_recorded_output_and_sums():
    for suffix, name, layers in (("", "network", 2), ("_square", "square_network", 4)):
        graph = netx.load(EXAMPLES_DIRECTORY / f"gts/pilotnet_sdnn/{name}.net").graph
        frames = (load_recorded_array("pilotnet_sdnn/act0").cumsum(0) // 64).astype(int)[
            None, ..., : graph.input.shape[2]
        ]
        engine = create_engine(graph)
        for steps in (1, 2, 9):
            state = engine.run(frames[:, :steps], engine.initial_state()).state
            for depth, layer in enumerate(graph.layers[1 : 1 + layers], start=1):
                expected = load_recorded_array(f"pilotnet_sdnn/sigma{depth}{suffix}")[steps - 1 + depth]
                assert_equal_and_nonzero(state.layers[layer.name].current[0], expected)
    graph = netx.load(EXAMPLES_DIRECTORY / "gts/pilotnet_sdnn/network.net").graph
    engine = create_engine(graph)
    (lead_in_spikes,) = engine.run_startup_steps(record=graph.outputs)[0].values()
    (first,) = engine.run(load_recorded_array("pilotnet_sdnn/input")[None]).spikes.values()
    assert_equal_and_nonzero(np.concatenate([lead_in_spikes[0], first[0]]), load_recorded_array("pilotnet_sdnn/output"))


@requires_netx_examples
def test_ntidigits_matches_the_recorded_output_through_the_cli(tmp_path, command):
    directory = EXAMPLES_DIRECTORY / "gts/ntidigits"
    assert (
        command("simulate", directory / "ntidigits.net", directory / "input.npy", "--out", tmp_path)[1]["windows"] == 1
    )
    outputs = np.load(tmp_path / "outputs.npz")
    expected = load_recorded_array("ntidigits/output")
    assert_equal_and_nonzero(outputs["4.dense"][:-4], expected[4:])  # each of four SLAYER blocks delays a step
    np.testing.assert_allclose(outputs["average"][:-4], expected[4:].reshape(-1, 11, 22).mean(2), rtol=1e-6)
    assert command("energy", tmp_path, "-o", tmp_path / "a.html")[1]["profiles"]["loihi2"]["joules_per_window"] > 0


@requires_netx_examples
def test_single_layers_match_the_recorded_outputs():
    def run_layer(shape, synapse, neuron, inputs, bias=None):
        builder = GraphBuilder(shape, graded=neuron.graded)
        last = builder.add_layer("a", "input", synapse, neuron, bias)
        last = builder.add_max_pool("b", last, (1, 1), (1, 1)) if isinstance(synapse, Direct) else last
        graph = builder.create_graph([last], 1, reset=False)
        lead_in_spikes = create_engine(graph).run_startup_steps(record=["a"])[0]["a"][
            0, : 1 - isinstance(synapse, Direct)
        ]
        return np.concatenate([lead_in_spikes, compute_layer_spikes(graph, inputs)[0]])  # indexed by Lava's time step

    def load_array(name):
        return np.load(EXAMPLES_DIRECTORY / "gts" / f"{name}.npy")

    dense = run_layer((200, 1, 1), Dense(load_array("dense/weight")), Neuron(6, 415), load_recorded_array("dense/in"))
    assert_equal_and_nonzero(dense[:-1], load_recorded_array("dense/out"))
    phases = 2 * np.pi * np.arange(15) / 15
    waves = (load_array("tinynet_sdnn/input_bias").T * np.sin(phases)[:, None, None, None]).astype(int)
    changes = run_layer((3, 16, 16), Direct.create_identity(3), Neuron(20, dynamics=Dynamics.DELTA), waves)
    assert_equal_and_nonzero(changes, load_recorded_array("tinynet_sdnn/input"))
    kernel = Conv(load_array("tinynet_sdnn/layer1_kernel").transpose(0, 3, 2, 1)[..., ::-1, ::-1], (2, 2))
    conv = run_layer(
        (3, 16, 16), kernel, Neuron(20, dynamics=Dynamics.SIGMA_DELTA), changes, load_array("tinynet_sdnn/layer1_bias")
    )
    assert_equal_and_nonzero(conv[0], load_recorded_array("tinynet_sdnn/layer1")[0])  # Intel ran it for one step
    flat = load_array("tinynet_sdnn/layer1").reshape(-1, 16).T[..., None, None] != 0  # Intel left this synapse binary
    sums = run_layer(
        (864, 1, 1), Dense(load_array("tinynet_sdnn/layer2_weight")), Neuron(0, dynamics=Dynamics.SIGMA), flat
    )
    assert_equal_and_nonzero(sums[:-1], load_recorded_array("tinynet_sdnn/layer2"))


@requires_netx_examples
def test_mnist_matches_the_lava_loader():
    graph = netx.load(EXAMPLES_DIRECTORY / "mnist.net").replace_reset_interval(8).graph
    frames = np.random.default_rng(0).integers(0, 140, (24, 784, 1, 1), np.int32)
    expected = run_stock_loader(EXAMPLES_DIRECTORY / "mnist.net", frames, 24, reset_interval=8)
    for depth, (actual, layer) in enumerate(zip(compute_layer_spikes(graph, frames)[:3], expected, strict=False)):
        assert_equal_and_nonzero(actual[: 24 - depth], layer[depth:])


@pytest.mark.parametrize("seed", range(4))
def test_backends_and_saved_file_agree_on_imported_layer_types(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("sfod_lava.kernels.cpu.event_driven.MIN_PARALLEL_WORK", 1)
    graph, inputs = generate_foreign_case(seed)
    netx.save(GraphOnlyNetwork(graph), tmp_path / "a.net")
    expected = create_engine(graph, "reference").run(inputs, record=list_layer_names(graph))
    result = create_engine(netx.load(tmp_path / "a.net").graph).run(inputs, record=list_layer_names(graph))
    np.testing.assert_equal((result.spikes, result.activity), (expected.spikes, expected.activity))
    np.testing.assert_equal(
        record_network(graph, inputs[0]), {name: layer_spikes[0] for name, layer_spikes in result.spikes.items()}
    )


def test_graded_spikes_cross_the_ports_of_the_fused_model():
    graph, inputs = generate_foreign_case(1, steps=10)
    actual = np.concatenate(
        [window.spikes["last"] for window in run_stream(graph, list(inputs.reshape(2, 5, 2, 5, 6)), "cpu", True)]
    )
    assert np.abs(actual).max() > 255
    assert (actual == compute_layer_spikes(graph, inputs[0])[-1]).all()


@pytest.mark.parametrize("seed", range(4))
def test_cuba_networks_without_bias_fire_as_in_slayer(seed, tmp_path):
    inputs = torch.from_numpy(np.random.default_rng(seed).random((1, 2, 8, 5, 60)) < 0.4).float()
    expected = export_slayer_blocks(generate_blocks(seed), tmp_path / "a.net", inputs)
    frames = open_frames(netx.load(tmp_path / "a.net"), inputs.numpy())
    layer_spikes = (
        create_engine(frames.network.graph)
        .run(np.concatenate(frames[:])[None], record=list_layer_names(frames.network.graph))
        .spikes
    )
    for name in (name for name in layer_spikes if not name.endswith("undelayed")):
        spikes, delay = expected[int(name.partition(".")[0])]
        assert_equal_and_nonzero(layer_spikes[name][0, : 60 - delay], spikes[delay:])
    result = api.verify(tmp_path / "a.net", inputs.numpy())
    assert result.passed
    assert not result.silent_layers


@pytest.mark.parametrize("neurons", ["cuba", "sigma-delta"])
def test_scaled_batch_norm_is_applied_and_noted(neurons, tmp_path):
    blocks = generate_blocks(1, neurons, slayer.neuron.norm.WgtScaleBatchNorm)
    inputs = torch.rand(1, 2, 8, 5, 40).round()
    with torch.no_grad():
        for _ in range(30):
            blocks(inputs)
    expected = export_slayer_blocks(blocks, tmp_path / "a.net", inputs)
    network = netx.load(tmp_path / "a.net")
    frames = open_frames(network, inputs.numpy())
    _, actual, *_ = compute_layer_spikes(network.graph, np.concatenate(frames[:]))
    spikes, delay = expected[1]
    scale = 1 if neurons == "cuba" else 4096
    assert np.abs(actual[10 : 40 - delay] - scale * spikes[10 + delay :]).mean() < 0.1 * scale * np.abs(spikes).mean()
    assert any("weight_exp is applied" in note for note in network.io_config.notes)
    assert api.verify(network, windows=12).passed


@pytest.mark.parametrize("norm", ["MeanOnlyBatchNorm", "WgtScaleBatchNorm"])
def test_bias_differs_from_slayer_only_in_its_start_step(norm, tmp_path):
    neuron = {"threshold": 0.5, "current_decay": 1, "voltage_decay": 1 / 2, "norm": getattr(slayer.neuron.norm, norm)}
    torch.manual_seed(0)
    blocks = torch.nn.Sequential(cuba.Dense(neuron, 30, 20, weight_scale=2, delay_shift=False))
    inputs = torch.rand(1, 30, 64).round()
    blocks(inputs)
    ((expected, _),) = export_slayer_blocks(blocks, tmp_path / "a.net", inputs).values()
    without_reset, with_reset = (
        api.simulate(
            tmp_path / "a.net", inputs.numpy(), tmp_path / str(steps), tensors=api.TensorOptions(reset_interval=steps)
        ).outputs["0.dense"]
        for steps in (0, 64)
    )
    assert_equal_and_nonzero(with_reset, expected)
    assert (without_reset[16:] == expected[16:]).mean() > 0.98


@requires_netx_examples
def test_verify_drives_every_layer_and_checks_one_that_never_fires(command):
    status, result = command("verify", EXAMPLES_DIRECTORY / "mnist.net", "--windows", 2)
    assert (status, result["layers"], result["silent_layers"]) == (0, 4, [])


@requires_netx_examples
def test_graded_spikes_cost_the_energy_of_multiplications(tmp_path):
    directory = EXAMPLES_DIRECTORY / "gts/pilotnet_sdnn"
    counts = api.simulate(directory / "network.net", directory / "input.npy", tmp_path).counts
    estimates = api.energy(counts, ["45nm-fp32", "loihi1"]).profiles
    assert estimates["45nm-fp32"].joules_per_window == pytest.approx(4.6e-12 * counts.accumulates.sum())
    assert counts.accumulates.any()
    assert "graded spikes" in estimates["loihi1"].fit.verdict
    assert api.fit(directory / "network.net").chips == 1


def test_every_tensor_layout_and_a_recording_give_the_same_frames(tmp_path):
    path = tmp_path / "a.net"
    export_slayer_blocks(generate_blocks(0), path, torch.zeros(1, 2, 8, 5, 3))
    tchw = (np.random.default_rng(0).random((7, 2, 8, 5)) < 0.4).astype(np.uint8)
    t, on, y, x = np.nonzero(tchw)
    write_dat(tmp_path / "a.dat", Events.from_arrays(1000 * t + 5, x, y, on), Size(5, 8))
    for source, layout in (
        (tchw, None),
        (tchw.T, None),
        (np.moveaxis(tchw, 0, -1)[None], None),
        (np.moveaxis(tchw, 1, -1), "THWC"),
        (tmp_path / "a.dat", None),
    ):
        np.testing.assert_array_equal(np.concatenate(open_frames(netx.load(path), source, layout)[:]), tchw)
    for source, message in (np.zeros((2, 2, 8, 5, 9)), "one sample"), (tchw / 2, "fractions"), (tchw[..., :4], "shape"):
        with pytest.raises(InputError, match=message):
            open_frames(netx.load(path), source)


def test_concat_layer_concatenates_the_listed_layers(tmp_path):
    neuron = {"threshold": 0.2, "current_decay": 1, "voltage_decay": 0.1}
    blocks = torch.nn.Sequential(*(cuba.Dense(dict(neuron), 6, 6, 3, delay_shift=False) for _ in range(2)))
    inputs = torch.rand(1, 6, 30, generator=torch.manual_seed(0)).round()
    expected = export_slayer_blocks(blocks, tmp_path / "a.net", inputs)
    with h5py.File(tmp_path / "a.net", "a") as file:
        file["layer/2/type"] = [b"concat"]
        file["layer/2/layers"] = [1, 0]
        file.copy("layer/1", "layer/3")
        del file["layer/3/weight"]
        file["layer/3/weight"] = 64 * np.eye(12)[3:9]
    (actual,) = api.simulate(tmp_path / "a.net", inputs.numpy(), tmp_path).outputs.values()
    assert_equal_and_nonzero(actual, np.concatenate([expected[1][0][:, 3:], expected[0][0][:, :3]], 1))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("1/neuron/type", b"RF_PHASE", "'1.dense': it has RF_PHASE neurons"),
        ("1/neuron/gradedSpike", True, "'1.dense': it has CUBA neurons with graded spikes"),
        ("2/type", [b"attention"], "'2.attention': it is of the type attention"),
        ("1/weight", np.zeros((512, 9)), "'1.dense'.*does not fit"),
        ("1/weight", h5py.ExternalLink("other.h5", "weight"), "'layer/1/weight' is a link"),
    ],
)
@requires_netx_examples
def test_unsupported_layer_is_rejected_by_name(key, value, message, tmp_path):
    with h5py.File(shutil.copy(EXAMPLES_DIRECTORY / "mnist.net", tmp_path), "a") as file:
        del file["layer"][key]
        file["layer"][key] = value
    with pytest.raises(InputError, match=message):
        netx.load(tmp_path / "mnist.net")


def test_a_pool_that_mixes_channels_runs_only_with_separate_channels(tmp_path, command):
    spikes = (torch.rand(1, 3, 6, 6, 30, generator=torch.manual_seed(0)) < 0.02).float()
    neuron = {"threshold": 1.0, "current_decay": 0.25, "voltage_decay": 0.1}
    pool = torch.nn.Sequential(cuba.Pool(neuron, 3, stride=1, padding=1, delay_shift=False))
    expected, _ = export_slayer_blocks(pool, tmp_path / "slayer.net", spikes)[0]
    np.save(tmp_path / "a.npy", spikes[0].numpy())
    api.export(tmp_path / "slayer.net", tmp_path / "converted.net")
    for path in (tmp_path / "slayer.net", tmp_path / "converted.net"):
        arguments = ("simulate", path, tmp_path / "a.npy", "--out", tmp_path / "out")
        status, message = command(*arguments)
        assert status == 2
        assert "--separate-channels" in message
        with pytest.raises(InputError, match="mix rows of adjacent channels"):
            api.export(path, tmp_path / "a.nir")
    assert command(*arguments, "--separate-channels")[0] == 0
    with np.load(tmp_path / "out/outputs.npz") as outputs:
        np.testing.assert_array_equal(outputs["0.pool"][:, :, 1:-1], expected[:, :, 1:-1])
