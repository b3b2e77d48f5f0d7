"""All that the commands print. Names come from users' files, so control characters are shown as escapes."""

import os
import sys
import time
import unicodedata
from contextlib import suppress
from typing import Any, TextIO

from tqdm import tqdm

from zoo.errors import InputError

_LINE_SECONDS = 10


def printable(text: str) -> str:
    """The text on one line, whatever a file's name holds."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def _write(line: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    tqdm.write(printable(line).encode(encoding, "backslashreplace").decode(encoding), stream)
    stream.flush()


def say(line: str) -> None:
    """Prints a line of a command's result. Failing to is an error, but a closed pipe ends the command quietly."""
    try:
        _write(line, sys.stdout)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would fail again as it exits.
        if isinstance(error, BrokenPipeError):
            raise
        raise InputError(f"cannot write the output: {error.strerror}") from None


def warn(text: str) -> None:
    with suppress(OSError):
        _write(f"warning: {text}", sys.stderr)


def print_error(text: str) -> None:
    with suppress(OSError):
        _write(f"error: {text}", sys.stderr)


class Console:
    """A run's log, shown by the rank that `speaks`: a progress bar on a terminal, plain lines anywhere else."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._bar: Any = None
        self._total = self._first = 0
        self._began = self._last_line = 0.0
        self._phase = ""

    def say(self, text: str) -> None:
        if self._speaks:
            with suppress(OSError, InputError):  # A closed pipe or a full log must not end a week's run.
                say(text)

    def warn(self, text: str) -> None:
        if self._speaks:
            warn(text)

    def start(self, step: int, total: int) -> None:
        self._first, self._total, self._began = step, total, time.monotonic()
        if self._speaks and sys.stdout.isatty():
            layout = "{desc:8} {percentage:3.0f}%|{bar}| {n}/{total}{postfix}, {remaining} left"
            self._bar = tqdm(
                total=total,
                initial=step,
                file=sys.stdout,
                bar_format=layout,
                dynamic_ncols=True,
                smoothing=0.05,
                leave=False,
            )

    def progress(self, phase: str, step: int, figures: str) -> None:
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_description_str(phase, refresh=False)
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update(step - self._bar.n)
        elif phase != self._phase or now - self._last_line >= _LINE_SECONDS:
            self._phase, self._last_line = phase, now
            left = (now - self._began) * (self._total - step) / max(1, step - self._first)
            self.say(f"{phase} step {step}/{self._total}, {figures}, {tqdm.format_interval(left)} left")

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
