"""The exception classes of sfod-lava."""


class SfodError(Exception):
    """The base class. The message states the cause and a suggested fix."""


class InputError(SfodError):
    """A file, argument or setting is invalid."""


class GraphError(InputError):
    """An integer graph is malformed, or outside the range that Lava computes exactly."""


class RunError(SfodError):
    """A computation failed after it started: a process exited, the disk is full, or a training diverged."""
