"""Every recipe trains, and each training option has its documented effect."""

import copy

import numpy as np
import pytest
import torch

from sfod_lava import api
from sfod_lava.api.exporting import load_model
from sfod_lava.errors import InputError
from sfod_lava.events import Events, Size
from sfod_lava.events.boxes import Boxes
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.graph.network import Encoder
from sfod_lava.inference.head_levels import apply_level
from sfod_lava.training import losses, trainer
from sfod_lava.training.augmentation import apply_resampling, draw_resampling, drop_events
from sfod_lava.training.batches import RecordingBatches
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.recipe import TrainingSettings, load_recipe

SMALL_MODEL = ["model.growth=4", "model.dense_layers=[1, 1]", "model.encoder={width=16, height=16}"]
SHORT_SCHEDULE = ["training.epochs=15", "training.batch_size=8", "training.learning_rate=2e-2"]


@pytest.fixture(scope="module")
def bar_dataset(tmp_path_factory):
    rng = np.random.default_rng(0)
    data = tmp_path_factory.mktemp("bar_dataset")
    for split, count in (("train", 16), ("test", 8)):
        for name, bar_size in (("tall", (3, 12)), ("wide", (12, 3))):
            directory = data / split / name
            directory.mkdir(parents=True)
            for index in range(count):
                t = np.sort(rng.integers(0, 100_000, 900))
                x, y = (rng.integers(0, 4, 2) + rng.integers(0, bar_size, (900, 2))).T
                write_dat(directory / f"{index}.dat", Events.from_arrays(t, x, y, t % 2), Size(16, 16))
    return data


def train_classifier(output_directory, data, *changes, recipe="ncars-paper"):
    return api.train(load_recipe(recipe, [*SMALL_MODEL, *SHORT_SCHEDULE, *changes]), output_directory, data).checkpoint


@pytest.fixture(scope="module")
def baseline_checkpoint(bar_dataset, tmp_path_factory):
    return train_classifier(tmp_path_factory.mktemp("baseline_checkpoint"), bar_dataset)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        *((name, []) for name in ("ncars-count-mse", "ncars-rate-ce", "ncars-count-ce", "ncars-membrane")),
        ("ncars-paper", ["training.optimizer=Muon", "training.learning_rate=5e-3", "training.average=0.9"]),
        ("ncars-paper", ["model.encoder.steps=4", "training.accumulate=2", "training.batch_size=4"]),
    ],
)
def test_a_classifier_learns_and_its_export_gives_the_same_predictions(recipe, changes, bar_dataset, tmp_path):
    checkpoint = train_classifier(tmp_path, bar_dataset, *changes, recipe=recipe)
    network = api.export(checkpoint, tmp_path / "a.net")
    assert api.evaluate(tmp_path / "a.net", bar_dataset).scores["accuracy"] > 0.9
    assert api.verify(tmp_path / "a.net", bar_dataset, checkpoint, backends=()).passed
    assert network.graph.cycle == (4 if network.encoder.steps == 4 else 8)


@pytest.mark.parametrize("neurons", ["float", "relu"])
def test_a_model_without_integers_learns_and_teaches_but_is_not_exported(neurons, bar_dataset, tmp_path):
    teacher = train_classifier(tmp_path / "teacher", bar_dataset, f"model.neurons={neurons}")
    assert api.evaluate(teacher, bar_dataset).scores["accuracy"] > 0.9
    with pytest.raises(InputError, match="no integers"):
        api.export(teacher, tmp_path / "a.net")
    # With the training labels swapped, only the teacher provides the correct classes.
    swapped = tmp_path / "swapped/train"
    swapped.mkdir(parents=True)
    for name, other in (("tall", "wide"), ("wide", "tall")):
        (swapped / name).symlink_to(bar_dataset / "train" / other)
    student = train_classifier(
        tmp_path / "student", swapped.parent, f"training.teacher={teacher}", "training.distillation=1"
    )
    assert api.evaluate(student, bar_dataset).scores["accuracy"] > 0.9


def test_float_neurons_approximate_loihi_neurons(baseline_checkpoint):
    model, _ = load_model(baseline_checkpoint)
    float_model = copy.deepcopy(model)
    windows = np.random.default_rng(0).random((4, 5, 4, 16, 16)) < 0.2
    float_model.circuit.get_block("backbone.stem").neurons = "float"
    expected = model.record_spikes(windows)["backbone.stem"]
    actual = float_model.record_spikes(windows)["backbone.stem"]
    assert 0 < np.count_nonzero(actual != expected) < 0.05 * np.count_nonzero(expected)


