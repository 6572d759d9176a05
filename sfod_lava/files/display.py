"""Short text and HTML representations of the API's results."""

import dataclasses
import html
import os
from collections.abc import Mapping
from itertools import islice
from typing import Any, ClassVar

MAX_ITEMS = 16  # of a collection
MAX_TEXT_LENGTH = 200


class Displayable:
    """Gives a dataclass, declared with `repr=False`, a one-line `repr` and a table in a notebook."""

    displayed_attributes: ClassVar[tuple[str, ...]] = ()  # empty for all of the dataclass's fields

    def get_displayed_values(self) -> dict[str, Any]:
        """Return the values to display, by label."""
        names = self.displayed_attributes or [field.name for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={text}" for name, text in self._format_values().items())
        return f"{type(self).__name__}({values})"

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{html.escape(name)}</th><td style="text-align: left">{html.escape(text)}</td></tr>'
            for name, text in self._format_values().items()
        )
        # The classes stop MathJax from typesetting a name that contains dollar signs.
        return f'<table class="tex2jax_ignore mathjax_ignore"><caption>{type(self).__name__}</caption>{rows}</table>'

    def _format_values(self) -> dict[str, str]:
        return {name: _format_value(value) for name, value in self.get_displayed_values().items() if value is not None}


def _format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, Mapping):
        items = [f"{_format_value(key)}: {_format_value(item)}" for key, item in islice(value.items(), MAX_ITEMS)]
        return f"{{{_join_items(items, len(value))}}}"
    if isinstance(value, list | tuple):
        return f"[{_join_items([_format_value(item) for item in value[:MAX_ITEMS]], len(value))}]"
    text = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}..."


def _join_items(items: list[str], total_count: int) -> str:
    return ", ".join(items if total_count == len(items) else [*items, f"and {total_count - len(items):,} more"])
