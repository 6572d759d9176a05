"""The simulated camera, and training, converting and scoring with it."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sfod_lava import api
from sfod_lava.datasets.images import ImageDataSet
from sfod_lava.datasets.protocols import PROTOCOLS
from sfod_lava.datasets.samples import DataSet
from sfod_lava.datasets.settings import ImageSettings
from sfod_lava.datasets.simulated import make_samples
from sfod_lava.distributed import DistributedContext
from sfod_lava.errors import InputError
from sfod_lava.evaluation.metrics import compute_average_precision
from sfod_lava.events.boxes import IGNORE, IGNORE_CLASS_BASE, PADDING, Boxes
from sfod_lava.events.formats.dat import write_dat
from sfod_lava.models.untrained import create_untrained_model
from sfod_lava.training import cached_batches
from sfod_lava.training.camera.boxes import apply_occlusion, crop_labels, truncate_label_rows
from sfod_lava.training.camera.compositing import LabelledEvents
from sfod_lava.training.camera.cutouts import insert_cutouts
from sfod_lava.training.camera.sampling import ParameterSampler
from sfod_lava.training.camera.sensor import SensorModel, expand_bitmasks
from sfod_lava.training.camera.view import draw_view
from sfod_lava.training.checkpoint import Checkpoint
from sfod_lava.training.image_batches import ImageBatches, simulate_fixed_windows
from tests.support.image_sets import CLASSES, OBJECTS, VIDEO_SHIFT, write_mot, write_voc
from tests.support.recordings import generate_events

CPU = torch.device("cpu")
RECIPE_OVERRIDES = ["images.aliases.pedestrian=person", "model.classes=['car','person']"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    write_voc(root / "photos", {"train": 4, "val": 2, "test": 2}, difficult=["person"])
    write_voc(root / "empty", {"train": 1, "test": 1}, objects=())
    write_mot(root / "video", {"train": 3, "test": 3}, VIDEO_SHIFT)
    size = api.Size(40, 30)
    for name in ("car", "background"):
        (root / "cutouts/train" / name).mkdir(parents=True)
        write_dat(root / f"cutouts/train/{name}/0.dat", generate_events(9000, 0, sensor=size), size)
    return root


@pytest.fixture
def load_recipe(small_recipe):
    return lambda *changes: api.load_recipe(small_recipe, [*RECIPE_OVERRIDES, *changes])


def create_batches(root, recipe, device=CPU, world=None):
    return ImageBatches(ImageDataSet.find_dataset(root, recipe.images), recipe, device, world)


def prepare_batch(batches, step):
    torch.manual_seed(step)
    return batches.prepare_batch(*batches[step])


def train_weights(recipe, output_directory, data_directory):
    return Checkpoint.load_file(api.train(recipe, output_directory, data_directory).checkpoint).model.state_dict()


def test_a_moving_edge_gives_one_polarity_in_time_order():
    pixels = torch.full((1, 1, 4, 32), 250, dtype=torch.uint8)
    pixels[..., 16:] = 5
    grid = torch.nn.functional.affine_grid(torch.eye(2, 3)[None], pixels.shape, False).permute(0, 3, 1, 2)
    motion = torch.tensor([8 * 2 / 32, 0])[None, :, None, None].expand_as(grid)  # 8 pixels to the right
    torch.manual_seed(0)
    sensor = SensorModel(ParameterSampler(1, CPU), ImageSettings(), 8, augment=False)
    events = expand_bitmasks(sensor.detect_changes(pixels, grid, motion), 8)[0]
    bins, polarities, _, columns = events.nonzero().T
    assert len(bins) > 10
    assert polarities.tolist() == [1] * len(bins)
    assert columns.tolist() == (8 + bins).tolist()


@pytest.mark.parametrize("encoder", ["{steps=4}", "{width=90,height=70,steps=5}", "{steps=8,micro_bins=4}"])
def test_events_lie_in_the_labelled_boxes(tmp_path, load_recipe, encoder):
    """The background has no texture, so only the objects can cause events."""
    slow_motion = "images={noise=[1e-9,1e-9],camera_speed=[0.7,1.5],object_speed=[0.5,1.5]}"
    recipe = load_recipe(f"model.encoder={encoder}", slow_motion, "training.batch_size=24")
    spikes, labels, _ = prepare_batch(create_batches(write_voc(tmp_path, {"train": 2}), recipe), 0)
    assert spikes.shape == (24, *recipe.model.encoder.shape, recipe.model.encoder.steps)
    assert spikes.dtype == torch.uint8
    assert spikes.unique().tolist() == [0, 1]
    counts = spikes.sum((1, 4))
    is_labelled = torch.zeros_like(counts, dtype=torch.bool)
    for mask, rows in zip(is_labelled, labels, strict=True):
        for left, top, right, bottom, _ in rows[rows[:, 4] != PADDING].round().long().tolist():
            mask[top:bottom, left:right] = True
    assert is_labelled.float().mean() < 0.6
    assert counts[is_labelled].sum() > 0.9 * counts.sum()
    assert {0, 1} <= set(labels[..., 4].flatten().tolist())


def test_a_batch_depends_only_on_its_step(sources, load_recipe):
    batches = create_batches(sources, load_recipe())
    first_batch = prepare_batch(batches, 1)
    assert not torch.equal(first_batch.spikes, prepare_batch(batches, 2).spikes)
    torch.testing.assert_close(prepare_batch(create_batches(sources, load_recipe()), 1), first_batch, rtol=0, atol=0)


def test_simulating_in_a_loader_process_gives_the_same_weights(sources, load_recipe, tmp_path):
    expected, actual = (
        train_weights(load_recipe(f"training.loader_processes={count}"), tmp_path / str(count), sources)
        for count in (0, 1)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_focused_view_shows_a_small_object_that_a_random_view_often_misses():
    torch.manual_seed(0)
    sampler = ParameterSampler(200, CPU)
    image_size = torch.tensor([400.0, 200]).expand(200, 2)
    input_size = torch.tensor([128.0, 96])
    labels = torch.tensor([[0.8, 0.6, 0.85, 0.8, 0], [0, 0, 1, 1, IGNORE]]).expand(200, 2, 5)
    visible_fractions = []
    for focus in (0, 1):
        view = draw_view(image_size, labels, input_size, ImageSettings(focus=focus), sampler)
        boxes = view.mirror_randomly(input_size, sampler).map_boxes(labels[..., :4] * image_size.repeat(1, 2)[:, None])
        is_inside = (boxes[:, 0, :2] >= -0.01) & (boxes[:, 0, 2:] <= input_size + 0.01)
        visible_fractions.append(is_inside.all(1).float().mean())
    assert visible_fractions[0] < 0.5
    assert visible_fractions[1] == 1
    assert (boxes[:, 0, 3] - boxes[:, 0, 1]).min() >= 0.3 * 96 - 0.01


def test_cached_windows_hold_the_teachers_maps_and_each_pass_uses_all_of_them(sources, load_recipe, monkeypatch):
    monkeypatch.setattr(cached_batches, "CHUNK_SIZE", 6)
    recipe = load_recipe("images.cached_windows=12", "training.batch_size=4")
    teacher = create_untrained_model(load_recipe("model.neurons=relu").model).eval()
    batches = cached_batches.CachedBatches(create_batches(sources, recipe), recipe, teacher, False)
    batch = prepare_batch(batches, 1)
    assert all(level.any() for level in batch.teacher_maps)
    torch.testing.assert_close(batch.teacher_maps, teacher.extract_features(batch.spikes)[0], rtol=2e-3, atol=1e-4)
    first_pass, second_pass = (
        [window.numpy().tobytes() for step in steps for window in batches[step][0]] for steps in ((0, 1, 2), (3, 4, 5))
    )
    assert len(set(first_pass)) == 12
    assert first_pass != second_pass
    assert set(first_pass) == set(second_pass)


def test_truncated_cached_windows_are_simulated_again(sources, load_recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("SFOD_LAVA_CACHE", str(tmp_path))
    recipe = load_recipe("images.cached_windows=4")
    source = create_batches(sources, recipe)
    other_entries = set(tmp_path.glob("*/*"))
    expected = cached_batches.CachedBatches(source, recipe, None, False)[0]
    (entry,) = set(tmp_path.glob("*/*")) - other_entries
    entry.write_bytes(entry.read_bytes()[:1000])
    torch.testing.assert_close(cached_batches.CachedBatches(source, recipe, None, False)[0], expected, rtol=0, atol=0)


def test_cached_windows_are_not_shared_by_images_that_differ_only_in_their_pixels(load_recipe, tmp_path):
    recipe = load_recipe("images.cached_windows=4")
    (path,) = [*write_voc(tmp_path, {"train": 1}).rglob("*.jpg"), *tmp_path.rglob("*.png")]
    first = cached_batches.CachedBatches(create_batches(tmp_path, recipe), recipe, None, False)[0]
    ImageOps.invert(Image.open(path)).save(path)
    second = cached_batches.CachedBatches(create_batches(tmp_path, recipe), recipe, None, False)[0]
    assert not torch.equal(first[0], second[0])


def test_data_digest_covers_cutouts_in_a_linked_directory(sources, tmp_path):
    write_voc(tmp_path / "data/photos", {"train": 1})
    shutil.copytree(sources / "cutouts/train", tmp_path / "original")
    (tmp_path / "data/cutouts").mkdir()
    (tmp_path / "data/cutouts/train").symlink_to(tmp_path / "original")
    dataset = ImageDataSet.find_dataset(tmp_path / "data", ImageSettings())
    digest = dataset.compute_digest("train")
    shutil.copy(tmp_path / "original/car/0.dat", tmp_path / "original/car/1.dat")
    assert dataset.compute_digest("train") != digest


def test_validation_windows_do_not_depend_on_the_training_zoom(sources, load_recipe):
    windows = []
    for recipe in (load_recipe("images.zoom=[1,1]"), load_recipe("images.zoom=[1,3]")):
        dataset = ImageDataSet.find_dataset(sources, recipe.images)
        windows.append(next(simulate_fixed_windows(dataset, dataset.get_images("val"), recipe, CPU)).bitmasks)
    assert windows[0].any()
    np.testing.assert_array_equal(*windows)


def test_cached_windows_are_shared_only_by_trainings_with_the_same_teacher(sources, load_recipe, tmp_path, monkeypatch):
    teachers = [
        api.train(load_recipe("model.neurons=relu", f"seed={seed}"), tmp_path / f"teacher-{seed}", sources).checkpoint
        for seed in (1, 2)
    ]

    def train_student(name, teacher):
        changes = ("images.cached_windows=8", f"training.teacher={teacher}", "training.feature_distillation=1")
        return train_weights(load_recipe(*changes), tmp_path / name, sources)

    expected = train_student("first", teachers[0])
    monkeypatch.setattr(cached_batches.CachedBatches, "_write_chunk", lambda *_: 1 / 0)
    torch.testing.assert_close(train_student("second", teachers[0]), expected, rtol=0, atol=0)
    with pytest.raises(ZeroDivisionError):
        train_student("third", teachers[1])


def test_images_are_drawn_by_weight_and_sharded_among_processes(sources, load_recipe):
    recipe = load_recipe("images.weights={video=5}", "training.batch_size=4000")
    device = torch.device("meta")  # on which a batch is only indices
    (indices,) = create_batches(sources, recipe, device)[0]
    assert (indices >= 5).float().mean() == pytest.approx(15 / 20, abs=0.03)
    assert torch.equal(create_batches(sources, recipe, device, DistributedContext(1, 2))[0][0], indices[1::2])


def test_preparing_a_batch_uses_no_host_tensor(sources, load_recipe):
    """A CUDA graph needs this. The meta device has no values, so reading one raises an error."""
    devices = set()

    class DeviceRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            devices.update(leaf.device.type for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf))
            return result

    batches = create_batches(sources, load_recipe(), torch.device("meta"))
    indices = batches[0][0].to("meta")
    with DeviceRecorder():
        batches.prepare_batch(indices)
    assert devices == {"meta"}


def test_cutouts_are_pasted_with_their_class(sources, load_recipe, monkeypatch):
    monkeypatch.setattr("sfod_lava.training.camera.cutouts.CONTEXT_PROBABILITY", 0)
    changes = ("images.weights={photos=0,video=0}", "images.noise=[1e-9,1e-9]", "images.cutouts=1", "protocol=all")
    spikes, labels, _ = prepare_batch(create_batches(sources, load_recipe(*changes, "training.batch_size=32")), 0)
    cars = (labels[..., 4] == 0).nonzero().tolist()
    assert 4 < len(cars) < 28
    for index, row in cars:
        left, top, right, bottom = labels[index, row, :4].round().long().tolist()
        assert spikes[index, :, top:bottom, left:right].sum() > 0.6 * spikes[index].sum()


def test_override_sets_the_weight_of_a_source_with_a_hyphen(load_recipe):
    assert load_recipe("images.weights.voc-cars=4").images.weights["voc-cars"] == 4


def paste_uniform_cutouts(background_indices):
    """Bit 0 marks the window's events, bit 1 the object's, and bit 2 those of the background cut-out."""
    torch.manual_seed(0)
    windows = LabelledEvents(torch.ones(32, 2, 128, 128, dtype=torch.uint8), torch.zeros(32, 0, 5))
    bitmasks = torch.tensor([2, 4], dtype=torch.uint8)[:, None, None, None].expand(2, 2, 40, 40)
    indices = torch.tensor(background_indices, dtype=torch.int64)
    cutouts = (bitmasks, torch.full((2, 2), 40.0), torch.tensor([0.0, PADDING]), indices, torch.tensor([1.0]))
    pasted = insert_cutouts(windows, cutouts, 1, torch.tensor([128.0, 128.0]), ParameterSampler(32, CPU))
    objects = [(events[0], labels) for events, labels in zip(*pasted, strict=True) if labels[0, 4] == 0]
    assert len(objects) > 8
    return objects


def crop_box(events, box):
    left, top, right, bottom = box[:4].round().long().tolist()
    return events[top:bottom, left:right]


def test_cutout_is_blended_at_its_edge():
    for events, labels in paste_uniform_cutouts([]):
        inside = crop_box(events, labels[0])
        assert (inside[5:-5, 5:-5] & 2).all()
        assert (events & 2).sum() == (inside & 2).sum()
        assert len(inside[0].unique()) > 1
        assert (events == 1).float().mean() > 0.6


def test_background_around_a_cutout_ignores_the_absent_classes():
    has_context = []
    for events, labels in paste_uniform_cutouts([1]):
        has_context.append(bool((events & 4).any()))
        assert labels[1, 4] == (IGNORE_CLASS_BASE - 1 if has_context[-1] else PADDING)
    assert any(has_context)
    assert not all(has_context)


def test_cutout_count_can_exceed_one(sources, load_recipe):
    changes = ("images.weights={photos=0,video=0}", "images.cutouts=3.5", "protocol=all", "training.batch_size=32")
    labels = prepare_batch(create_batches(sources, load_recipe(*changes)), 0).labels
    assert 2 <= (labels[..., 4] == 0).sum(1).max() <= 4


def test_cropping_and_occlusion_shrink_ignore_and_remove_boxes():
    labels = torch.tensor([[[10, 10, 30, 30, 0], [44, 10, 74, 30, 1], [60, 10, 80, 30, 1.0]]])
    cropped = crop_labels(labels, torch.tensor([[0, 0, 50, 50.0]]))[0]
    assert cropped[:2].tolist() == [[10, 10, 30, 30, 0], [44, 10, 50, 30, IGNORE_CLASS_BASE - 1]]
    assert cropped[2, 4] == PADDING
    occluded = apply_occlusion(labels, torch.tensor([[25, 0, 75, 50.0]]))[0]
    assert occluded[0].tolist() == [10, 10, 25, 30, 0]
    assert occluded[1, 4] == PADDING
    assert occluded[2].tolist() == [75, 10, 80, 30, IGNORE_CLASS_BASE - 1]


def test_boxes_beyond_the_row_limit_become_one_ignore_region():
    rows = [[0, 0, 99, 99, PADDING], [1, 1, 3, 3, 0], [0, 0, 9, 9, 1], [6, 5, 7, 8, 0]]
    assert truncate_label_rows(torch.tensor([rows]).float(), 2)[0].tolist() == [[0, 0, 9, 9, 1], [1, 1, 7, 8, IGNORE]]


def test_a_detection_in_an_ignore_region_of_its_class_is_not_a_false_positive():
    def make_boxes(corners, classes, scores=None):
        return Boxes(np.array(corners, float), np.array(classes), np.array(scores or [1.0] * len(classes)))

    objects = [[0, 0, 10, 10]] * 2
    detections = make_boxes([[50, 50, 60, 60]] * 2 + objects, [0, 1, 0, 1], [0.9, 0.9, 0.5, 0.5])
    regions = make_boxes([[40, 40, 90, 90]], [1])
    scores = compute_average_precision([make_boxes(objects, [0, 1])], [detections], [regions], CLASSES)
    assert scores == pytest.approx({"map": 0.75, "map50": 0.75, "ap50_car": 0.5, "ap50_person": 1})


def test_converted_recordings_read_back_as_the_simulated_windows(sources, load_recipe, tmp_path):
    recipe = load_recipe("seed=3")
    encoder = recipe.model.encoder
    assert api.convert(recipe, sources, tmp_path).windows == {"train": 8, "val": 2, "test": 6}
    dataset = ImageDataSet.find_dataset(sources, recipe.images)
    windows = list(simulate_fixed_windows(dataset, dataset.get_images("test"), recipe, CPU, seed=3))
    expected_samples = make_samples(windows, encoder, CLASSES, PROTOCOLS["all"])
    actual_samples = DataSet(tmp_path).list_samples("test", encoder, CLASSES)
    for expected, actual in zip(expected_samples, actual_samples, strict=True):
        assert expected.encode_cube().any()
        np.testing.assert_array_equal(actual.encode_cube(), expected.encode_cube())
        np.testing.assert_allclose(actual.label.corners, expected.label.corners, atol=1e-3)
    np.testing.assert_allclose(actual_samples[1].label.corners, [np.multiply(OBJECTS[0][1], 0.8)], atol=1e-3)
    np.testing.assert_allclose(actual_samples[1].ignore_regions.corners, [np.multiply(OBJECTS[1][1], 0.8)], atol=1e-3)
    assert actual_samples[1].ignore_regions.classes.tolist() == [1]
    assert api.inspect(tmp_path)["unused_files"] == 0
    with pytest.raises(InputError, match="not empty"):
        api.convert(recipe, sources, tmp_path)


def test_run_trains_validates_and_scores_on_images(sources, load_recipe, tmp_path):
    recipe = load_recipe("training.average=0.9", "training.keep=best")
    trained = api.train(recipe, tmp_path, sources)
    assert trained.steps == 4
    assert list(trained.validation[2]) == ["map", "map50", "ap50_car"]
    result = api.run(recipe, out=tmp_path, data=sources)
    assert result.evaluation.samples == 6
    assert result.verification.passed
    assert "ap50_person" in result.evaluation.scores


def test_validation_without_a_countable_box_is_rejected_before_training(tmp_path, load_recipe):
    write_voc(tmp_path / "data", {"train": 1, "val": 1}, [("car", (0, 0, 8, 8))])
    with pytest.raises(InputError, match="no validation box"):
        api.train(load_recipe(), tmp_path / "out", tmp_path / "data")
