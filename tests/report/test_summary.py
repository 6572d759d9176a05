"""The headline results, the power budget, the comparison of named runs, and the Markdown and LaTeX summaries."""

import dataclasses
import html
import math
import re
import shutil
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from sfod_lava import api
from sfod_lava.energy.counts import Counts
from sfod_lava.errors import InputError
from sfod_lava.evaluation.metrics import evaluate_predictions
from sfod_lava.report import charts
from sfod_lava.report.overview import build_overview
from sfod_lava.report.runs import make_names_unique, summarize_runs
from sfod_lava.report.training_curves import read_training_curves
from tests.support.fuzzing import STORED

COUNTS_PATH = STORED / "counts-3.npz"
MARKUP = r"a|b *c* _d_ [e](f) <i>&amp; `g` \input{x} 5% $y$ #~^"


@pytest.fixture(scope="module")
def report():
    return api.energy(COUNTS_PATH, "loihi2")


def test_the_budget_status_follows_the_whole_power_range(report):
    watts = build_overview(report).watts
    assert watts.value == report.profiles["loihi2"].watts
    assert watts.low < watts.value < watts.high
    budgets = [watts.low * 0.999, watts.low, watts.value, watts.high]
    statuses = [build_overview(report, budget).budget.status for budget in budgets]
    assert statuses == ["over", "straddles", "straddles", "within"]


@pytest.mark.parametrize(
    ("profile", "rate", "reason"),
    [
        ("45nm-fp32", None, "arithmetic"),
        ("truenorth", None, "cannot run"),
        ("loihi2", 1e9, "cannot keep up"),
        ("a40", "max", "roofline"),
    ],
)
def test_a_budget_is_not_met_by_an_estimate_that_does_not_apply(profile, rate, reason):
    budget = build_overview(api.energy(COUNTS_PATH, profile, rate), 1e9).budget
    assert budget.status == "unknown"
    assert reason in budget.reason


@pytest.mark.parametrize(("update", "power_budget"), [({"idle_counted": False}, 1e9), ({"window_us": None}, 1e-9)])
def test_the_budget_status_is_unknown_without_a_term_or_the_rate(report, update, power_budget):
    description = report.counts.description.model_copy(update=update)
    incomplete = api.energy(dataclasses.replace(report.counts, description=description), "loihi2")
    assert build_overview(incomplete, power_budget).budget.status == "unknown"


@pytest.mark.parametrize("power_budget", [0, -1, math.nan, math.inf, "1"])
def test_run_rejects_an_invalid_budget_before_training(power_budget, tmp_path):
    with pytest.raises(InputError, match="power_budget"):
        api.run(out=tmp_path, power_budget=power_budget)
    assert not list(tmp_path.iterdir())


def test_a_classifier_has_an_accuracy_for_each_labelled_class():
    samples = [SimpleNamespace(label=label, class_names=("a", "b", "c")) for label in (0, 0, 2)]
    evaluation = evaluate_predictions(samples, [0, 1, 2])
    assert evaluation.tables == {"classes": {"a": {"accuracy": 0.5}, "c": {"accuracy": 1}}}


def test_repeated_names_are_numbered_without_collisions():
    assert make_names_unique(["a", "a (2)", "a", "a"]) == ["a", "a (2)", "a (3)", "a (4)"]


def test_markdown_renders_names_as_text(report):
    markdown = summarize_runs({MARKUP: report, "two\nlines": report}).format_markdown()
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    cells = re.findall(r"<t[dh](?: [^>]*)?>(.*?)</t[dh]>", rendered)
    assert cells.count(html.escape(MARKUP)) == 2
    assert cells.count("two lines") == 2


def test_latex_escapes_names(report, tmp_path):
    api.save_report({MARKUP: report}, tmp_path / "a.tex")
    expected = (
        r"a\textbar{}b {*}c{*} \_d\_ {[}e{]}(f) \textless{}i\textgreater{}\&amp; \textasciigrave{}g\textasciigrave{} "
        r"\textbackslash{}input\{x\} 5\% \$y\$ \#\textasciitilde{}\textasciicircum{} & "
    )
    assert f"\\midrule\n{expected}" in (tmp_path / "a.tex").read_text()


def test_the_charts_account_for_all_dynamic_energy_and_all_cores(report):
    target = report.profiles["loihi2"]
    bars = charts.build_energy_bars(target)
    assert sum(bar.value for bar in bars) == pytest.approx(target.dynamic_joules_per_window, rel=1e-9, abs=0)
    cores = [core for chip in charts.build_core_map(target.fit).chips for core in chip]
    assert len(cores) == target.fit.chips * target.fit.cores_per_chip
    assert sum(core is not None for core in cores) == target.fit.cores


def test_a_resumed_log_replaces_the_steps_that_it_repeats(tmp_path):
    logs = {2: "1,9,\n2,8,\n2,,0.1\n3,7,\n3,,0.2\n", 10: "3,6,\n4,nan,\n5,4,\n5,,0.3\n6"}
    for version, rows in logs.items():
        (tmp_path / f"version_{version}").mkdir()
        (tmp_path / f"version_{version}/metrics.csv").write_text(f"step,loss,val_map50\n{rows}")
    expected = {"loss": ((1, 9), (2, 8), (3, 6), (5, 4)), "val_map50": ((2, 0.1), (5, 0.3))}
    assert read_training_curves(tmp_path) == expected


def test_results_have_short_representations(finished_run):
    results = [getattr(finished_run, name) for name in ("evaluation", "verification", "summary")]
    for result in [finished_run, finished_run.simulation.counts, *results]:
        assert repr(result).startswith(f"{type(result).__name__}(")
        assert len(repr(result)) < 1000
        assert "<table" in result._repr_html_()


def test_notebook_output_escapes_names(report):
    description = report.counts.description.model_copy(update={"source": "<script>"})
    for result in (dataclasses.replace(report.counts, description=description), summarize_runs({"<script>": report})):
        assert "&lt;script&gt;" in result._repr_html_()


def test_energy_names_each_run_and_fails_a_budget_that_the_range_straddles(report, tmp_path, command):
    for name in ("narrow", "a=b"):
        (tmp_path / name).mkdir()
        shutil.copy(COUNTS_PATH, tmp_path / name / "counts.npz")
    arguments = ["energy", tmp_path / "narrow", "--profile", "loihi2"]
    arguments += ["--compare", tmp_path / "a=b", f"old={STORED / 'counts-2.npz'}"]
    milliwatts = f"{report.profiles['loihi2'].watts * 1e3}mW"
    status, result = command(*arguments, "--power-budget", milliwatts, "-o", tmp_path / "a.md")
    assert status == 1
    assert result["power_budget"]["status"] == "straddles"
    assert [run["name"] for run in result["runs"]] == ["narrow", "a=b", "old"]
    assert "\n| old | " in (tmp_path / "a.md").read_text()
    assert command(*arguments, "--power-budget", 100)[0] == 0


def test_run_stores_curves_that_agree_with_its_scores(finished_run):
    checks = Counts.load(finished_run.report.parent).description.checks
    means = {name: sum(curve) / len(curve) for name, curve in checks.precision_curves.items()}
    (overview,) = finished_run.summary.runs.values()
    assert means
    assert means == pytest.approx(overview.class_scores)
    assert checks.training_curves["loss"]
