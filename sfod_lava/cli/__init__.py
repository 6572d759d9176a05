"""The `sfod-lava` command: a thin wrapper around `sfod_lava.api`."""

import contextlib
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence

from sfod_lava.cli.commands import COMMAND_HANDLERS
from sfod_lava.cli.parser import parse_arguments
from sfod_lava.cli.terminal import format_result, make_encodable, replace_control_characters
from sfod_lava.distributed import DistributedContext
from sfod_lava.errors import InputError, SfodError

FAILED_CHECK = 1
BAD_INPUT = 2
FAILED_RUN = 3
INTERRUPTED = 130
MAX_PATH_LENGTH = 300  # characters quoted in a message


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in `sys.argv` if it is None, and return the exit status."""
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    is_main_process = DistributedContext.read_environment().rank == 0
    _configure_logging(quiet=arguments.quiet or not is_main_process)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_DFL:  # and not ignored, as under nohup
            signal.signal(signal_number, signal.default_int_handler)  # so that workers and partial files are removed
    arguments.output_stream = sys.stdout  # for a command that prints as it runs
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output carries only the result
            result = COMMAND_HANDLERS[arguments.command](arguments)
    except SfodError as error:
        return _print_error(str(error), BAD_INPUT if isinstance(error, InputError) else FAILED_RUN)
    except OSError as error:
        return _print_error(f"{error}; check the path, its permissions and the free space", BAD_INPUT)
    except UnicodeEncodeError as error:  # from a library that takes only UTF-8 paths
        return _print_error(
            f"{error.object[:MAX_PATH_LENGTH]!a} cannot be encoded as {error.encoding}; rename it", BAD_INPUT
        )
    except MemoryError as error:
        return _print_error(f"there is not enough memory ({error}); use a smaller batch, network or input", FAILED_RUN)
    except KeyboardInterrupt:
        hint = (
            "; the same command resumes from the last checkpoint"
            if arguments.command in ("run", "train", "sweep")
            else ""
        )
        return _print_error(f"interrupted{hint}", INTERRUPTED)
    if result is None:
        return 0
    try:
        if is_main_process:
            text = json.dumps(result.fields, default=str) if arguments.json else format_result(result)
            print(make_encodable(text, sys.stdout.encoding), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # otherwise Python flushes it again at exit
        if not isinstance(error, BrokenPipeError):  # the consumer closed stdout, which is not a failure
            return _print_error(f"the result could not be printed ({error}); free some disk space", FAILED_RUN)
    return 0 if result.passed else FAILED_CHECK


def _print_error(message: str, status: int) -> int:
    """Print `message` to stderr, and return `status`."""
    print(f"sfod-lava: {replace_control_characters(message)}", file=sys.stderr)
    return status


def _configure_logging(quiet: bool) -> None:
    log = logging.getLogger("sfod_lava")
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(logging.WARNING if quiet else logging.INFO)
