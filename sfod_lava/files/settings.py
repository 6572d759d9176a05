"""Typed settings, and the decoding of text, TOML and JSON files."""

import io
import json
import tomllib
from pathlib import Path
from typing import Any, TextIO

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_serializer,
)

from sfod_lava.errors import InputError
from sfod_lava.files.limits import MAX_NESTING, MAX_TEXT_BYTES, check_version

CaseInsensitive = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
MAX_LISTED_ERRORS = 8
TEXT_ENCODING = "utf-8-sig"


class Settings(BaseModel):
    """Typed, frozen configuration in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_serializer("*", mode="wrap", when_used="json")
    def _serialize_field(self, value: object, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(escape_surrogates(value))


def escape_surrogates(value: Any) -> Any:
    """Return `value` with its strings encodable as UTF-8: a file name in another encoding holds lone surrogates."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if type(value) in (tuple, list):
        return type(value)(map(escape_surrogates, value))
    if isinstance(value, dict):
        return {escape_surrogates(key): escape_surrogates(item) for key, item in value.items()}
    return value


def validate_settings[SettingsType: BaseModel](
    settings_class: type[SettingsType], values: object, origin: object
) -> SettingsType:
    """Return `values` as a `settings_class`, or raise an InputError that names `origin` and the invalid keys."""
    try:
        return settings_class.model_validate(values)
    except ValidationError as error:
        # Unknown keys come first: a misspelt key often explains a missing one.
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        summary = "; ".join(map(_format_validation_error, details[:MAX_LISTED_ERRORS]))
        raise InputError(f"{origin}: {summary}. Correct this and try again") from None


def _format_validation_error(detail: Any) -> str:
    key = ".".join(map(str, detail["loc"]))
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "extra_forbidden":
        message = "unknown key" if key == key.lower() else "unknown key (keys are in lower case)"
    return f"{key}: {message}" if key else message


def _check_value_limits(values: object, origin: object, depth: int = 0) -> None:
    """Raise InputError if the parsed `values` nest too deeply or contain an integer outside int64."""
    if depth > MAX_NESTING:
        raise InputError(f"{origin} nests deeper than the limit of {MAX_NESTING}; correct it")
    if isinstance(values, int) and not -(1 << 63) <= values < 1 << 63:
        raise InputError(f"{origin} has an integer that exceeds the limit of 64 bits; correct it")
    if isinstance(values, dict | list | tuple):
        items = values.values() if isinstance(values, dict) else values
        for item in items:
            _check_value_limits(item, origin, depth + 1)


def read_bounded_bytes(path: Path) -> bytes:
    """Return the file's bytes, or raise InputError if there are more than `MAX_TEXT_BYTES`."""
    with path.open("rb") as file:
        contents = file.read(MAX_TEXT_BYTES + 1)
    if len(contents) > MAX_TEXT_BYTES:
        raise InputError(f"{path} exceeds the limit of {MAX_TEXT_BYTES >> 20} MiB for this file type; check the path")
    return contents


def open_text(path: Path) -> TextIO:
    """Open a table of numbers, of any size, as UTF-8 with an optional byte-order mark.

    Invalid bytes become U+FFFD, so a title or unit in a legacy encoding does not make the numbers unreadable.
    """
    return path.open(encoding=TEXT_ENCODING, errors="replace")


def read_text(path: Path) -> str:
    """Return the text of a small file of names or settings. Invalid bytes would alter those, so they are an error."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bounded_bytes(path)), TEXT_ENCODING).read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text in UTF-8 ({error}); save it as UTF-8") from None


def parse_toml(text: str, origin: object) -> dict[str, Any]:
    """Return the values of the TOML `text`, or raise an InputError that names `origin`."""
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not TOML ({error}); correct it") from None
    _check_value_limits(values, origin)
    return values


def parse_json(text: str, origin: object) -> Any:
    """Return the values of the JSON `text`. Invalid syntax raises ValueError, and an exceeded limit InputError."""
    values = json.loads(text)
    _check_value_limits(values, origin)
    return values


def read_toml(path: Path, newest_version: int) -> dict[str, Any]:
    """Return the file's values without `version`, which defaults to 1 and must not exceed `newest_version`."""
    values = parse_toml(read_text(path), path)
    check_version(path, values.pop("version", 1), newest_version)
    return values
