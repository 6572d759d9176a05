"""What a checkpoint records about its training: its dependencies, its progress and its protocol."""

import json
import shutil

import numpy as np
import pytest
from lightning.pytorch import Callback

from sfod_lava import api, netx
from sfod_lava.errors import InputError
from sfod_lava.training.checkpoint import Checkpoint
from tests.support.fuzzing import STORED
from tests.support.hybrids import SMALL_HYBRIDS

SCENES = STORED / "scenes"
DEPENDENCY_KEYS = ("start_from", "teacher")


def load_recipe(*changes):
    return api.load_recipe(STORED / "recipe-1.toml", ["training={epochs=1,batch_size=12}", *changes])


def write_release_metadata(path, **changes):
    """Store the checkpoint as the first release did, without `total_steps` and `dependency_digests`."""
    arrays = dict(np.load(path))
    description = json.loads(arrays["description"].item()) | changes
    description.pop("total_steps", None)
    description.pop("dependency_digests", None)
    np.savez(path, **arrays | {"description": json.dumps(description)})


def write_other_checkpoint(directory):
    checkpoint = Checkpoint.load_file(STORED / "checkpoint-1.npz")
    checkpoint.best["predictors.0.conv.bias"] += 1
    checkpoint.save_file(directory / "checkpoint.npz")


def train_student(project, **sources):
    paths = {key: project / sources.get(key, "a/checkpoint.npz") for key in DEPENDENCY_KEYS}
    return api.train(load_recipe(*(f"training.{key}={path}" for key, path in paths.items())), project / "out", SCENES)


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    (project / "a").mkdir()
    shutil.copy(STORED / "checkpoint-1.npz", project / "a/checkpoint.npz")
    write_other_checkpoint(project / "b")
    assert train_student(project).metrics
    return project


@pytest.fixture
def project(trained_project, tmp_path):
    """A moved copy of a project: `out` has `a` as its `start_from` and `teacher`, and `b` has other weights."""
    return shutil.copytree(trained_project, tmp_path / "project")


@pytest.mark.parametrize("has_digests", [True, False])
@pytest.mark.parametrize("key", DEPENDENCY_KEYS)
def test_another_dependency_of_the_same_file_name_is_rejected(key, has_digests, project):
    if not has_digests:
        write_release_metadata(project / "out/checkpoint.npz")
    with pytest.raises(InputError, match=rf"another recipe, which differs in training\.{key}"):
        train_student(project, **{key: "b/checkpoint.npz"})
    assert not train_student(project).metrics


def test_a_dependency_that_was_retrained_at_its_path_is_rejected(project):
    write_other_checkpoint(project / "a")
    with pytest.raises(InputError, match=r"differs in training\.start_from"):
        train_student(project)


def test_a_renamed_dependency_resumes(project):
    (project / "a").rename(project / "renamed")
    assert not train_student(project, start_from="renamed", teacher="renamed/checkpoint.npz").metrics


def test_a_deleted_start_from_resumes_only_under_its_name(project):
    (project / "a").rename(project / "teacher")
    assert not train_student(project, teacher="teacher").metrics
    with pytest.raises(InputError, match=r"differs in training\.start_from"):
        train_student(project, start_from="misspelt/checkpoint.npz", teacher="teacher")


def test_a_checkpoint_without_digests_resumes_when_its_recorded_paths_no_longer_exist(project):
    path = project / "out/checkpoint.npz"
    recipe = load_recipe(*(f"training.{key}={project / 'gone/checkpoint.npz'}" for key in DEPENDENCY_KEYS))
    write_release_metadata(path, recipe=recipe.model_dump(mode="json"))
    assert not train_student(project).metrics


class InterruptCallback(Callback):
    def on_train_batch_end(self, *_):
        raise InterruptedError


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_an_unfinished_training_does_not_export_as_trained(is_hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr("sfod_lava.training.trainer.SAVE_SECONDS", 0)
    recipe = api.load_recipe("hmn", SMALL_HYBRIDS["hmn"]) if is_hybrid else load_recipe("training.epochs=2")
    with pytest.raises(InterruptedError):
        api.train(recipe, tmp_path, None if is_hybrid else SCENES, callbacks=[InterruptCallback()])
    api.export(tmp_path, tmp_path / "unfinished.net")
    description = api.inspect(tmp_path / "unfinished.net")
    assert (description["trained"], description["stopped_at_step"]) == (False, 1)
    if not is_hybrid:
        api.train(recipe, tmp_path, SCENES)
        provenance = api.export(tmp_path, tmp_path / "finished.net").provenance
        assert (provenance.trained, provenance.stopped_at_step) == (True, None)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"step": 20, "scores": {10: {"map": 0}}}, True),
        ({"step": 10, "scores": {5: {"map": 0}}}, False),
        ({"step": 20}, True),
        ({"step": 13}, False),
        ({"step": 10, "best": {}}, False),
    ],
)
def test_a_checkpoint_without_total_steps_infers_whether_it_finished(changes, expected):
    checkpoint = Checkpoint.load_file(STORED / "checkpoint-1.npz")
    checkpoint.recipe = load_recipe("training={epochs=10,average=0.9}")
    vars(checkpoint).update({"scores": {}} | changes)
    assert checkpoint.export_network().provenance.trained == expected


def test_an_exported_network_keeps_the_protocol_of_its_recipe(tmp_path):
    checkpoint = Checkpoint.load_file(STORED / "checkpoint-1.npz")
    checkpoint.recipe = checkpoint.recipe.model_copy(update={"protocol": "all"})
    checkpoint.save_file(tmp_path / "checkpoint.npz")
    api.export(tmp_path, tmp_path / "a.net")
    expected = api.evaluate(tmp_path, SCENES)
    assert expected.protocol == "all"
    assert api.evaluate(tmp_path / "a.net", SCENES) == expected
    assert api.simulate(tmp_path / "a.net", SCENES, tmp_path / "out").counts.windows == expected.samples
    with pytest.raises(InputError, match="the rvt protocol"):  # the argument overrides the stored protocol
        api.evaluate(netx.load(tmp_path / "a.net"), SCENES, protocol="rvt")


def test_a_second_training_is_rejected_while_the_first_generates_scenes(small_recipe, tmp_path, monkeypatch):
    def start_second_training(*_, **__):
        monkeypatch.undo()
        api.train(small_recipe, tmp_path / "out")

    monkeypatch.setattr("sfod_lava.events.generated.generate_scene", start_second_training)
    with pytest.raises(InputError, match="another training is running"):
        api.train(small_recipe, tmp_path / "out")
