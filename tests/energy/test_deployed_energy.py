"""From `simulate` to the deployed energy, under default options."""

import numpy as np
import pytest

from sfod_lava import api, cli
from sfod_lava.energy.counts import Counts
from sfod_lava.energy.idle import IDLE_SAMPLE_SIZE, estimate_idle_mean, select_idle_sample
from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.graph import Conv, GraphBuilder, Neuron
from sfod_lava.graph.fanout import ACTIVE, IDLE
from sfod_lava.graph.graph_only import GraphOnlyNetwork
from sfod_lava.graph.network import Encoder, Network
from sfod_lava.graph.nodes import RELAY
from tests.support.recordings import generate_events

SENSOR = Size(12, 8)
WINDOW_US = 40_000
LOIHI2_STATIC_WATTS = 0.232


def build_classifier():
    """Return a classifier whose first layer's bias makes it fire in the three idle steps too."""
    builder = GraphBuilder((2, SENSOR.height, SENSOR.width))
    builder.add_layer(
        "a", "input", Conv(np.full((2, 2, 3, 3), 8), padding=(1, 1)), Neuron(40, 100), np.array([900, 500])
    )
    builder.add_layer("b", "a", Conv(np.full((2, 2, 1, 1), 30)), Neuron(40, 100))
    encoder = Encoder(width=SENSOR.width, height=SENSOR.height, window_us=WINDOW_US, steps=5, micro_bins=1)
    return Network(builder.create_graph(["b"], 5), encoder, ("x", "y"))


def write_recording(directory, window_count):
    path = directory / "events.dat"
    write_dat(path, generate_events(100 * window_count, duration=window_count * WINDOW_US, sensor=SENSOR), SENSOR)
    return path


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulation")
    return api.simulate(build_classifier(), write_recording(directory, 40), directory / "out")


def test_the_default_rate_is_the_sensors(simulation, command):
    result = command("energy", simulation.folder)[1]
    loihi2 = result["profiles"]["loihi2"]
    dynamic_joules = 30e-12 * simulation.counts.mean.accumulates.sum()
    assert result["rate"] == {"source": "sensor", "windows_per_second": 25}
    assert loihi2["dynamic_joules_per_window"] == pytest.approx(dynamic_joules, rel=1e-9, abs=0)
    assert loihi2["joules_per_window"] == pytest.approx(LOIHI2_STATIC_WATTS / 25 + dynamic_joules, rel=1e-9)
    assert loihi2["watts"] == pytest.approx(LOIHI2_STATIC_WATTS + 25 * dynamic_joules, rel=1e-9)
    assert loihi2["keeps_up"] is True
    full_speed = command("energy", simulation.folder, "--rate", "max")[1]["profiles"]["loihi2"]
    assert full_speed["joules_per_window"] == loihi2["timing"]["pipelined"]["joules"]


def test_cars_nano_takes_24_millijoules_a_window_on_loihi2(real_data, tmp_path):
    counts = api.simulate("cars-nano", real_data / "gen1/street.npy", tmp_path).counts
    energy_estimate = api.energy(counts, "loihi2").profiles["loihi2"]
    assert energy_estimate.joules_per_window == pytest.approx(24e-3, rel=0.02)
    assert energy_estimate.watts == pytest.approx(0.24, rel=0.02)
    assert energy_estimate.unknown == []
    assert energy_estimate.host_standby_power.value == pytest.approx(2.18)


def test_a_chip_that_cannot_keep_up_is_reported(simulation, tmp_path, capfd):
    """TrueNorth's step takes 1 ms, and the reset period is 8 steps."""
    arguments = ["energy", simulation.folder, "--profile", "truenorth", "--rate", 200, "-o", tmp_path / "a.html"]
    assert cli.main(list(map(str, arguments))) == 0
    assert "cannot keep up: 125/s" in capfd.readouterr().out
    assert "It cannot keep up with 200 windows a second" in (tmp_path / "a.html").read_text()


def test_idle_steps_are_sampled_by_default(simulation, tmp_path, command):
    recording = write_recording(tmp_path, 40)
    exact = api.simulate(build_classifier(), recording, tmp_path / "out", full_period=True).counts
    sampled = Counts.load(simulation.folder)
    indices = list(sampled.description.idle_sample)
    assert len(indices) == IDLE_SAMPLE_SIZE
    assert exact.accumulates[indices, IDLE].any()
    np.testing.assert_array_equal(sampled.accumulates[indices], exact.accumulates[indices])
    np.testing.assert_allclose(sampled.mean, exact.mean, rtol=0.02)
    result = command("energy", simulation.folder)[1]
    assert result["idle_sample_size"] == IDLE_SAMPLE_SIZE
    assert result["profiles"]["loihi2"]["terms"]["idle steps"] > 0
    with pytest.raises(InputError, match="idle steps of every window"):
        api.simulate(build_classifier(), recording, tmp_path / "out")