def test_the_operations_penalty_reduces_accumulates(baseline_checkpoint, bar_dataset, tmp_path):
    sparse = train_classifier(tmp_path, bar_dataset, "training.operations_penalty=5")
    baseline = api.evaluate(baseline_checkpoint, bar_dataset)
    assert api.evaluate(sparse, bar_dataset).accumulates < 0.7 * baseline.accumulates


def test_there_is_no_penalty_below_its_target(baseline_checkpoint, bar_dataset, tmp_path):
    unpenalised = train_classifier(tmp_path, bar_dataset, "training={operations_penalty=5, operations_target=1}")
    baseline = api.evaluate(baseline_checkpoint, bar_dataset)
    assert api.evaluate(unpenalised, bar_dataset).accumulates == baseline.accumulates


def test_a_training_with_every_option_resumes_to_the_same_weights(
    baseline_checkpoint, bar_dataset, tmp_path, monkeypatch
):
    options = "epochs=3, optimizer='muon', average=0.9, accumulate=2, holdout=0.25, keep='best', zoom=0.2, drop=0.3"
    changes = [f"training={{{options}, reverse=true, teacher='{baseline_checkpoint}'}}"]
    get_batch = RecordingBatches.__getitem__
    uninterrupted = Checkpoint.load_file(
        train_classifier(tmp_path / "uninterrupted", bar_dataset, *changes), use_best=True
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "SAVE_SECONDS", 0)
        patch.setattr(
            RecordingBatches, "__getitem__", lambda batches, step: 1 / 0 if step == 9 else get_batch(batches, step)
        )
        train_classifier(tmp_path / "resumed", bar_dataset, *changes)
    assert 0 < Checkpoint.load_file(tmp_path / "resumed/checkpoint.npz").step < uninterrupted.step
    next((tmp_path / "resumed/cache").glob("*/*")).write_bytes(b"")
    resumed = Checkpoint.load_file(train_classifier(tmp_path / "resumed", bar_dataset, *changes), use_best=True)
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)
    assert resumed.scores == uninterrupted.scores
    assert list(resumed.scores) == [1, 2, 3]


def test_a_named_recipe_is_trained_first_unless_its_backbone_differs(bar_dataset, tmp_path):
    (tmp_path / "first.toml").write_text("\n".join(['base = "ncars-paper"', *SMALL_MODEL, "training.epochs = 1"]))
    changes = [f"training.start_from={tmp_path / 'first.toml'}", "training.epochs=1"]
    with pytest.raises(InputError, match="another backbone"):
        train_classifier(tmp_path / "run", bar_dataset, *changes, "model.growth=6")
    assert not (tmp_path / "run/first").exists()
    train_classifier(tmp_path / "run", bar_dataset, *changes)
    assert (tmp_path / "run/first/checkpoint.npz").is_file()


def test_keep_best_stores_the_weights_of_the_best_epoch(bar_dataset, tmp_path, monkeypatch):
    scores = iter([0.5, 0.9, 0.7])
    validated_weights = []
    monkeypatch.setattr("sfod_lava.training.module.score_predictions", lambda *_: {"accuracy": next(scores)})
    monkeypatch.setattr(
        "sfod_lava.training.module.predict_samples",
        lambda model, *_: validated_weights.append(copy.deepcopy(model.state_dict())),
    )
    checkpoint = Checkpoint.load_file(
        train_classifier(tmp_path, bar_dataset, "training={epochs=3, holdout=0.25, keep='best'}"), use_best=True
    )
    torch.testing.assert_close(checkpoint.model.state_dict(), validated_weights[1], rtol=0, atol=0)


