"""metrics.jsonl: one line for every step, however often the run was stopped."""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from zoo.errors import InputError
from zoo.runs.folder import METRICS
from zoo.util.files import writing

VERSION = 1
Row = dict[str, Any]


def require_tensorboard() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise InputError('--tensorboard needs the extra of that name: pip install ".[tensorboard]"') from None
    return SummaryWriter


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


class Metrics:
    """The file's writer. Its last row stays open, since a validation may still add to it."""

    def __init__(self, folder: Path, saved: dict[str, Any] | None, tensorboard: bool) -> None:
        self._path = folder / METRICS
        self._closed_bytes: int = saved["bytes"] if saved else 0
        self._last: Row | None = saved["last"] if saved else None
        self._board: Any = None
        self.reopen()
        if tensorboard:
            first = self._last["step"] + 1 if self._last else None
            self._board = require_tensorboard()(folder / "tensorboard", purge_step=first)

    def is_gone(self) -> bool:
        return not os.path.exists(self._path)

    def reopen(self) -> None:
        """Makes the file, if need be with its folder. TensorBoard's file cannot be made again, and is given up."""
        self.close()
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            if self._path.stat().st_size < self._closed_bytes:  # Someone removed it, or copied only part.
                self._closed_bytes = self._path.read_bytes().rfind(b"\n") + 1
        self.add([])

    def add(self, rows: list[Row]) -> None:
        self._write(([self._last] if self._last else []) + rows)
        for row in rows:
            self._plot(row, row)

    def amend(self, values: Row) -> None:
        if self._last:
            self._write([self._last | values])
            self._plot(self._last, values)

    def _write(self, rows: list[Row]) -> None:
        lines = [json.dumps({"version": VERSION} | {k: _plain(v) for k, v in row.items()}) + "\n" for row in rows]
        with writing(self._path), self._path.open("r+b") as file:
            file.seek(self._closed_bytes)
            file.write("".join(lines).encode())
            file.truncate()
        self._closed_bytes += sum(map(len, lines[:-1]))
        self._last = rows[-1] if rows else None

    def _plot(self, row: Row, values: Row) -> None:
        for name, value in values.items() if self._board else ():
            if isinstance(value, float) and name != "epoch":
                self._board.add_scalar(f"{row['phase']}/{name}", value, row["step"])

    def state(self) -> dict[str, Any]:
        """For a checkpoint, which must not reach the disk before the lines that it counts."""
        with writing(self._path), self._path.open("r+b") as file:
            os.fsync(file.fileno())
        return {"bytes": self._closed_bytes, "last": self._last}

    def close(self) -> None:
        if self._board:
            with suppress(OSError):
                self._board.close()
        self._board = None
