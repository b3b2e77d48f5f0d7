"""What rank 0 shows: a progress bar on a terminal, plain lines anywhere else."""

import sys
import time
from contextlib import suppress
from typing import Any

from tqdm import tqdm

_LINE_SECONDS = 10


class Console:
    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._bar: Any = None
        self._total = self._first = 0
        self._began = self._last_line = 0.0
        self._phase = ""

    def say(self, text: str, stream: Any = None) -> None:
        stream = stream or sys.stdout
        if self._speaks:
            with suppress(OSError):  # A closed pipe or a full log must not end a week's run.
                encoding = stream.encoding or "utf-8"
                tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)
                stream.flush()

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", sys.stderr)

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
