"""Compile a question's program to pulses on the reasoner's input lines, and decode the result from its spikes."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.reasoning.connectivity import LATCH_COUNT, NeuronLayout
from sfod_lava.hybrid.reasoning.scene import ATTRIBUTES, ORDINALS, Program, expand_aliases

MAX_TOKENS = 200
type Pulse = tuple[str, ...]  # the input lines that are active in one step

# Value types. A parameter that accepts several lists them, separated by spaces.
EVENTS = "events"
OBJECTS = "objects"
ANY_ITEMS = "objects events"


class ItemSet(NamedTuple):
    """The objects or events that have all `concepts` and satisfy all `relations` to other sets."""

    value_type: str  # OBJECTS or EVENTS
    concepts: tuple[str, ...] = ()
    relations: tuple[tuple[str, "ItemSet"], ...] = ()

    def require_concepts(self, *concepts: str) -> "ItemSet":
        return self._replace(concepts=(*self.concepts, *concepts))

    def require_relation(self, relation: str, sources: "ItemSet") -> "ItemSet":
        return self._replace(relations=(*self.relations, (relation, sources)))

    def subtract_items(self, excluded: "ItemSet") -> "ItemSet":
        return self.require_relation("others", excluded)


class ItemQuery(NamedTuple):
    """A parsed program: a set of items, and the property of it that is the result."""

    value_type: str  # "truth" for yes or no, else "word"
    readout: str  # count, exist, absent or an attribute category
    items: ItemSet


class LiteralToken(NamedTuple):
    value_type: str  # an attribute category, "order" or "null"
    text: str


def _filter_order(events: ItemSet, ordinal: LiteralToken) -> ItemSet:
    if ordinal.text == "second":
        events = events.require_relation("later", events)
    excluded_relation = "earlier" if ordinal.text == "last" else "later"
    return events.subtract_items(ItemSet(EVENTS).require_relation(excluded_relation, events))


def _filter_attribute(objects: ItemSet, value: LiteralToken) -> ItemSet:
    return objects.require_concepts(value.text)


def _create_state_filter(state: str) -> Callable[..., ItemSet]:
    """Return a filter for objects in `state` at an event's frame, or over the whole video if that argument is null."""
    return lambda objects, event: (
        objects.require_concepts(state)
        if event.value_type == "null"
        else objects.require_relation(f"{state}_at", event)
    )


def _create_concept_filter(concept: str) -> Callable[..., ItemSet]:
    return lambda items: items.require_concepts(concept)


def _create_relation_filter(relation: str, *concepts: str) -> Callable[..., ItemSet]:
    return lambda items, sources: items.require_concepts(*concepts).require_relation(relation, sources)


def _create_query_operation(value_type: str, readout: str) -> Callable[..., ItemQuery]:
    return lambda items: ItemQuery(value_type, readout, items)


def _select_participants(events: ItemSet) -> ItemSet:
    return ItemSet(OBJECTS).require_relation("participants", events)


LITERAL_TYPES = {value: category for category, values in ATTRIBUTES.items() for value in values}
LITERAL_TYPES |= dict.fromkeys(ORDINALS, "order") | {"null": "null"}
# Token -> (the type of each parameter, the function that builds the operation's value).
OPERATIONS: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    "objects": ((), lambda: ItemSet(OBJECTS, ("objects",))),
    "events": ((), lambda: ItemSet(EVENTS, ("events",))),
    "all_events": ((), lambda: ItemSet(EVENTS, ("all_events",))),
    "unseen_events": ((), lambda: ItemSet(EVENTS, ("unseen_events",))),
    "unique": ((ANY_ITEMS,), lambda items: items),
    "query_frame": ((EVENTS,), lambda events: events),
    "query_object": ((EVENTS,), _select_participants),
    "query_collision_partner": (
        (EVENTS, OBJECTS),
        lambda events, objects: _select_participants(events).subtract_items(objects),
    ),
    "filter_order": ((EVENTS, "order"), _filter_order),
    "filter_ancestor": ((EVENTS, EVENTS), _create_relation_filter("ancestors")),
    "filter_counterfact": ((EVENTS, OBJECTS), _create_relation_filter("without")),
    "count": ((ANY_ITEMS,), _create_query_operation("word", "count")),
    "exist": ((ANY_ITEMS,), _create_query_operation("truth", "exist")),
    "belong_to": (
        (ANY_ITEMS, EVENTS),
        lambda item, events: ItemQuery("truth", "exist", item.require_relation("alike", events)),
    ),
    "negate": (("truth",), lambda query: query._replace(readout="absent" if query.readout == "exist" else "exist")),
    **{f"filter_{name}": ((OBJECTS, name), _filter_attribute) for name in ATTRIBUTES},
    **{f"query_{name}": ((OBJECTS,), _create_query_operation("word", name)) for name in ATTRIBUTES},
    **{f"filter_{name}": ((OBJECTS, "events null"), _create_state_filter(name)) for name in ("moving", "stationary")},
    **{f"filter_{name}": ((EVENTS,), _create_concept_filter(name)) for name in ("start", "end")},
    **{
        f"filter_{name}": ((EVENTS, OBJECTS), _create_relation_filter("involving", name))
        for name in ("in", "out", "collision")
    },
    **{f"filter_{name}": ((EVENTS, EVENTS), _create_relation_filter(name)) for name in ("before", "after")},
}