def test_a_short_run_counts_every_idle_step_by_default(tmp_path):
    recording = write_recording(tmp_path, 3)
    actual = api.simulate(build_classifier(), recording, tmp_path / "default").counts
    expected = api.simulate(build_classifier(), recording, tmp_path / "full", full_period=True).counts
    assert actual.description.idle_sample is None
    assert expected.accumulates[:, IDLE].any()
    np.testing.assert_array_equal(actual.accumulates, expected.accumulates)


@pytest.mark.parametrize("burst_index", [0, 333, 999])
def test_the_idle_estimate_weights_a_rare_burst_by_its_frequency(burst_index):
    loads = np.full(1000, 10.0)
    loads[burst_index] = 1e6
    sample = select_idle_sample(loads)
    counts = np.zeros((1000, 2, 1))
    counts[sample, IDLE, 0] = loads[sample] / 2
    assert estimate_idle_mean(counts, loads, sample) == pytest.approx([loads.mean() / 2])


@pytest.mark.parametrize(
    "update", [{"idle_sample": ()}, {"idle_sample": (40,)}, {"missing_steps": 5}, {"window_us": 0}], ids=str
)
def test_counts_with_an_inconsistent_description_are_rejected(update, simulation, tmp_path):
    counts = simulation.counts
    description = counts.description.model_copy(update=update)
    Counts(description, counts.spikes, counts.accumulates, counts.nonzero_accumulates).write_file(
        tmp_path / "counts.npz"
    )
    with pytest.raises(InputError, match=r"counts\.npz"):
        Counts.load(tmp_path)


@pytest.mark.parametrize(("step_count", "backend"), [(3, "cpu"), (16, "cpu"), (17, "cpu"), (23, "cpu"), (17, "stock")])
def test_without_a_reset_the_energy_of_a_window_does_not_depend_on_the_input_length(step_count, backend, tmp_path):
    """One layer repeats its input and the other fires on its bias, so every step has the same counts."""
    builder = GraphBuilder((1, 2, 3))
    builder.add_layer("a", "input", Conv(np.full((1, 1, 1, 1), 2)), RELAY)
    builder.add_layer("b", "a", Conv(np.zeros((1, 1, 1, 1))), RELAY, np.array([200]))
    network = GraphOnlyNetwork(builder.create_graph(["b"], 8, reset=False))
    tensors = api.TensorOptions(layout="tchw", step_us=500)
    result = api.simulate(network, np.ones((step_count, 1, 2, 3), np.uint8), tmp_path, backend, tensors=tensors)
    assert len(result.outputs["b"]) == step_count
    report = api.energy(tmp_path, "loihi2")
    assert report.counts.mean.spikes[ACTIVE] == pytest.approx([48, 48, 48])
    assert report.counts.get_active_counts("spikes")[-1] == pytest.approx([48, 48, 48])
    expected_joules = 96 * 30e-12 + LOIHI2_STATIC_WATTS * 8 * 500e-6
    assert report.profiles["loihi2"].joules_per_window == pytest.approx(expected_joules, rel=1e-9)


def test_every_compared_simulation_gets_a_table(simulation, tmp_path, command):
    directories = [tmp_path / "first", tmp_path / "second"]
    for window_count, directory in enumerate(directories, start=1):
        directory.mkdir()
        recording = write_recording(directory, window_count).rename(directory / f"{directory.name}.dat")
        api.simulate(build_classifier(), recording, directory)
    options = ["--compare", directories[0], "--compare", directories[1], "-o", tmp_path / "a.html"]
    tables = command("energy", simulation.folder, *options)[1]["tables"]
    for title, directory in zip(("Comparison", "Comparison 2"), directories, strict=True):
        header = f"Other: network on {directory.name}.dat"
        assert header in tables[title]["columns"]
        assert header in (tmp_path / "a.html").read_text()
        other_values = {row[0]: row[2] for row in tables[title]["rows"]}
        expected = api.energy(directory, "loihi2").profiles["loihi2"]
        assert other_values["loihi2 (W)"] == expected.watts
        assert other_values["loihi2 dynamic (J)"] == expected.dynamic_joules_per_window


@pytest.mark.parametrize(
    "arguments",
    [
        "energy a --rate 10 --rate 20",
        "fit a --profile loihi1 --profile loihi2",
        "export a -o b.net --output b.nir",
        "simulate a b --out c --step-us 1 --step-us 2",
    ],
)
def test_a_single_valued_option_rejects_a_second_value(arguments, capfd):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments.split())
    assert "takes one value, got both" in capfd.readouterr().err
