"""Generate questions of CLEVRER's four types about a scene. The symbolic executor supplies the ground truth."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from sfod_lava.hybrid.reasoning.scene import ATTRIBUTES, ORDINALS, Program, SceneEvent, SymbolicScene
from sfod_lava.hybrid.reasoning.symbolic import execute_program

DESCRIPTIVE_QUESTION_COUNT = 8  # per scene
CAUSAL_QUESTION_COUNT = 2  # per scene, for each of the other three types
CHOICE_COUNT = 4
ATTEMPTS_PER_QUESTION = 20
type QuestionRecord = dict[str, Any]  # a question's JSON object


class Phrase(NamedTuple):
    """An English phrase and the equivalent program fragment."""

    text: str
    program: Program


class QuestionGenerator:
    """Draws random questions about `scene`. A `_draw_*_question` method returns None if its draw is unusable."""

    def __init__(self, scene: SymbolicScene, rng: np.random.Generator) -> None:
        self._scene = scene
        self._rng = rng
        self._objects = range(len(scene.attributes))
        self._collisions = [event for event in scene.events if event.kind == "collision"]

    def generate_questions(self) -> list[QuestionRecord]:
        """Return the `questions` list of the scene's entry in a question file."""
        records = []
        for question_type, draw_question, count in (
            ("descriptive", self._draw_descriptive_question, DESCRIPTIVE_QUESTION_COUNT),
            ("explanatory", self._draw_explanatory_question, CAUSAL_QUESTION_COUNT),
            ("predictive", self._draw_predictive_question, CAUSAL_QUESTION_COUNT),
            ("counterfactual", self._draw_counterfactual_question, CAUSAL_QUESTION_COUNT),
        ):
            records += [
                {"question_type": question_type} | record for record in self._collect_distinct(draw_question, count)
            ]
        return [{"question_id": index} | record for index, record in enumerate(records)]

    def _collect_distinct(self, draw_question: Callable[[], QuestionRecord | None], count: int) -> list[QuestionRecord]:
        """Return up to `count` questions with distinct texts."""
        records: dict[str, QuestionRecord] = {}
        for _ in range(ATTEMPTS_PER_QUESTION * count):
            if len(records) < count and (record := draw_question()):
                records[record["question"]] = record
        return list(records.values())

    def _choose_item[Item](self, items: Sequence[Item]) -> Item:
        return items[int(self._rng.integers(len(items)))]

    def _describe_attributes(self, attributes: Sequence[tuple[str, str]]) -> Phrase:
        """Return the phrase for the objects that have all the (category, value) `attributes`."""
        words = [value for _, value in attributes]
        if "shape" not in dict(attributes):
            words.append("object")
        filters = [token for category, value in attributes for token in (value, f"filter_{category}")]
        return Phrase(" ".join(words), ["objects", *filters])

    def _describe_object(self, object_index: int) -> Phrase:
        """Return a phrase with a random subset of the object's attributes that identifies it uniquely."""
        attributes = list(zip(ATTRIBUTES, self._scene.attributes[object_index], strict=True))
        phrases = [self._describe_attributes(subset) for size in (1, 2, 3) for subset in combinations(attributes, size)]
        unique_phrases = [
            phrase for phrase in phrases if execute_program([*phrase.program, "count"], self._scene) == "1"
        ]
        phrase = self._choose_item(unique_phrases)
        return Phrase(f"the {phrase.text}", [*phrase.program, "unique"])

    def _describe_event(self, event: SceneEvent, source_token: str = "events") -> Phrase:
        """Return a phrase that selects `event` from the events of `source_token` by its objects."""
        subjects = [self._describe_object(index) for index in event.objects]
        filters = [token for subject in subjects for token in (*subject.program, f"filter_{event.kind}")]
        verb = {"in": "enters", "out": "leaves", "collision": "collide"}[event.kind]
        return Phrase(
            f"{' and '.join(subject.text for subject in subjects)} {verb}", [source_token, *filters, "unique"]
        )

    def _draw_object_group(self) -> Phrase:
        """Return a phrase for all objects, or with equal probability for those with one attribute value."""
        category = self._choose_item(list(ATTRIBUTES))
        value = self._choose_item(self._scene.attributes)[list(ATTRIBUTES).index(category)]
        return self._describe_attributes([(category, value)] if self._rng.random() < 0.5 else [])

    def _draw_time_clause(self) -> Phrase:
        """Return a clause for the frame of an event or, with probability 1/4, for the whole video."""
        entries_and_exits = [event for event in self._scene.events if len(event.objects) == 1]
        entry_or_exit = self._describe_event(self._choose_item(entries_and_exits))
        event = self._choose_item([Phrase("it begins", ["start"]), Phrase("it ends", ["end"]), entry_or_exit])
        clause = Phrase(f" when {event.text}", [*event.program, "get_frame"])
        return self._choose_item([Phrase("", ["null"]), clause, clause, clause])

    def _draw_descriptive_question(self) -> QuestionRecord | None:
        readout = self._choose_item(["count", "exist"])
        prefix = "How many:" if readout == "count" else "Is there any:"
        category = self._choose_item(list(ATTRIBUTES))
        group = self._draw_object_group()
        ordinal = self._choose_item(ORDINALS)
        kind = self._choose_item(["collision", "collision", "in", "out"])
        reference_event = self._describe_event(self._choose_item(self._scene.events[1:-1]))
        match self._rng.integers(5):
            case 0:
                state = self._choose_item(["moving", "stationary"])
                time_clause = self._draw_time_clause()
                text = f"{prefix} {state} {group.text}{time_clause.text}?"
                program = [*group.program, *time_clause.program, f"filter_{state}", readout]
            case 1:
                text = f"{prefix} '{kind}' event of any {group.text}?"
                program = ["events", *group.program, f"filter_{kind}", readout]
            case 2:
                relation = self._choose_item(["before", "after"])
                text = f"{prefix} '{kind}' event of any {group.text} {relation} {reference_event.text}?"
                program = ["events", *reference_event.program, f"filter_{relation}"]
                program += [*group.program, f"filter_{kind}", readout]
            case 3:
                collision = self._choose_item(self._collisions)
                target = self._describe_object(self._choose_item(collision.objects))
                text = f"What {category} is the {ordinal} object to collide with {target.text}?"
                program = ["events", *target.program, "filter_collision", ordinal, "filter_order"]
                program += [*target.program, "get_col_partner", f"query_{category}"]
            case _:
                direction = self._choose_item(["in", "out"])
                text = f"What {category} is the {ordinal} object to go {direction}?"
                program = ["events", "objects", f"filter_{direction}", ordinal, "filter_order"]
                program += ["get_object", f"query_{category}"]
        result = execute_program(program, self._scene)
        return None if result is None else {"question": text, "program": program, "answer": result}

    def _draw_choices(
        self, question: Phrase, candidates: list[Phrase], choice_count: int = CHOICE_COUNT
    ) -> QuestionRecord | None:
        """Return `question` with up to `choice_count / 2` correct and wrong choices each, and at least one of each."""
        shuffled = [candidates[index] for index in self._rng.permutation(len(candidates))]
        results = [execute_program(choice.program + question.program, self._scene) for choice in shuffled]
        correct_indices = [index for index, result in enumerate(results) if result == "yes"][: choice_count // 2]
        wrong_indices = [index for index, result in enumerate(results) if result == "no"][: choice_count // 2]
        if not correct_indices or not wrong_indices:
            return None
        choices = [
            {
                "choice_id": choice_id,
                "choice": shuffled[index].text,
                "program": shuffled[index].program,
                "answer": "correct" if index in correct_indices else "wrong",
            }
            for choice_id, index in enumerate(sorted(correct_indices + wrong_indices))
        ]
        return {"question": question.text, "program": question.program, "choices": choices}

    def _draw_membership_test(self, template: str, program: Program) -> Phrase:
        """Return a test of whether a choice is in `program`'s events, negated at `template`'s {} half of the time."""
        if self._rng.random() < 0.5:
            return Phrase(template.format(" not"), [*program, "belong_to", "negate"])
        return Phrase(template.format(""), [*program, "belong_to"])

    def _describe_possible_collisions(self, removed_object: int | None = None) -> list[Phrase]:
        pairs = [pair for pair in combinations(self._objects, 2) if removed_object not in pair]
        return [self._describe_event(SceneEvent("collision", pair), "all_events") for pair in pairs]

    def _draw_explanatory_question(self) -> QuestionRecord | None:
        effect = self._choose_item(self._collisions)
        candidates = [self._describe_object(index) for index in self._objects if index not in effect.objects]
        candidates += [
            self._describe_event(event)
            for event in self._scene.events
            if event.kind in ("in", "collision") and event != effect
        ]
        effect_phrase = self._describe_event(effect)
        template = f"Which is{{}} a cause of this: {effect_phrase.text}?"
        program = ["events", *effect_phrase.program, "filter_ancestor"]
        return self._draw_choices(self._draw_membership_test(template, program), candidates)

    def _draw_predictive_question(self) -> QuestionRecord | None:
        if not self._scene.future_collisions:
            return None
        question = Phrase("What will happen next?", ["unseen_events", "belong_to"])
        return self._draw_choices(question, self._describe_possible_collisions(), choice_count=2)

    def _draw_counterfactual_question(self) -> QuestionRecord | None:
        removed_object = self._choose_item(self._objects)
        object_phrase = self._describe_object(removed_object)
        template = f"What will{{}} happen without {object_phrase.text}?"
        question = self._draw_membership_test(template, ["all_events", *object_phrase.program, "get_counterfact"])
        return self._draw_choices(question, self._describe_possible_collisions(removed_object))
