from dataclasses import replace

import numpy as np
import pytest
import torch

from sfod_lava import api, netx
from sfod_lava.compiler.structure import compute_structure
from sfod_lava.energy import list_profile_names, load_profile
from sfod_lava.energy.estimation import apply_paper_formula, estimate_energy
from sfod_lava.errors import InputError
from sfod_lava.graph import Conv, ConvTranspose, GraphBuilder
from sfod_lava.graph.nodes import RELAY
from sfod_lava.models.presets import PRESETS
from sfod_lava.models.topology import build_topology
from sfod_lava.report.comparison import build_comparison_tables
from tests.support.graphs import build_pilotnet, build_zero_weight_chain, create_counts

CHIP = """
title = "Custom"
kind = "chip"
synaptic_cost = "Marginal"
host = "host.toml"
accumulate = {value = 2, low = 1, high = 4, unit = "J", basis = "measured", source = "bench"}
neuron_update = {value = 10, unit = "J", basis = "measured", source = "bench"}
spike = {value = 100, unit = "J", basis = "measured", source = "bench"}
static_power = {value = 1000, unit = "W", basis = "measured", source = "bench"}
step_time = {value = 500, unit = "ms", basis = "measured", source = "bench"}
limits = {cores_per_chip = 3, neurons_per_core = 8, basis = "specified", source = "sheet"}
"""
HOST = """
title = "Host"
kind = "processor"
bits = 8
peak = {value = 1, unit = "GOPS", basis = "specified", source = "sheet"}
bandwidth = {value = 1, unit = "GB/s", basis = "specified", source = "sheet"}
power = {value = 7, unit = "W", basis = "specified", source = "sheet"}
"""


@pytest.fixture
def chip(tmp_path):
    (tmp_path / "host.toml").write_text(HOST)
    (tmp_path / "custom.toml").write_text(CHIP, encoding="utf-8-sig")
    return tmp_path / "custom.toml"


@pytest.fixture
def counts():
    """The counts of a window in which one pixel fires in 2 of 3 steps.

    `up` repeats it through a zero-insertion relay. Another relay delays the input for `out`, whose bias also makes it
    fire in the idle step.
    """
    builder = GraphBuilder((1, 1, 1))
    weight = np.full((1, 1, 1, 1), 2)
    builder.add_layer("up", "input", ConvTranspose(weight), RELAY)
    builder.add_layer("out", builder.add_sum("sum", ["input", "up"]), Conv(weight), RELAY, bias=np.array([2]))
    return create_counts(builder.create_graph(["out"], 3), np.array([1, 0, 1]).reshape(1, 3, 1, 1, 1), head_macs=10**9)


def test_deployed_energy_equals_a_closed_form_calculation(counts, chip, tmp_path):
    counts.write_file(tmp_path / "counts.npz")
    energy_estimate = api.energy(tmp_path, [chip], rate="max").profiles["custom"]
    expected = {
        "synapses": (2 + 4) * 2,
        "neuron updates": 2 * 3 * 10,
        "spike traffic": (2 + 3) * 100,
        "relay neurons": 4 * 2 + 2 * 3 * 10 + 4 * 100,
        "idle steps": 4 * 10 + 100,
        "static power": 2 * 1000 * 0.5 * 4,  # four cores make two chips
        "head on the host": 7 * (2 + 1),
    }
    joules = sum(expected.values())
    assert {term: estimate.value for term, estimate in energy_estimate.terms.items()} == pytest.approx(expected)
    assert (energy_estimate.total_joules.low, energy_estimate.total_joules.high) == pytest.approx(
        (joules - 10, joules + 20)
    )
    assert sum(energy_estimate.layers.values()) == pytest.approx(joules)
    pipelined, serial = energy_estimate.timings.values()
    assert (pipelined.latency_seconds, pipelined.seconds_per_window) == pytest.approx((6 * 0.5 + 3, 3))
    assert (serial.joules, serial.watts) == pytest.approx((joules + 2 * (1000 + 40), (joules + 2080) / 6))


def test_arithmetic_energy_equals_a_closed_form_calculation(counts):
    report = api.energy(counts, ["45nm-fp32"])
    assert report.profiles["45nm-fp32"].terms["accumulates"].value == pytest.approx(6 * 0.9e-12, abs=0)
    assert report.profiles["45nm-fp32"].joules_per_window == pytest.approx(4.6e-3)
    assert report.paper.joules_per_window == pytest.approx(3 * (5 / 6) * 0.9e-12 * 2, abs=0)


