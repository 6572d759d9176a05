"""The spiking reasoner against the symbolic executor, and the reading of CLEVRER's files."""

import json

import numpy as np
import pytest

from sfod_lava import api
from sfod_lava.errors import InputError
from sfod_lava.hybrid.physics import SlidingSurface
from sfod_lava.hybrid.reasoning.generated import write_videos
from sfod_lava.hybrid.reasoning.programs import compile_program
from sfod_lava.hybrid.reasoning.scene import QUESTION_TYPES, SceneEvent, SymbolicScene
from sfod_lava.hybrid.reasoning.symbolic import execute_program
from sfod_lava.hybrid.storage import create_seeded_hybrid

RED = "objects red filter_color unique"
BLUE = "objects blue filter_color unique"
GRAY = "objects gray filter_color unique"
RED_BLUE = f"{RED} filter_collision {BLUE} filter_collision unique"
BLUE_GRAY = f"{BLUE} filter_collision {GRAY} filter_collision unique"


@pytest.fixture(scope="module")
def model():
    return create_seeded_hybrid(api.load_recipe("hrn", ["scenes.test=45"]))


@pytest.fixture(scope="module")
def collision_chain():
    """A scene in which red enters and hits blue, which hits gray, which exits. A green cube is stationary."""
    attributes = [
        ("red", "metal", "sphere"),
        ("blue", "rubber", "cube"),
        ("gray", "metal", "cylinder"),
        ("green", "metal", "cube"),
    ]
    events = [
        SceneEvent("start", (), 0),
        SceneEvent("in", (0,), 2),
        SceneEvent("collision", (0, 1), 4),
        SceneEvent("collision", (1, 2), 6),
    ]
    frames = np.arange(10)[:, None]
    visible = (frames >= [2, 0, 0, 0]) & (frames < [10, 10, 8, 10])
    moving = visible & (frames >= [2, 5, 7, 10])
    events += [SceneEvent("out", (2,), 8), SceneEvent("end", (), 9)]
    return SymbolicScene(attributes, events, visible, moving, {(1, 3)}, [set(), {(0, 2)}, {(0, 1)}, {(0, 1), (1, 2)}])


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("objects metal filter_material count", "3"),
        ("objects null filter_stationary unique query_color", "green"),
        ("objects start get_frame filter_stationary count", "3"),
        ("objects end get_frame filter_moving cube filter_shape unique query_material", "rubber"),
        (f"events {BLUE} filter_collision second filter_order {BLUE} get_col_partner query_shape", "cylinder"),
        ("events objects filter_out last filter_order get_object query_color", "gray"),
        (f"events events {RED} filter_in unique filter_before objects filter_collision exist", "no"),
        (f"events events {RED} filter_in unique filter_after objects filter_collision count", "2"),
        (f"events {RED} filter_in unique events events {BLUE_GRAY} filter_ancestor belong_to", "yes"),
        (f"{GRAY} events events {RED_BLUE} filter_ancestor belong_to", "no"),
        (f"all_events {RED_BLUE} unseen_events belong_to negate", "yes"),
        (f"all_events {RED_BLUE} all_events {GRAY} get_counterfact belong_to", "yes"),
        (f"all_events {BLUE_GRAY} all_events {RED} get_counterfact belong_to", "no"),
    ],
)
def test_executor_and_reasoner_return_the_expected_result(model, collision_chain, program, expected):
    assert execute_program(program.split(), collision_chain) == expected
    assert model._build_batch(model.build_graph(), collision_chain, [program.split()]).predict_windows("reference") == [
        expected
    ]


def test_reasoner_agrees_with_the_executor_on_generated_questions(model):
    graph = model.build_graph()
    question_types = []
    distinct_results = set()
    for scene, questions in model.read_data(None, "val"):
        programs = [program for question in questions for program in question.programs]
        expected = [result for question in questions for result in question.expected_results]
        assert model._build_batch(graph, scene.derive_symbolic_scene(), programs).predict_windows("cpu") == expected
        question_types += [question.question_type for question in questions]
        distinct_results |= set(expected)
    assert len(question_types) >= 500
    assert set(question_types) == set(QUESTION_TYPES)
    assert len(distinct_results) >= 18


def test_reasoner_counts_no_objects_without_binding(model, collision_chain):
    batch = model._build_batch(model.build_graph(), collision_chain, [["objects", "count"]])
    assert batch.predict_windows("cpu") == ["4"]
    assert batch._replace(graph=model.build_graph()).predict_windows("cpu") == ["0"]


@pytest.mark.parametrize(
    ("program", "expected_message"),
    [
        ("objects pink filter_color count", "unknown token 'pink'"),
        ("objects cube filter_color count", "filter_color needs objects and color"),
        ("count", "count needs objects or events"),
        ("objects", "does not evaluate to exactly one"),
        ("events" + " second filter_order" * 90 + " count", "more than"),
        ("objects " * 300, "past the limit"),
    ],
)
def test_an_invalid_program_is_rejected_with_its_reason(model, program, expected_message):
    with pytest.raises(InputError, match=expected_message):
        compile_program(program.split(), model._layout, 128)


def test_a_head_on_collision_transfers_the_velocity():
    surface = SlidingSurface((5.0, 5.0), frame_seconds=0.1, friction=0.0, has_walls=False)
    motion = surface.simulate_discs([(-1, 0), (0, 0)], [(1, 0), (0, 0)], [0.22, 0.22], [0, 0], 70)
    assert motion.collisions.tolist() == [[6, 0, 1]]
    np.testing.assert_allclose(motion.velocities[7], [(0, 0), (1, 0)], atol=1e-12)
    assert motion.is_present[-1].tolist() == [True, False]


def test_written_files_match_the_generated_scenes_and_errors_name_the_file(model, tmp_path):
    directory = write_videos(tmp_path / "clevrer", {"train": 1, "test": 2})
    (directory / "nested").mkdir()
    path = (directory / "annotation_00002.json").rename(directory / "nested/annotation_00002.json")
    expected_videos = create_seeded_hybrid(api.load_recipe("hrn", ["scenes.test=2"])).read_data(None, "test")
    actual_videos = model.read_data(directory, "test")
    for (scene, questions), (expected_scene, expected_questions) in zip(actual_videos, expected_videos, strict=True):
        assert questions == expected_questions
        expected_collisions = expected_scene.derive_symbolic_scene().counterfactual_collisions
        assert scene.derive_symbolic_scene().counterfactual_collisions == expected_collisions
    annotation = json.loads(path.read_text())
    for text, expected_message in (
        ("{", "not JSON"),
        (json.dumps(annotation | {"collision": [{"object_ids": [0, 9], "frame_id": 1}]}), "two different objects"),
        (json.dumps(annotation | {"motion_trajectory": annotation["motion_trajectory"][1:]}), "every frame"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=f"{path.name}.*{expected_message}"):
            model.read_data(directory, "test")
