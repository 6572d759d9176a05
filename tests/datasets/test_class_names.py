"""Class lists, unnamed class ids, and names that differ from a network's."""

import logging
from collections import Counter

import pytest

from sfod_lava import api
from sfod_lava.api.training import create_event_job
from sfod_lava.datasets.class_lists import read_class_list, write_class_list
from sfod_lava.datasets.class_names import UNMATCHED, match_classes
from sfod_lava.datasets.samples import DataSet, ModelInterface, select_samples
from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.graph.network import Provenance
from tests.support.labelled_sets import GEN1, MPX, SMALL, write_pair

VGA = Size(640, 480)


@pytest.fixture(autouse=True)
def propagate_logs(monkeypatch):
    monkeypatch.setattr(logging.getLogger("sfod_lava"), "propagate", True)


def write_ids(directory, class_ids, sensor=GEN1):
    write_pair(directory, [(600_000, 10, 10, 90, 90, class_id) for class_id in class_ids], sensor=sensor)


def count_names(samples):
    return Counter(sample.class_names[class_id] for sample in samples for class_id in sample.label.classes)


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"{title}Cat # and lions\ndog\n"
            for title in ("", "# the ids\n", "Our set\n\n", "name\n", "By id:\n", "2\n", "Classes\n-------\n")
        ),
        "0 cat\n1 dog\n",
        "Animals\n1: dog\n0: cat\n",
        "cat,dog\n",
        '"cat"\r\n"dog"\r\n\r\n',
        "cat ;;\ndog;;\n",
    ],
)
def test_titles_comments_and_separators_in_a_class_list_do_not_shift_ids(text, tmp_path):
    write_ids(tmp_path / "test", [0, 1])
    (tmp_path / "classes.txt").write_text(text)
    assert DataSet(tmp_path).classes == ("cat", "dog")


@pytest.mark.parametrize(
    "names",
    [("price labels", "car"), ("name", "car"), ("1", "0"), ("1 euro", "2 euro"), ("20 kmh", "30 kmh"), ("a", "1 way")],
)
def test_every_line_is_a_class_if_the_ids_need_it(names, tmp_path):
    (tmp_path / "classes.txt").write_text("\n".join(names))
    assert read_class_list(tmp_path / "classes.txt", {0, 1}) == names


@pytest.mark.parametrize("title", ["GEN1 automotive", "Klassen", "class_id", "Class list"])
def test_unmarked_title_is_rejected_unless_the_network_classes_resolve_it(title, tmp_path):
    write_ids(tmp_path / "test", [0, 0, 1])
    (tmp_path / "classes.txt").write_text(f"{title}\ncar\npedestrian\n")
    samples = DataSet(tmp_path).list_samples("test", SMALL, ["pedestrian", "car"])
    assert count_names(samples) == {"car": 2, "pedestrian": 1}
    with pytest.raises(InputError, match="may be a title or a class"):
        DataSet(tmp_path).list_samples("test", SMALL, ["car"])
    assert title.lower() in api.inspect(tmp_path)["class_list_error"]


def test_unused_trailing_classes_do_not_shift_ids(tmp_path):
    path = tmp_path / "classes.txt"
    names = ("cat", "2 wheeler", "dog")
    path.write_text("\n".join(names))
    assert read_class_list(path, {0, 1}, expected=["cat"]) == names
    path.write_text("0 " + "\n".join(names))
    assert read_class_list(path, {0, 1}) == names
    write_class_list(path, names)
    assert read_class_list(path, {0}) == names
    path.write_text("1 cat\n2 dog\n")
    assert read_class_list(path, {1}, first_id=1) == ("cat", "dog")


def test_class_lists_apply_per_split_and_conflicting_lists_are_rejected(tmp_path):
    for split, text, class_id in (("train", "car\nperson\n", 0), ("test", "person\ncar\n", 1)):
        write_ids(tmp_path / split, [class_id])
        (tmp_path / split / "classes.txt").write_text(text)
    data = DataSet(tmp_path)
    for split in ("train", "test"):
        assert count_names(data.list_samples(split, SMALL, data.classes)) == {"car": 1}
    (tmp_path / "label_map_dictionary.json").write_text('{"0": "car", "1": "person"}')
    with pytest.raises(InputError, match=r"class id 0 is .*; remove one of the lists"):
        DataSet(tmp_path).list_samples("test", SMALL, ["car"])


@pytest.mark.parametrize(
    ("sensor", "name", "text"),
    [
        (VGA, "notes.txt", ""),
        (MPX, "notes.txt", ""),
        (VGA, "classes.txt", "cars\npedestrian\n"),
        (VGA, "label_map_dictionary.json", '{"0": "car ", "1": "Person"}'),
    ],
)
def test_all_labels_are_mapped_to_the_recipe_classes(sensor, name, text, small_recipe, tmp_path, caplog):
    write_ids(tmp_path / "data/test", [0, 0, 0, 1, 1], sensor)
    (tmp_path / "data" / name).write_text(text)
    recipe = api.load_recipe(api.load_recipe(small_recipe), ['model.classes=["car","pedestrian"]'])
    samples = create_event_job(recipe, tmp_path / "run", tmp_path / "data", "cpu").select_test_samples(tmp_path).samples
    assert count_names(samples) == {"car": 3, "pedestrian": 2}
    assert ("is read as the network's" in caplog.text) == bool(text)


def test_conflict_with_gen1_ids_is_rejected_for_a_recipe_and_remapped_for_a_network(tmp_path):
    write_ids(tmp_path / "test", [0, 0, 1])
    classes = ["person", "car"]
    with pytest.raises(InputError, match=r"classes\.txt"):
        DataSet(tmp_path).list_samples("test", SMALL, classes)
    assert count_names(select_samples(tmp_path, ModelInterface("detection", SMALL, classes)).samples) == {
        "car": 2,
        "person": 1,
    }


def test_unnamed_yolo_ids_are_scored_only_for_a_network_that_was_trained_on_them(tmp_path):
    write_ids(tmp_path / "test", [])
    (tmp_path / "test/a_bbox.npy").unlink()
    (tmp_path / "test/a.txt").write_text("0 .5 .5 .4 .4\n")
    network = ModelInterface("detection", SMALL, ["car"], Provenance(data="other"))
    with pytest.raises(InputError, match="does not name its class ids"):
        select_samples(tmp_path, network)
    trained = network._replace(provenance=Provenance(data=tmp_path.name))
    assert count_names(select_samples(tmp_path, trained).samples) == {"car": 1}


def test_dropped_classes_are_logged_and_a_misspelt_class_is_rejected(tmp_path, caplog):
    write_ids(tmp_path / "train", [0, 1, 1])
    (tmp_path / "classes.txt").write_text("car\ntruck\n")
    assert count_names(DataSet(tmp_path).list_samples("train", SMALL, ["car"])) == {"car": 1}
    assert "dropped: 2 truck" in caplog.text
    with pytest.raises(InputError, match="no class lorry, and the recipe has no class truck"):
        DataSet(tmp_path).list_samples("train", SMALL, ["car", "lorry"])


def test_exact_name_takes_precedence_over_a_plural():
    matches = match_classes(["glass", "glasses", "two_wheelers", "as"], ["Glass", "two-wheeler", "a"])
    assert matches == {"glass": 0, "glasses": UNMATCHED, "two_wheelers": 1, "as": UNMATCHED}
