"""Progress bars on a terminal and in a log."""

import errno
import io
import sys
import threading

import pytest

from sfod_lava import progress
from sfod_lava.progress import ProgressBar


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def terminal_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def test_log_lines_are_plain_and_complete(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    description = "[bold]stage[/bold] " * 6
    with ProgressBar("Training", "step", 9, enabled=True, completed=4) as bar:
        bar.update(2, description=description, metrics={"loss": 0.12345, "protocol": "[red]gen1"})
    output = capsys.readouterr()
    first_line, second_line, _ = output.err.splitlines()
    assert first_line.startswith("Training 4/9")
    assert second_line.startswith(f"{description} 6/9")
    assert second_line.endswith("loss=0.123, protocol=[red]gen1")
    assert "\x1b" not in output.err
    assert not output.out


@pytest.mark.parametrize(("enabled", "expected_line_count"), [(True, 2), (False, 0)])
def test_fast_updates_log_only_the_first_and_last_state(enabled, expected_line_count, capsys):
    with ProgressBar("Reading", "file", None, enabled) as bar:
        for _ in range(100):
            bar.update()
    assert len(capsys.readouterr().err.splitlines()) == expected_line_count


def test_terminal_bar_starts_no_thread_and_replaces_no_stream(monkeypatch):
    terminal = TerminalStream()
    monkeypatch.setattr(sys, "stderr", terminal)
    stdout = sys.stdout
    threads = set(threading.enumerate())
    with ProgressBar("Simulating", "window", 3, enabled=True) as bar:
        bar.update()
        assert set(threading.enumerate()) <= threads
        assert sys.stderr is terminal
        assert sys.stdout is stdout
    assert "1/3" in terminal.getvalue()
    assert "\r" in terminal.getvalue()


@pytest.mark.parametrize("error_number", [errno.EIO, errno.EPIPE])
def test_write_errors_do_not_interrupt_the_work(error_number, monkeypatch):
    failed_writes = []

    class ClosedTerminal(TerminalStream):
        def write(self, text):
            failed_writes.append(text)
            raise OSError(error_number, "closed")

    monkeypatch.setattr(sys, "stderr", ClosedTerminal())
    with ProgressBar("Training", "step", 1, enabled=True) as bar:
        bar.update()
    assert failed_writes
