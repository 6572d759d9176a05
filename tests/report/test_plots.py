"""The HTML report's SVG plots."""

from pathlib import Path
from xml.etree import ElementTree

import matplotlib

from sfod_lava import api
from sfod_lava.report.page import render_report
from sfod_lava.report.plots import plot_roofline

COUNTS_PATH = Path(__file__).parents[1] / "stored/counts-1.npz"


def test_roofline_is_an_svg_element_with_text_labels():
    report = api.energy(COUNTS_PATH, ["a40"])
    plot = plot_roofline(r"$\unknown$", report.counts, report.profiles["a40"].profile)
    labels = {element.text for element in ElementTree.fromstring(plot.svg).findall(".//{*}text")}
    assert {"ANN", "SNN", "hybrid", "1 k", "100 T"} <= labels
    assert plot.title.startswith(r"$\unknown$")


def test_report_is_deterministic_and_ignores_matplotlib_settings():
    report = api.energy(COUNTS_PATH, ["a40"])
    expected = render_report(report)
    with matplotlib.rc_context({"text.usetex": True, "lines.linewidth": 9}):
        assert render_report(report) == expected
        assert matplotlib.rcParams["lines.linewidth"] == 9
    assert expected.count("<svg") == 2
