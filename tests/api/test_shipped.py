"""The networks in export/, on real events."""

import tarfile

import pytest

from sfod_lava import api, netx
from sfod_lava.files import get_bundled_directory


@pytest.mark.parametrize("name", ["street-chain", "ncars", "cars-nano"])
def test_a_shipped_network_is_small_and_has_a_model_card_and_a_matching_recipe(name):
    path = get_bundled_directory("export") / f"{name}.net"
    assert path.stat().st_size < 5e6
    assert path.with_suffix(".md").is_file()
    assert netx.load(name.upper()).provenance.trained
    assert api.fit(path.with_suffix(".toml")).layers == api.fit(name).layers


def test_cars_nano_fits_one_loihi2_at_gen1s_size():
    fit = api.fit("cars-nano")
    assert (fit.chips, fit.broken, api.inspect("cars-nano")["input"]) == (1, [], "304x240")


def test_street_chain_fits_one_loihi2():
    fit = api.fit("street-chain")
    assert (fit.chips, fit.broken, fit.unproven) == (1, [], [])


def test_street_chain_gives_its_recorded_spike_count_on_a_real_street(real_data, tmp_path):
    counts = api.simulate("street-chain", real_data / "gen1/street.npy", tmp_path, sensor=(304, 240)).counts
    assert counts.spikes[:, 0].sum() == 3_805_568


def test_ncars_classifies_real_recordings(real_data, tmp_path):
    with tarfile.open(real_data / "ncars-sample.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert api.evaluate("ncars", tmp_path).scores["accuracy"] > 0.85


def test_cars_nano_gives_its_released_spike_count_on_a_real_street(real_data, tmp_path):
    counts = api.simulate("cars-nano", real_data / "gen1/street.npy", tmp_path).counts
    assert counts.spikes[:, 0].sum() == 1_586_077  # in the active steps, with the input's
