import csv
import dataclasses
import shutil

import pytest

from sfod_lava import api
from sfod_lava.files import get_bundled_directory
from sfod_lava.report import tables

INJECTION = '=1+1<script>"&'


def test_the_rows_of_every_table_sum_to_its_total(finished_run):
    report = finished_run.energy
    joules_by_profile = {name: energy_estimate.joules_per_window for name, energy_estimate in report.profiles.items()}
    totals = {
        table.title: dict(zip(table.columns, table.total, strict=True))
        for table in tables.build_all_tables(report)
        if table.total
    }
    for name in joules_by_profile.keys() - {"speck"}:
        sums = [totals["Energy by stage"][name], totals["Energy by layer"][name], totals[f"Terms: {name}"]["Energy"]]
        assert sums == pytest.approx([joules_by_profile[name]] * 3, rel=1e-9, abs=0)
    cores = totals["Cores: loihi2"]
    assert cores["Cores"] + cores["Relay cores"] == report.profiles["loihi2"].fit.cores
    assert totals["Activity and weights"]["Accumulates"] == pytest.approx(report.counts.accumulates[:, 0].sum(1).mean())


def test_json_csv_and_html_come_from_saved_counts_and_agree(finished_run, tmp_path, command):
    directory = finished_run.report.parent
    status, result = command("energy", directory, "-o", tmp_path / "a.CSV", "-o", tmp_path / "a.html")
    assert status == 0
    assert (tmp_path / "a.html").read_text() == finished_run.report.read_text()
    with (tmp_path / "a.CSV").open(newline="") as file:
        cells = {(line["table"], line["row"], line["column"]): line["value"] for line in csv.DictReader(file)}
    assert float(cells["3. Deployed", "loihi2", "Energy"]) == result["profiles"]["loihi2"]["joules_per_window"]
    assert cells["3. Deployed", "speck", "Energy"] == "unknown"
    assert result["profiles"]["speck"]["joules_per_window"] is None
    assert cells["3. Deployed", "truenorth", "Fit"].startswith("cannot run")
    assert command("energy", directory, "-o", directory / "network.net")[0] == 2


@pytest.fixture
def injected_report(finished_run, tmp_path):
    """A report in which every user-defined name is both a spreadsheet formula and an HTML tag."""
    counts = finished_run.energy.counts
    profile = tmp_path / f"{INJECTION}.toml"
    profile.write_text(
        (get_bundled_directory("hw_profiles") / "loihi2.toml").read_text().replace('"Intel Loihi 2"', f"'{INJECTION}'")
    )
    description = counts.description
    image = description.pictures[0].model_copy(update={"caption": INJECTION})
    image = image.model_copy(update={"detections": (image.labels[0].model_copy(update={"text": INJECTION}),)})
    network = description.network.model_copy(update={"name": INJECTION, "data": INJECTION})
    description = description.model_copy(update={"network": network, "source": INJECTION, "pictures": (image,)})
    return api.energy(dataclasses.replace(counts, description=description), [profile, "a40", "45nm-fp32"])


def test_csv_escapes_names_that_start_like_formulas(injected_report, tmp_path):
    api.save_report(injected_report, tmp_path / "a.csv", injected_report)
    with (tmp_path / "a.csv").open(newline="") as file:
        cells = [cell for line in csv.reader(file) for cell in line]
    assert f"'{INJECTION}" in cells
    assert not any(cell.startswith("=") for cell in cells)


def test_the_report_works_offline_in_a_browser(injected_report, finished_run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    path = tmp_path / "report.html"
    api.save_report(injected_report, path, finished_run.energy)
    problems = []
    requests = []
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 1280, "height": 800}, offline=True
        )
        page.on("console", problems.append)
        page.on("pageerror", problems.append)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert page.inner_text("h1") == page.inner_text(".detection span") == INJECTION
        assert page.locator("script").count() == 1
        assert page.locator("svg g[id^=workload-] use").count() == 3
        assert page.evaluate(
            "document.documentElement.scrollWidth <= innerWidth && document.images[0].naturalWidth == 128"
        )
        cards = [card.bounding_box() for card in page.locator(".card").all()]
        assert [card["y"] + card["height"] < 800 for card in cards] == [True] * 4
        assert page.locator("table:visible").count() == 2  # the summary of both runs, and their scores by class
        page.get_by_text("Energy breakdown").click()
        table = page.locator("table", has_text="Layer / profile")
        for descending in (True, False):
            table.get_by_role("button", name="a40").click()
            values = [
                float(cell.get_attribute("data-value"))
                for cell in table.locator("tbody td:nth-child(3)[data-value]").all()
            ]
            assert len(set(values)) > 9
            assert values == sorted(values, reverse=descending)
        page.set_viewport_size({"width": 360, "height": 740})
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not problems
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