def _parse_program(program: Program) -> ItemQuery:
    """Type-check the postfix `program`, and return its query."""
    if len(program) > MAX_TOKENS:
        raise InputError(f"the program has {len(program)} tokens, past the limit of {MAX_TOKENS}")
    stack: list[Any] = []
    for token in expand_aliases(program):
        if token in LITERAL_TYPES:
            stack.append(LiteralToken(LITERAL_TYPES[token], token))
            continue
        if token not in OPERATIONS:
            raise InputError(f"the program has the unknown token '{token}'")
        parameter_types, operation = OPERATIONS[token]
        arguments = [stack.pop() for _ in parameter_types if stack][::-1]
        has_valid_arguments = len(arguments) == len(parameter_types) and all(
            argument.value_type in types.split() for argument, types in zip(arguments, parameter_types, strict=True)
        )
        if not has_valid_arguments:
            expected_types = " and ".join(types.replace(" ", " or ") for types in parameter_types)
            raise InputError(f"in the program, {token} needs {expected_types} as arguments")
        stack.append(operation(*arguments))
    if len(stack) != 1 or not isinstance(stack[0], ItemQuery):
        raise InputError("the program does not evaluate to exactly one count, attribute or truth value")
    return stack[0]


def _generate_pulses(items: ItemSet, free_slot: int) -> Iterator[Pulse]:
    """Yield the pulses after which the working neurons of `items` fire. Latches below `free_slot` are in use."""
    for index, (relation, sources) in enumerate(items.relations):
        if index == 0:
            yield from _generate_pulses(sources, free_slot)
            yield from [(relation, "clear"), ("add",)]
            continue
        if free_slot == LATCH_COUNT:
            raise InputError(f"the program needs to store more than {LATCH_COUNT} selections at once")
        # Store the current selection, select the targets of the relation, and intersect the two.
        yield from [(f"empty{free_slot}",), (f"fill{free_slot}",)]
        yield from _generate_pulses(sources, free_slot + 1)
        yield from [(relation, "clear"), ("add",), (f"recall{free_slot}",), ("keep",)]
    for index, concept in enumerate(dict.fromkeys(items.concepts)):
        if index == 0 and not items.relations:
            yield from [(concept, "clear"), ("add",)]
        else:
            yield from [(concept,), ("keep",)]


class CompiledProgram(NamedTuple):
    window: Array  # (steps, input lines, 1, 1) input spikes
    readout: str  # as in ItemQuery
    readout_step: int

    def decode_result(self, layout: NeuronLayout, spikes: Array) -> str | None:
        """Return the result in the reasoner's (steps, neurons) `spikes`; None if an attribute has no unique value."""
        output_spikes = spikes[self.readout_step]
        if self.readout in ATTRIBUTES:
            values = [value for value in ATTRIBUTES[self.readout] if output_spikes[layout.populations[value]].any()]
            return values[0] if len(values) == 1 else None
        item_count = int(output_spikes[layout.populations["counter"]].sum())
        if self.readout == "count":
            return str(item_count)
        is_true = item_count > 0 if self.readout == "exist" else item_count == 0
        return "yes" if is_true else "no"


def compile_program(program: Program, layout: NeuronLayout, step_count: int) -> CompiledProgram:
    """Return `program` as a window of `step_count` steps. Raises InputError if it is invalid or does not fit."""
    query = _parse_program(program)
    pulses = list(islice(_generate_pulses(query.items, 0), step_count))
    if len(pulses) == step_count:
        raise InputError(f"the program needs more than {step_count} steps; increase `steps` in the recipe")
    readout_line = query.readout if query.readout in ATTRIBUTES else "count"
    # The last pulse also clears all state, so that no activity carries over to the next program.
    pulses.append((readout_line, "clear", *(f"empty{slot}" for slot in range(LATCH_COUNT))))
    line_names = list(layout.input_lines)
    window = np.zeros((step_count, len(line_names), 1, 1), np.uint8)
    for step, pulse in enumerate(pulses):
        window[step, [line_names.index(name) for name in pulse]] = 1
    return CompiledProgram(window, query.readout, len(pulses) - 1)
