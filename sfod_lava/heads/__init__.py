"""Detection heads. To add one, subclass `Head` in a new module and register it in `HEADS`. Does not import torch."""

from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, SerializationInfo

from sfod_lava.graph.head import Head
from sfod_lava.heads.ssd import SsdHead

HEADS: dict[str, type[Head]] = {"ssd": SsdHead}  # by the value of `model.decoder.kind`
DEFAULT_KIND = "ssd"


def _parse_head(fields: object) -> object:
    """Construct the head that the key `kind` selects.

    A recipe inherits the keys of its preset's head, so keys that belong only to other heads are dropped.
    """
    if not isinstance(fields, dict):
        return fields
    kind = str(fields.get("kind", DEFAULT_KIND)).lower()
    if kind not in HEADS:
        raise ValueError(f"kind must be one of {', '.join(HEADS)}, got '{kind}'")
    head_class = HEADS[kind]
    registered_keys = {key for registered_class in HEADS.values() for key in registered_class.model_fields}
    dropped_keys = {"kind"} | (registered_keys - head_class.model_fields.keys())
    return head_class.model_validate({key: value for key, value in fields.items() if key not in dropped_keys})


def _serialize_head(head: Head, info: SerializationInfo) -> dict[str, Any]:
    """Return `kind` unless it is the default, then the subclass's fields, then the fields that all heads have."""
    kind = {head_class: name for name, head_class in HEADS.items()}[type(head)]
    fields = head.model_dump(mode=info.mode)
    common_fields = {key: fields.pop(key) for key in Head.model_fields}
    kind_field = {} if kind == DEFAULT_KIND else {"kind": kind}
    return kind_field | fields | common_fields


# The type of a settings field that holds any registered head.
RegisteredHead = Annotated[Head, BeforeValidator(_parse_head), PlainSerializer(_serialize_head)]
