"""A simulation deletes only unmodified files that it wrote, and replaces other files only with `overwrite`."""

import hashlib
import json
import shutil

import pytest

from sfod_lava import api, netx
from sfod_lava.datasets.samples import select_samples
from sfod_lava.energy.counts import Counts
from sfod_lava.errors import InputError
from sfod_lava.files.manifest import MANIFEST_NAME
from sfod_lava.files.paths import list_files
from tests.support.fuzzing import STORED

NETWORK = STORED / "network-1.net"
RECORDING = STORED / "scenes/train/scene00001_td.dat"
RECORDING_RESULTS = [MANIFEST_NAME, "counts.npz", "detections.coco.json", "detections.jsonl", "detections_bbox.npy"]
DATASET_BOXES = "detections/scene00000_bbox.npy"


def read_files(directory):
    return {name: (directory / name).read_bytes() for name in list_files(directory)}


def select_dataset():
    return select_samples(STORED / "scenes", netx.load(NETWORK), protocol="all")


@pytest.fixture(scope="module")
def simulated_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulation")
    api.save_report(api.energy(api.simulate(NETWORK, select_dataset(), directory).counts), directory / "report.html")
    return directory


@pytest.fixture
def directory(simulated_directory, tmp_path):
    """A copy of a data set's simulation, with its report."""
    return shutil.copytree(simulated_directory, tmp_path / "out")


@pytest.fixture
def release_directory(directory):
    """A simulation in the first release's format: no manifest, and another `job` digest."""
    (directory / MANIFEST_NAME).unlink()
    counts = Counts.load(directory)
    description = counts.description.model_copy(update={"job": "0" * 64})
    Counts(description, counts.spikes, counts.accumulates, counts.nonzero_accumulates).write_file(
        directory / "counts.npz"
    )
    return directory


def test_the_manifest_has_the_digest_of_each_file(directory):
    files = read_files(directory)
    manifest = json.loads(files.pop(MANIFEST_NAME))
    assert manifest["sha256"] == {name: hashlib.sha256(contents).hexdigest() for name, contents in files.items()}
    assert {DATASET_BOXES, "report.html"} < files.keys()


def test_overwrite_deletes_the_previous_results_and_their_report(directory):
    api.simulate(NETWORK, RECORDING, directory, overwrite=True)
    assert sorted(path.name for path in directory.iterdir()) == RECORDING_RESULTS


def test_overwrite_keeps_the_report_of_the_same_simulation(directory):
    expected = read_files(directory)
    api.simulate(NETWORK, select_dataset(), directory, overwrite=True)
    assert read_files(directory) == expected


def test_overwrite_keeps_files_that_no_simulation_wrote(tmp_path):
    names = ["answers.json", "outputs.npz", "report.html", "detections/baseline_bbox.npy", "notes.txt"]
    (tmp_path / "detections").mkdir()
    for name in names:
        (tmp_path / name).write_text("user")
    with pytest.raises(InputError, match="--overwrite"):
        api.simulate(NETWORK, RECORDING, tmp_path)
    api.simulate(NETWORK, RECORDING, tmp_path, overwrite=True)
    api.simulate(NETWORK, RECORDING, tmp_path)
    api.simulate(NETWORK, select_dataset(), tmp_path, overwrite=True)
    assert [(tmp_path / name).read_text() for name in names] == ["user"] * len(names)


@pytest.mark.parametrize("is_repeat", [True, False])
def test_an_edited_result_is_reported_and_preserved(is_repeat, directory):
    source = select_dataset() if is_repeat else RECORDING
    (directory / "detections.jsonl").write_text("edited")
    expected = read_files(directory)
    with pytest.raises(InputError, match=r"detections\.jsonl was modified.*--overwrite"):
        api.simulate(NETWORK, source, directory)
    assert read_files(directory) == expected


def test_overwrite_replaces_an_edited_result_only_by_one_of_its_name(directory):
    names = ["detections.jsonl", DATASET_BOXES, "report.html"]
    for name in names:
        (directory / name).write_text("edited")
    api.simulate(NETWORK, RECORDING, directory, overwrite=True)
    assert [name for name, contents in read_files(directory).items() if contents == b"edited"] == names[1:]
    api.simulate(NETWORK, RECORDING, directory)  # they are now the user's, and do not block a repeat


def test_a_manifest_cannot_name_other_files_for_deletion(directory):
    paths = {name: directory / name for name in ("../outside.txt", "checkpoint.npz")}
    for path in paths.values():
        path.write_text("user")
    digests = dict.fromkeys(paths, hashlib.sha256(b"user").hexdigest())
    (directory / MANIFEST_NAME).write_text(json.dumps({"version": 1, "sha256": digests}))
    api.simulate(NETWORK, RECORDING, directory, overwrite=True)
    assert [path.read_text() for path in paths.values()] == ["user", "user"]


@pytest.mark.parametrize("manifest", [None, '{"version": 1, "sha2'])
def test_a_directory_without_a_valid_manifest_allows_a_repeat(manifest, release_directory):
    if manifest:
        (release_directory / MANIFEST_NAME).write_text(manifest)
    api.simulate(NETWORK, select_dataset(), release_directory)
    assert DATASET_BOXES in json.loads((release_directory / MANIFEST_NAME).read_text())["sha256"]
    assert (release_directory / "report.html").exists()


@pytest.mark.parametrize("change", ["edit", "counts"])
def test_a_directory_without_a_manifest_keeps_results_that_differ(change, release_directory):
    if change == "edit":
        (release_directory / "detections.jsonl").write_text("edited")
    else:
        counts = Counts.load(release_directory)
        counts.spikes[0, 0, -1] += 1
        counts.write_file(release_directory / "counts.npz")
    expected = read_files(release_directory)
    with pytest.raises(InputError, match="already holds something else"):
        api.simulate(NETWORK, select_dataset(), release_directory)
    assert read_files(release_directory) == expected


def test_overwrite_moves_the_results_of_a_directory_without_a_manifest(release_directory):
    previous = read_files(release_directory)
    api.simulate(NETWORK, RECORDING, release_directory, overwrite=True)
    (backup,) = release_directory.glob("previous-*")
    assert read_files(backup) == {name: previous[name] for name in (DATASET_BOXES, "report.html")}
    assert sorted(path.name for path in release_directory.iterdir()) == [*RECORDING_RESULTS, backup.name]
