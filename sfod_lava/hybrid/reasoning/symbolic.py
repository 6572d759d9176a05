"""The reference executor of CLEVRER's programs. It defines the results that the spiking reasoner must reproduce."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

from sfod_lava.hybrid.reasoning.scene import ATTRIBUTES, Program, SceneEvent, SymbolicScene, expand_aliases


class NotUniqueError(Exception):
    """An operation requires exactly one object or event, and the scene has none or several."""


def execute_program(program: Program, scene: SymbolicScene) -> str | None:
    """Return the result of the postfix `program` on `scene`, or None if it refers to a missing or ambiguous item."""
    stack = list[Any]()
    for token in expand_aliases(program):
        if token not in OPERATIONS:
            stack.append(token)
            continue
        arity, operation = OPERATIONS[token]
        arguments = [stack.pop() for _ in range(arity)][::-1]
        try:
            stack.append(operation(scene, *arguments))
        except NotUniqueError:
            return None
    result = stack[-1]
    if isinstance(result, bool):
        return "yes" if result else "no"
    return str(result)


def _get_only_item[Item](items: Sequence[Item]) -> Item:
    if len(items) != 1:
        raise NotUniqueError
    return items[0]


def _list_objects(scene: SymbolicScene) -> list[int]:
    return [index for index in range(len(scene.attributes)) if scene.is_visible[:, index].any()]


def _list_possible_collisions(scene: SymbolicScene) -> list[SceneEvent]:
    return [SceneEvent("collision", pair) for pair in combinations(_list_objects(scene), 2)]


def _list_future_collisions(scene: SymbolicScene) -> list[SceneEvent]:
    return [event for event in _list_possible_collisions(scene) if event.objects in scene.future_collisions]


def _is_member(_: SymbolicScene, items: list[Any], events: list[SceneEvent]) -> bool:
    """Return whether one of `events` involves the single object in `items`, or matches the single event."""
    item = _get_only_item(items)
    if isinstance(item, SceneEvent):
        return any((item.kind, item.objects) == (event.kind, event.objects) for event in events)
    return any(item in event.objects for event in events)


def _filter_attribute(scene: SymbolicScene, objects: list[int], value: str) -> list[int]:
    return [index for index in objects if value in scene.attributes[index]]


def _select_frames(events: list[SceneEvent] | str) -> slice:
    """Return the frame of the single event, or all frames for the token "null"."""
    if isinstance(events, str):
        return slice(None)
    frame = _get_only_item(events).frame
    return slice(frame, frame + 1)


def _filter_moving(scene: SymbolicScene, objects: list[int], events: list[SceneEvent] | str) -> list[int]:
    return [index for index in objects if scene.is_moving[_select_frames(events), index].any()]


def _filter_stationary(scene: SymbolicScene, objects: list[int], events: list[SceneEvent] | str) -> list[int]:
    moving = _filter_moving(scene, objects, events)
    return [index for index in objects if scene.is_visible[_select_frames(events), index].any() and index not in moving]


def _filter_kind(kind: str, _: SymbolicScene, events: list[SceneEvent]) -> list[SceneEvent]:
    return [event for event in events if event.kind == kind]


def _filter_involving(kind: str, _: SymbolicScene, events: list[SceneEvent], objects: list[int]) -> list[SceneEvent]:
    return [event for event in events if event.kind == kind and set(event.objects) & set(objects)]


def _filter_order(_: SymbolicScene, events: list[SceneEvent], ordinal: str) -> list[SceneEvent]:
    return [_get_only_item({"first": events[:1], "second": events[1:2], "last": events[-1:]}[ordinal])]


def _filter_before(_: SymbolicScene, events: list[SceneEvent], reference: list[SceneEvent]) -> list[SceneEvent]:
    frame = _get_only_item(reference).frame
    return [event for event in events if event.frame < frame]


def _filter_after(_: SymbolicScene, events: list[SceneEvent], reference: list[SceneEvent]) -> list[SceneEvent]:
    frame = _get_only_item(reference).frame
    return [event for event in events if event.frame > frame]


def _filter_ancestors(scene: SymbolicScene, events: list[SceneEvent], effect: list[SceneEvent]) -> list[SceneEvent]:
    """Return those of `events` that precede `effect` and are linked to it by a chain of common objects."""
    chain = [_get_only_item(effect)]
    for event in reversed(scene.events):
        if any(event.frame < successor.frame and set(event.objects) & set(successor.objects) for successor in chain):
            chain.append(event)
    return [event for event in events if event in chain[1:]]


def _filter_counterfactual(scene: SymbolicScene, events: list[SceneEvent], removed: list[int]) -> list[SceneEvent]:
    pairs = scene.counterfactual_collisions[_get_only_item(removed)]
    return [event for event in events if event.kind == "collision" and event.objects in pairs]


def _get_event_object(_: SymbolicScene, events: list[SceneEvent], excluded: Sequence[int] = ()) -> list[int]:
    """Return the one object of the single event that is not `excluded`."""
    return [_get_only_item([index for index in _get_only_item(events).objects if index not in excluded])]


def _get_attribute(category: str, scene: SymbolicScene, objects: list[int]) -> str:
    return scene.attributes[_get_only_item(objects)][list(ATTRIBUTES).index(category)]


# Token -> (arity, function of the scene and the arguments). A single object or event is a list of length 1.
OPERATIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "objects": (0, _list_objects),
    "events": (0, lambda scene: scene.events),
    "all_events": (0, _list_possible_collisions),
    "unseen_events": (0, _list_future_collisions),
    "count": (1, lambda _, items: len(items)),
    "exist": (1, lambda _, items: bool(items)),
    "negate": (1, lambda _, value: not value),
    "belong_to": (2, _is_member),
    "filter_moving": (2, _filter_moving),
    "filter_stationary": (2, _filter_stationary),
    "filter_order": (2, _filter_order),
    "filter_before": (2, _filter_before),
    "filter_after": (2, _filter_after),
    "filter_ancestor": (2, _filter_ancestors),
    "filter_counterfact": (2, _filter_counterfactual),
    "query_object": (1, _get_event_object),
    "query_collision_partner": (2, _get_event_object),
    **dict.fromkeys(("unique", "query_frame"), (1, lambda _, items: [_get_only_item(items)])),
    **{f"filter_{category}": (2, _filter_attribute) for category in ATTRIBUTES},
    **{f"query_{category}": (1, partial(_get_attribute, category)) for category in ATTRIBUTES},
    **{f"filter_{kind}": (1, partial(_filter_kind, kind)) for kind in ("start", "end")},
    **{f"filter_{kind}": (2, partial(_filter_involving, kind)) for kind in ("in", "out", "collision")},
}
