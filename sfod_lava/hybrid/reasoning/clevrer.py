"""Read CLEVRER's annotation and question files (Yi et al., ICLR 2020)."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from sfod_lava.datasets.annotations import parse_split
from sfod_lava.errors import InputError
from sfod_lava.files import CaseInsensitive, validate_settings
from sfod_lava.hybrid.physics import Motion
from sfod_lava.hybrid.reasoning.dynamics import Scene
from sfod_lava.hybrid.reasoning.scene import ATTRIBUTES, QUESTION_TYPES, Question

QUESTION_FILES = {"train": ("train.json",), "test": ("validation.json", "val.json", "test.json")}
COLORS, MATERIALS, SHAPES = ATTRIBUTES.values()
Vector = Annotated[list[float], Field(min_length=2)]


class _Record(BaseModel):
    """Base class of the JSON schemas. Their field names are CLEVRER's keys."""

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)


class _Object(_Record):
    object_id: int
    color: Annotated[Literal[COLORS], CaseInsensitive]  # type: ignore[valid-type]
    material: Annotated[Literal[MATERIALS], CaseInsensitive]  # type: ignore[valid-type]
    shape: Annotated[Literal[SHAPES], CaseInsensitive]  # type: ignore[valid-type]


class _State(_Record):
    object_id: int
    location: Vector
    velocity: Vector
    inside_camera_view: bool


class _Frame(_Record):
    frame_id: int
    objects: list[_State]


class _Collision(_Record):
    object_ids: tuple[int, int]
    frame_id: NonNegativeInt


class _Annotation(_Record):
    object_property: Annotated[list[_Object], Field(min_length=2)]
    motion_trajectory: Annotated[list[_Frame], Field(min_length=2)]
    collision: list[_Collision]


class _Choice(_Record):
    program: list[str]
    answer: Annotated[Literal["correct", "wrong"], CaseInsensitive]


class _Question(_Record):
    question_type: Annotated[Literal[QUESTION_TYPES], CaseInsensitive]  # type: ignore[valid-type]
    program: list[str]
    answer: Annotated[str | None, CaseInsensitive] = None
    choices: list[_Choice] = Field(default_factory=list)


class _Video(_Record):
    scene_index: NonNegativeInt
    questions: list[_Question]


def parse_scene(values: object, origin: object) -> Scene:
    """Return the scene in `values`, the JSON of an annotation file. `origin` names it in error messages."""
    annotation = validate_settings(_Annotation, values, origin)
    object_ids = [scene_object.object_id for scene_object in annotation.object_property]
    frames = sorted(annotation.motion_trajectory, key=lambda frame: frame.frame_id)
    frame_states = [{state.object_id: state for state in frame.objects} for frame in frames]
    has_all_frames = [frame.frame_id for frame in frames] == list(range(len(frames)))
    has_all_objects = all(sorted(states) == sorted(object_ids) for states in frame_states)
    if not (has_all_frames and has_all_objects):
        raise InputError(
            f"{origin}: motion_trajectory must list every frame from 0, each with every object once; correct it"
        )
    collisions = set()
    for collision in annotation.collision:
        if collision.frame_id >= len(frames):
            continue
        if len(set(collision.object_ids) & set(object_ids)) != 2:
            raise InputError(
                f"{origin}: a collision's object_ids must be two different objects of the scene, "
                f"got {list(collision.object_ids)}; correct it"
            )
        collisions.add((collision.frame_id, *sorted(map(object_ids.index, collision.object_ids))))
    rows = np.array([[_flatten_state(states[object_id]) for object_id in object_ids] for states in frame_states])
    motion = Motion(rows[..., :2], rows[..., 2:4], rows[..., 4] > 0, np.array(sorted(collisions), int).reshape(-1, 3))
    return Scene([(record.color, record.material, record.shape) for record in annotation.object_property], motion)


def _flatten_state(state: _State) -> list[float]:
    return [*state.location[:2], *state.velocity[:2], state.inside_camera_view]


def parse_questions(values: object, origin: object) -> tuple[int, list[Question]]:
    """Return the scene index and the questions in `values`, one video's entry in a question file.

    The program for a choice is the choice's tokens followed by the question's.
    """
    video = validate_settings(_Video, values, origin)
    questions = []
    for question in video.questions:
        if question.choices:
            programs = [choice.program + question.program for choice in question.choices]
            expected_results = ["yes" if choice.answer == "correct" else "no" for choice in question.choices]
        elif question.answer is not None:
            programs = [question.program]
            expected_results = [question.answer]
        else:
            raise InputError(
                f"{origin}: video {video.scene_index} has a question with neither `answer` nor `choices`; "
                "use a question file that includes the answers"
            )
        questions.append(Question(question.question_type, programs, expected_results))
    return video.scene_index, questions


def read_split(directory: Path, split: str, max_video_count: int) -> list[tuple[Scene, list[Question]]]:
    """Return the scenes and questions of the first `max_video_count` videos of `split`, from any depth in `directory`.

    CLEVRER's test answers are not public, so the "test" split prefers the validation file.
    """
    paths_by_name = defaultdict(list)
    for path in sorted(directory.rglob("*")):
        paths_by_name[path.name.lower()].append(path)
    question_paths = next((paths_by_name[name] for name in QUESTION_FILES[split] if name in paths_by_name), [])
    if len(question_paths) > 1:
        raise InputError(f"{question_paths[0]} and {question_paths[1]} both contain {split} questions; remove one")
    videos = _read_json(question_paths[0]) if question_paths else None
    if not isinstance(videos, list) or not videos:
        raise InputError(
            f"{directory} has no {QUESTION_FILES[split][0]} with a list of each video's questions; use CLEVRER's layout"
        )
    question_path = question_paths[0]
    scenes = []
    for video in videos[:max_video_count]:
        index, questions = parse_questions(video, question_path)
        name = f"annotation_{index:05}.json"
        annotation_paths = _select_annotations(paths_by_name[name], directory, question_path)
        if not annotation_paths:
            raise InputError(
                f"{question_path} refers to video {index}, but {directory} has no {name} for that split; add it"
            )
        if len(annotation_paths) > 1:
            raise InputError(
                f"{question_path} refers to video {index}, which could be {annotation_paths[0]} or "
                f"{annotation_paths[1]}; put each split's annotations in a directory with its name"
            )
        scenes.append((parse_scene(_read_json(annotation_paths[0]), annotation_paths[0]), questions))
    return scenes


def _select_annotations(paths: list[Path], root: Path, question_path: Path) -> list[Path]:
    """Return those of the equally named `paths` whose directories below `root` best match `question_path`'s split."""
    split = parse_split(question_path.stem)
    splits = {path: parse_split(*reversed(path.relative_to(root).parent.parts)) for path in paths}
    in_same_split = [path for path in paths if splits[path] == split]
    in_no_split = [path for path in paths if splits[path] is None]
    held_out = [path for path in paths if "train" not in (split, splits[path])]  # val and test count as one split
    return in_same_split or in_no_split or held_out


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}); correct it") from None