def test_a_term_without_data_is_unknown_instead_of_zero(counts):
    estimates = api.energy(counts, rate=10).profiles
    assert estimates["speck"].joules_per_window is None
    assert estimates["spinnaker2"].unknown == ["spike traffic", "static power"]
    assert not estimates["spinnaker2"].timings
    assert "static power" not in estimates["tianjic"].terms
    without_idle_counts = replace(counts, description=counts.description.model_copy(update={"idle_counted": False}))
    assert api.energy(without_idle_counts, rate="max").profiles["loihi2"].unknown == ["idle steps"]
    (table,) = build_comparison_tables(
        api.energy(counts, "loihi2", "max"), [api.energy(without_idle_counts, "loihi2", "max")]
    )
    assert {row[0]: row[3:] for row in table.rows}["loihi2 (J)"] == [1, "without idle steps"]


def set_window_duration(counts, window_us):
    return replace(counts, description=counts.description.model_copy(update={"window_us": window_us}))


DYNAMIC_JOULES = 12 + 60 + 500 + 468 + 140 + 21  # the terms of the closed-form calculation without the static one
STATIC_WATTS = 2 * 1000


@pytest.mark.parametrize(
    ("rate", "period_seconds", "keeps_up"),
    [(None, 10, True), (0.25, 4, True), ("0.25", 4, True), (1, 3, False), (1000, 3, False)],
)
def test_static_power_is_counted_for_the_full_window_period(rate, period_seconds, keeps_up, counts, chip):
    """The sensor's window lasts 10 s, and the host needs 3 s for each."""
    energy_estimate = api.energy(set_window_duration(counts, 10_000_000), [chip], rate).profiles["custom"]
    expected_joules = DYNAMIC_JOULES + STATIC_WATTS * period_seconds
    assert energy_estimate.joules_per_window == pytest.approx(expected_joules)
    assert sum(energy_estimate.layers.values()) == pytest.approx(expected_joules)
    assert energy_estimate.dynamic_joules_per_window == pytest.approx(DYNAMIC_JOULES)
    assert energy_estimate.windows_per_second == pytest.approx(1 / period_seconds)
    assert energy_estimate.watts == pytest.approx(expected_joules / period_seconds)
    assert energy_estimate.keeps_up is keeps_up
    assert energy_estimate.unknown == []


def test_without_a_window_duration_standby_power_is_unknown(counts, chip):
    report = api.energy(counts, [chip])
    assert report.profiles["custom"].unknown == ["standby power"]
    assert (
        report.profiles["custom"].joules_per_window
        == api.energy(counts, [chip], "max").profiles["custom"].joules_per_window
    )
    assert "--rate" in str(report.rate)


def test_a_processor_draws_standby_power_between_windows(counts, chip):
    host = chip.with_name("host.toml")
    full_speed = api.energy(counts, host, "max").profiles["host"]
    assert full_speed.unknown == []
    assert api.energy(counts, host, 0.1).profiles["host"].unknown == ["standby power"]
    host.write_text(HOST + 'standby_power = {value = 2, unit = "W", basis = "measured", source = "bench"}')
    energy_estimate = api.energy(counts, host, 0.1).profiles["host"]
    assert energy_estimate.joules_per_window == pytest.approx(7 * 3 + 2 * (10 - 3))
    assert sum(energy_estimate.layers.values()) == pytest.approx(energy_estimate.joules_per_window)
    overloaded = api.energy(counts, host, 1).profiles["host"]
    assert overloaded.keeps_up is False
    assert overloaded.watts == pytest.approx(7)


@pytest.mark.parametrize("rate", [0, -1, "fast", "", float("nan"), float("inf"), 10**400, [10]])
def test_an_invalid_rate_is_rejected(rate, counts):
    with pytest.raises(InputError, match="rate must be 'max' or a number"):
        api.energy(counts, "loihi2", rate)


@pytest.mark.parametrize(
    ("name", "rate", "joules"), [("sfod-r", 0.2404, 7.26e-3), ("densenet121-24-ssd", 0.372, 3.89e-3)]
)
def test_the_papers_formula_gives_the_papers_figures(name, rate, joules):
    topology, outputs = build_topology(PRESETS[name])
    assert apply_paper_formula(
        compute_structure(topology.build_graph(outputs, 5)), rate
    ).joules_per_window == pytest.approx(joules, rel=0.02)


def estimate_pilotnet_on_loihi2():
    """Estimate PilotNet's energy from the operations per step that Intel's benchmark notebook records."""
    per_step = np.array([0, 0, 0, 1.61e6, 4.5e5, 1.5e5, 6.7e4, 0, 0, 0, 0])
    return estimate_energy(
        create_counts(build_pilotnet(input_neurons=True), accumulates=16 * per_step), load_profile("loihi2")
    )


