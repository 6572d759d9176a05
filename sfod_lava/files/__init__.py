"""Bounded reads that report any bad file as an InputError, atomic writes, and typed settings."""

from sfod_lava.files.manifest import write_result
from sfod_lava.files.paths import (
    PathLike,
    get_bundled_directory,
    require_file,
    resolve_named_file,
    validate_output_directory,
)
from sfod_lava.files.settings import CaseInsensitive, Settings, open_text, read_text, read_toml, validate_settings
from sfod_lava.files.writing import write_atomically

__all__ = [
    "CaseInsensitive",
    "PathLike",
    "Settings",
    "get_bundled_directory",
    "open_text",
    "read_text",
    "read_toml",
    "require_file",
    "resolve_named_file",
    "validate_output_directory",
    "validate_settings",
    "write_atomically",
    "write_result",
]
