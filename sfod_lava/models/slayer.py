"""Import SLAYER without its messages about optional packages, and without torch's warning that nvcc is missing."""

import contextlib
import io
import logging

_compiler_log = logging.getLogger("torch.utils.cpp_extension")
_compiler_log.disabled = True
with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
    from lava.lib.dl.slayer.block import base, cuba
_compiler_log.disabled = False

__all__ = ["base", "cuba"]