def test_a_classifiers_backbone_is_transferred_to_a_detector(
    small_recipe, baseline_checkpoint, bar_dataset, scenes, tmp_path
):
    detector_backbone = [
        "model={growth=2, dense_layers=[1, 1, 1, 1], encoder={width=32, height=32}}",
        "training.epochs=1",
    ]
    source = train_classifier(tmp_path / "source", bar_dataset, *detector_backbone)

    def train_detector(start):
        changes = [f"training.start_from={start}", "training.learning_rate=1e-9"]
        return api.train(
            load_recipe(small_recipe, changes), tmp_path / start.parent.name / "detector", scenes
        ).checkpoint

    actual = dict(load_model(train_detector(source))[0].named_parameters())
    expected = dict(load_model(source)[0].named_parameters())
    backbone = [name for name in expected if "backbone" in name]
    assert len(backbone) > 40
    assert all(torch.allclose(actual[name], expected[name], atol=1e-6) for name in backbone)
    with pytest.raises(InputError, match="another backbone"):
        train_detector(baseline_checkpoint)


@pytest.mark.parametrize("decoding", ["count", "membrane"])
def test_an_exported_head_gives_the_same_outputs_as_its_model(decoding, small_recipe, finished_run, scenes, tmp_path):
    changes = [f"model.decoding={decoding}", f"training.teacher={finished_run.network.parent}"]
    model, network = load_model(api.train(load_recipe(small_recipe, changes), tmp_path, scenes).checkpoint)
    rates = torch.rand(2, 8, 5, 5)
    actual = torch.from_numpy(apply_level(network.head_levels[0], rates.numpy()))
    torch.testing.assert_close(actual, model.predictors[0](rates), atol=1e-3, rtol=1e-4)


def test_the_imitation_gradient_moves_the_student_towards_the_teacher():
    teacher_outputs = (torch.tensor([[[3.0], [-5.0]]]), torch.ones(1, 2, 4))
    student_outputs = [torch.zeros_like(output, requires_grad=True) for output in teacher_outputs]
    losses.compute_ssd_imitation_loss(*student_outputs, *teacher_outputs).backward()
    assert student_outputs[0].grad.sign().flatten().tolist() == [-1, 1]
    assert student_outputs[1].grad.sign()[0, :, 0].tolist() == [-1, 0]
    assert losses.compute_ssd_imitation_loss(*teacher_outputs, *teacher_outputs) == 0


def augment_window(cube, boxes, training, rng):
    steps, channels, height, width = cube.shape
    encoder = Encoder(width=width, height=height, steps=steps, micro_bins=channels // 2)
    resampling, boxes = draw_resampling(encoder, boxes, training, rng)
    cube = cube.copy()
    if training.drop:
        drop_events(cube, training.drop, rng)
    tables = (torch.from_numpy(np.stack([table])) for table in resampling)
    windows = apply_resampling(torch.from_numpy(cube).reshape(1, -1, height, width), *tables)
    return windows.numpy().reshape(cube.shape), boxes


def test_zoom_transforms_boxes_and_event_drop_adds_no_events():
    cube = np.zeros((5, 4, 60, 80), np.uint8)
    cube[..., 20:40, 30:54] = 1
    boxes = Boxes(np.array([[30, 20, 54, 40]], "f4"), np.zeros(1, int), np.ones(1))
    widths = set()
    retained_fractions = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        settings = {"epochs": 1, "batch_size": 1, "learning_rate": 1}
        zoomed, zoomed_boxes = augment_window(cube, boxes, TrainingSettings(**settings, zoom=0.5, shift=5), rng)
        y, x = np.nonzero(zoomed.any((0, 1)))
        np.testing.assert_allclose(zoomed_boxes.corners[0], [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=0.51)
        dropped, _ = augment_window(cube, None, TrainingSettings(**settings, flip=False, drop=0.5), rng)
        widths.add(np.ptp(x))
        retained_fractions.append(dropped.sum() / cube.sum())
        assert (dropped <= cube).all()
    assert len(widths) > 8
    assert min(retained_fractions) < 0.8
    assert max(retained_fractions) == 1


def test_a_recipe_inherits_from_its_base_and_resolves_paths_relative_to_its_file(tmp_path):
    (tmp_path / "a.toml").write_text('base = "NCARS-paper"\n[training]\nteacher = "big"\n')
    (tmp_path / "b.toml").write_text('base = "a.toml"\ntraining.epochs = 2\n')
    training = load_recipe(tmp_path / "b.toml", ["training.loss=Cross-Entropy"]).training
    assert (training.epochs, training.batch_size, training.loss) == (2, 64, "cross-entropy")
    assert training.teacher == str(tmp_path / "big")
    (tmp_path / "a.toml").write_text('base = "b.toml"')
    with pytest.raises(InputError, match="its own base"):
        load_recipe(tmp_path / "b.toml")
