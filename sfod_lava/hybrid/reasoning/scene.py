"""The symbolic description of a scene, and the vocabulary of the questions about it."""

from dataclasses import dataclass
from typing import NamedTuple

from sfod_lava.graph.nodes import Array

ATTRIBUTES = {
    "color": ("gray", "red", "blue", "green", "brown", "yellow", "cyan", "purple"),
    "material": ("metal", "rubber"),
    "shape": ("sphere", "cylinder", "cube"),
}
QUESTION_TYPES = ("descriptive", "explanatory", "predictive", "counterfactual")
ORDINALS = ("first", "second", "last")
# Tokens of CLEVRER's question files, and their equivalents in its released executor.
ALIASES = {
    "get_frame": ["query_frame"],
    "get_object": ["query_object"],
    "get_col_partner": ["query_collision_partner"],
    "get_counterfact": ["filter_counterfact"],
    "filter_resting": ["filter_stationary"],
    "start": ["events", "filter_start"],
    "end": ["events", "filter_end"],
}
type Program = list[str]  # tokens in postfix order
type ObjectPair = tuple[int, ...]  # two object indices, in ascending order


class SceneEvent(NamedTuple):
    kind: str  # start, end, in, out or collision
    objects: tuple[int, ...] = ()  # indices, in ascending order
    frame: int = -1  # -1 for a hypothetical collision


@dataclass(frozen=True)
class SymbolicScene:
    """The complete input of the spiking reasoner and of the symbolic executor, apart from the program."""

    attributes: list[tuple[str, ...]]  # colour, material and shape of each object
    events: list[SceneEvent]  # in chronological order
    is_visible: Array  # (frames, objects)
    is_moving: Array  # (frames, objects); false while not visible
    future_collisions: set[ObjectPair]  # after the last frame
    counterfactual_collisions: list[set[ObjectPair]]  # for each object, those that would occur without it


class Question(NamedTuple):
    """Programs and their expected results. A multiple-choice question has one of each per choice."""

    question_type: str
    programs: list[Program]
    expected_results: list[str]  # "yes" or "no" for a choice


def expand_aliases(program: Program) -> Program:
    """Return `program` with each token in ALIASES replaced by its equivalent."""
    return [replacement for token in program for replacement in ALIASES.get(token, [token])]