def test_loihi2_gives_pilotnets_measured_energy():
    assert estimate_pilotnet_on_loihi2().joules_per_window == pytest.approx(1.661e-3, rel=0.15)


@pytest.mark.parametrize(
    ("dynamic_joules", "static_watts"),
    [
        (1.385611e-3, 0.352063),
        (1.198820e-3, 0.358639),
        (0.562239e-3, 0.178059),
        (1.070673e-3, 0.309377),
        (0.981149e-3, 0.381726),
        (1.093544e-3, 0.232078),
    ],
)
def test_loihi2_range_contains_each_recorded_pilotnet_run(dynamic_joules, static_watts):
    energy_estimate = estimate_pilotnet_on_loihi2()
    dynamic = energy_estimate.terms["synapses, neurons and spikes"]
    assert dynamic.low <= dynamic_joules <= dynamic.high
    assert energy_estimate.standby_power.low <= static_watts <= energy_estimate.standby_power.high


def test_loihi2_timing_contains_the_recorded_pilotnet_rates():
    period = estimate_pilotnet_on_loihi2().timings["pipelined"].period
    assert period.value == pytest.approx(1 / 408.91, rel=0.02)
    assert period.low < 1 / 415.51
    assert period.high > 1 / 342.29


def test_a_silent_network_pays_for_neuron_updates_and_the_minimum_step():
    counts = create_counts(build_pilotnet(input_neurons=True), accumulates=np.zeros(11))
    energy_estimate = api.energy(counts, "loihi2", "max").profiles["loihi2"]
    period = energy_estimate.timings["pipelined"].period
    assert period.value > 16 * 10e-6
    assert period.high == pytest.approx(16 * 105e-6)
    assert energy_estimate.power.low == pytest.approx(0.178)
    assert energy_estimate.power.high == pytest.approx(0.382)


def estimate_odin_watts(megahertz):
    odin = load_profile("odin")
    changes = {"clock": megahertz, "accumulate_time": odin.accumulate_time.value * 75 / megahertz}
    odin = odin.model_copy(
        update={name: getattr(odin, name).model_copy(update={"value": value}) for name, value in changes.items()}
    )
    counts = create_counts(build_zero_weight_chain((64, 1, 1), [], [256]), accumulates=[0, 1e6])
    return estimate_energy(counts, odin).timings["pipelined"].watts


@pytest.mark.parametrize(("megahertz", "watts"), [(75, 477e-6), (1.3, 35e-6)])
def test_odin_gives_its_measured_power(megahertz, watts):
    assert estimate_odin_watts(megahertz) == pytest.approx(watts, rel=0.02)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('10, unit = "J"', '10, unit = "nW"', "neuron_update.unit: 'nW' is not a unit of energy"),
        ("neuron_update", "neuron", "neuron: unknown key"),
        ("Marginal", "dynamic", "already includes neuron_update"),
        ("low = 1", "low = 3", "accumulate: value must lie between"),
        (', source = "sheet"', "", "limits.source"),
        ("host.toml", "loihi1", "not a profile of kind"),
        ('"chip"', '"gpu"', "kind"),
    ],
)
def test_the_error_for_an_invalid_profile_names_the_key(old, new, message, counts, chip):
    chip.write_text(CHIP.replace(old, new))
    with pytest.raises(InputError, match=message):
        api.energy(counts, [chip])


@pytest.mark.parametrize("name", list_profile_names())
def test_terms_and_layers_have_the_same_sum(name, finished_run):
    energy_estimate = finished_run.energy.profiles[name]
    if name != "speck":
        assert (
            energy_estimate.total_joules.low <= energy_estimate.joules_per_window <= energy_estimate.total_joules.high
        )
        assert sum(filter(None, energy_estimate.layers.values())) == pytest.approx(
            energy_estimate.joules_per_window, rel=1e-9, abs=0
        )
    assert energy_estimate.fit is None or energy_estimate.fit.cores > 0


def test_the_heads_macs_equal_a_count_by_convolution(finished_run):
    network = netx.load(finished_run.network)
    expected = 0
    for level in network.head.levels:
        rates = torch.ones(1, *network.graph[level.source].shape, dtype=torch.float64)
        expected += rates.numel() + torch.conv2d(rates, torch.ones(level.weight.shape).double(), padding=1).sum()
    assert network.head_macs == expected
