"""Resolve and validate the paths that a user supplies."""

import os
from collections.abc import Sequence
from pathlib import Path

from sfod_lava.errors import InputError

type PathLike = str | os.PathLike[str]
_PACKAGE_DIRECTORY = Path(__file__).parent.parent


def get_bundled_directory(name: str) -> Path:
    """Return the data directory `name` (`export` or `hw_profiles`) of the installed package or the source checkout."""
    installed_directory = _PACKAGE_DIRECTORY / "_bundled" / name
    return installed_directory if installed_directory.is_dir() else _PACKAGE_DIRECTORY.parent / name


def require_file(path: PathLike, description: str) -> Path:
    """Return `path` if it is a file. Otherwise raise an InputError that asks for `description`, such as "a recipe"."""
    path = Path(path)
    if not os.path.isfile(path):  # pathlib raises on a name that is too long
        problem = "is a directory" if os.path.isdir(path) else "does not exist"
        raise InputError(f"{path} {problem}; give the path of {description}")
    return path


def validate_output_directory(path: PathLike) -> Path:
    """Return `path`, or raise InputError if it cannot be written as a directory. It is not created.

    Call this before a long computation, so that a bad output path fails early.
    """
    path = Path(path)
    ancestor = next(candidate for candidate in (path, *path.absolute().parents) if os.path.lexists(candidate))
    if not ancestor.exists():
        problem = "is a broken link"
    elif not ancestor.is_dir():
        problem = "is a file"
    elif not os.access(ancestor, os.W_OK):
        problem = "cannot be written"
    else:
        return path
    raise InputError(f"{ancestor} {problem}; choose another directory for the output")


def resolve_output_file(path: PathLike) -> Path:
    """Return the writable regular file that `path` names, or raise InputError.

    A symbolic link is resolved, since an atomic write would replace the link itself.
    """
    path = Path(path)
    validate_output_directory(path.parent)
    if path.exists() and not path.is_file():
        problem = "is a directory" if path.is_dir() else "is not a regular file"
        raise InputError(f"{path} {problem}; name a file to write")
    return path.resolve() if path.is_symlink() else path


def find_files(directory: Path, patterns: Sequence[str]) -> list[str]:
    """Return the regular files that match the glob `patterns`, as POSIX paths relative to `directory`."""
    paths = (path for pattern in patterns for path in sorted(directory.glob(pattern)))
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


def list_files(directory: Path) -> list[str]:
    """Return all files and symbolic links below `directory`, as sorted POSIX paths relative to it."""
    paths = (parent / name for parent, _, names in directory.walk() for name in names)
    return sorted(path.relative_to(directory).as_posix() for path in paths)


def resolve_named_file(name: PathLike, directories: Sequence[Path], suffix: str, description: str) -> Path:
    """Return the file at the path `name`, or else the file in `directories` with that stem and `suffix`.

    If there is neither, the InputError asks for `description` and lists the available stems.
    """
    bundled_files = {path.stem: path for directory in directories for path in sorted(directory.glob(f"*{suffix}"))}
    if not os.path.isfile(name) and str(name).lower() in bundled_files:
        return bundled_files[str(name).lower()]
    return require_file(name, f"{description}, or one of: {', '.join(bundled_files)}" if bundled_files else description)
