"""`view` draws a network's topology and measurements, and Netron renders them offline."""

import shutil
from urllib.parse import urlsplit

import onnx
import pytest

from sfod_lava import api, netx
from sfod_lava.errors import InputError
from sfod_lava.graph.graph_only import GraphOnlyNetwork
from sfod_lava.graph.nodes import get_sources
from tests.support.graphs import generate_case


def test_the_file_has_the_topology_neuron_parameters_and_measurements(finished_run, tmp_path, command):
    assert command("view", finished_run.network, finished_run.network.parent, "-o", tmp_path / "a.onnx")[0] == 0
    model = onnx.load(tmp_path / "a.onnx")
    graph = netx.load(finished_run.network).graph
    onnx_nodes = {node.name: node for node in model.graph.node}
    for node in graph.nodes[1:]:
        assert tuple(name for name in onnx_nodes[node.name].input if "/" not in name) == get_sources(node)
    attributes = onnx_nodes["backbone.stem"].attribute
    stem = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in attributes}
    assert stem["threshold"] == graph["backbone.stem"].neuron.threshold
    assert stem["firing_rate"].endswith(b"%")
    assert b"J a window on" in stem["energy"]


def test_another_networks_counts_are_rejected(finished_run, tmp_path):
    with pytest.raises(InputError, match="another network"):
        api.draw(GraphOnlyNetwork(generate_case(0)[0]), tmp_path / "a.onnx", finished_run.network.parent)


def test_netron_draws_the_skip_connections_in_a_browser(finished_run):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("Chromium is not installed")
    graph = netx.load(finished_run.network).graph
    with api.view(finished_run.network) as address, playwright.sync_playwright() as driver:
        assert urlsplit(address).hostname == "127.0.0.1"
        page = driver.chromium.launch(executable_path=chromium).new_page()
        external_urls = []
        page.route(
            lambda url: urlsplit(url).hostname != "127.0.0.1",
            lambda route: (external_urls.append(route.request.url), route.abort()),
        )
        page.clock.set_system_time("2020-01-01")  # an old Netron shows only a request to update it
        page.goto(address)
        page.get_by_role("button", name="Accept").click()
        page.locator(".graph-node").first.wait_for(state="attached")
        assert page.locator(".graph-node").count() == len(graph.nodes) - 1 + 2
        assert page.locator(".edge-path").count() == sum(len(get_sources(node)) for node in graph.nodes) + 2 + 2
        assert not external_urls
