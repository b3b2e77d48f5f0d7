"""The training loop, with its logs, validation, checkpoints and stops. Every method is a collective."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import router
from zoo.errors import InputError
from zoo.runs import checkpoints
from zoo.runs.folder import METRICS, lock_identity
from zoo.runs.metrics import Metrics, Row
from zoo.tasks import Score
from zoo.training import advice
from zoo.training.context import Context
from zoo.training.phase import Phase, PhaseRunner
from zoo.training.scoring import score
from zoo.training.world import Stopped, requested_stop
from zoo.util.console import Console

MAX_SKIPS = 10  # In a row.
MAX_FP16_SKIPS = 30  # Its scale starts high, and halves with each.
_VALIDATIONS = 20
_SKIPS = ("skipped", "arch_skipped")
_SOUND_LOSS = 10  # Times the first loss, or times 1. Above it, a run counts as diverging.
Callback = Callable[[Row, nn.Module], object]


@dataclass
class Progress:
    """Where a run stands. It is the same on every rank, and is stored in each checkpoint."""

    step: int = 0
    phase: str = ""
    phase_step: int = 0
    validated: int = -1  # The phase step of the last validation.
    stale: int = 0  # Validations since the best.
    best: dict[str, Any] | None = None
    streaks: dict[str, int] = field(default_factory=dict)
    skipped_steps: int = 0
    sound_step: int = 0  # The last whose weights went on to take a finite step at an ordinary loss.
    first_loss: float | None = None
    seconds: float = 0.0
    found: dict[str, Any] = field(default_factory=dict)  # What a search has found, for the summary.


class Loop:
    """Drives the phases of one run, and holds its `progress`."""

    def __init__(
        self,
        context: Context,
        console: Console,
        folder: Path,
        constants: dict[str, Any],
        saved: dict[str, Any] | None,
        began: float,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        """`constants` go into every checkpoint. `saved` is the one to continue from. The job `began` earlier."""
        self._context, self._world, self._console, self._folder = context, context.world, console, folder
        self._constants, self._callbacks = constants, callbacks
        self.progress = Progress(**saved["progress"]) if saved else Progress()
        self._began = began - self.progress.seconds
        self._saved_at: tuple[int, int] | None = self._position() if saved else None
        self._rows: list[Row] = []
        self._metrics: Any = None
        self._lock, self._lost = lock_identity(folder), False  # Only rank 0 sees the folder.
        with self._world.raise_on_all_ranks():
            if self._world.rank == 0:
                self._metrics = Metrics(folder, saved and saved["metrics"], context.settings.tensorboard)

    def _position(self) -> tuple[int, int]:
        return self.progress.step, self.progress.validated

    @property
    def saved_step(self) -> int:
        return self._saved_at[0] if self._saved_at else 0

    def seconds(self) -> float:
        return time.monotonic() - self._began

    def run(self, phase: Phase, runner: PhaseRunner) -> None:
        """Takes `runner` from where the run stands to the end of the phase."""
        settings, progress = self._context.settings, self.progress
        verdict, between = None, self._context.per_epoch
        if settings.keep == "last":  # Validations then choose nothing, and only show the curve.
            between *= -(-phase.steps // (between * _VALIDATIONS)) or 1
        if not progress.phase_step:
            progress.streaks.pop("arch_skipped", None)  # No later phase would end it.
        self.save(runner)  # Only a new run has something to save here: its settings, its table and its weights.
        while True:
            at, over = progress.phase_step, progress.phase_step >= phase.steps
            with self._saving_first(runner):
                if not over:
                    (verdict or self._look_ahead(runner, at))()
                if phase.final and at > progress.validated and (over or at % between == 0):
                    self._validate(phase, runner)
            if over:
                break
            if phase.final and settings.patience and progress.stale >= settings.patience:
                self._console.say(f"Stopping early: no better validation in {progress.stale} epochs.")
                break
            # The answer is read after this step, so that no rank waits for it.
            verdict = self._look_ahead(runner, at + 1) if at + 1 < phase.steps else None
            with self._saving_first(runner):
                row = self._take_step(runner, at)
            progress.step, progress.phase_step = progress.step + 1, at + 1
            self._rows.append({"step": progress.step, "phase": phase.name} | row)
            if progress.step % settings.log_every == 0 or not phase.lr:
                self._log(runner)
            if progress.step % settings.save_every == 0:
                self.save(runner)
        self.save(runner)
        with self._saving_first(runner):
            self._world.vote(self._loss_of_folder())()

    def _take_step(self, runner: PhaseRunner, at: int) -> Row:
        return runner.step(at)

    def _loss_of_folder(self) -> InputError | None:
        gone = f"{self._folder}, or its {METRICS}, was deleted or moved while the run was going."
        return InputError(f"{gone} The run has saved a new checkpoint there, and stopped.") if self._lost else None

    def _look_ahead(self, runner: PhaseRunner, step: int) -> Callable[[], None]:
        problem: Exception | None = requested_stop() or self._loss_of_folder()
        try:
            runner.fetch(step)
        except InputError as error:
            problem = error
        return self._world.vote(problem)

    @contextmanager
    def _saving_first(self, runner: PhaseRunner) -> Iterator[None]:
        """Around code that raises on all ranks, between two steps."""
        try:
            yield
        except (Stopped, InputError) as error:
            if not isinstance(error, _CannotSave):
                if any(self._world.gather(self._lost)):
                    self._saved_at = None
                self.save(runner)
            raise

    @contextmanager
    def saying_how_to_resume(self) -> Iterator[None]:
        """Around the whole run. Between its phases and after them, the last checkpoint is up to date."""
        try:
            yield
        except (Stopped, InputError) as error:
            if self._saved_at and not isinstance(error, _CannotSave):
                self._console.stop()
                self._console.say(f"Saved step {self.saved_step}. Continue with: {advice.resume_flags(self._folder)}")
            raise

    def _scores(self, model: Any) -> tuple[Score, dict[str, Score]]:
        """The model's score and, if it has `scored_routes` as a slimmable network does, each one's by name."""
        context, scores = self._context, {}
        if not hasattr(model, "scored_routes"):
            return score(context, model, context.data.val), {}
        for name, route in model.scored_routes().items():
            with model.router.replay(route):
                scores[name] = score(context, model, context.data.val)
        return scores[name], scores

    def _validate(self, phase: Phase, runner: PhaseRunner) -> None:
        progress, values = self.progress, Row()
        self._log(runner)
        scores, told = {name: self._scores(model) for name, model in runner.contenders().items()}, []
        if self._context.settings.keep == "last" or not (progress.validated or phase.keeps_start):
            progress.best = None
        progress.validated, progress.stale = progress.phase_step, progress.stale + 1
        for name, (result, by_route) in scores.items():
            values |= result.figures(name)
            for route, each in by_route.items():
                values |= each.figures(f"{name}_{route}")
            told += [f"{name} {route} {each}" for route, each in by_route.items()] or [f"{name} {result}"]
            # The epoch that is kept must serve every width.
            best, mean = progress.best, Score.mean(by_route.values()) if by_route else result
            if best is None or mean.beats(Score(*best.get("mean", best["score"]))):
                state = runner.contenders()[name].state_dict()
                weights = {key: value.to("cpu", copy=True) for key, value in state.items()}
                progress.best = {"score": list(result), "step": progress.step, "ema": name == "ema", "weights": weights}
                progress.best |= {"mean": list(mean)} if by_route else {}
                progress.stale = 0
        if progress.found and not progress.phase_step:
            progress.found["inherited_accuracy"] = scores["val"][0].accuracy
        self._write(lambda: self._metrics.amend(values))
        self._call_back([{"step": progress.step, "phase": progress.phase} | values], runner)
        epoch = progress.phase_step / self._context.per_epoch
        self._console.say(f"{progress.phase} epoch {epoch:.4g}: {', '.join(told)}")

    def _call_back(self, rows: list[Row], runner: PhaseRunner) -> None:
        for row in rows:
            for callback in self._callbacks:
                callback(dict(row), runner.model)

    def _log(self, runner: PhaseRunner) -> None:
        """The one place where a weight step's results are read from the device."""
        rows, self._rows = self._rows, []
        if not rows:
            return
        _read_tensors(rows, self._context)
        progress, limit = self.progress, MAX_FP16_SKIPS if self._context.amp_dtype == torch.float16 else MAX_SKIPS
        worst = 0
        for row in rows:
            for key in _SKIPS:
                if key in row:
                    progress.streaks[key] = progress.streaks.get(key, 0) + 1 if row[key] else 0
                    worst = max(worst, progress.streaks[key])
                    if row.pop(key):
                        row[key], progress.skipped_steps = True, progress.skipped_steps + 1
            if progress.first_loss is None and math.isfinite(row["loss"]):
                progress.first_loss = abs(row["loss"])
            if abs(row["loss"]) < _SOUND_LOSS * max(1, progress.first_loss or 0) and not any(progress.streaks.values()):
                progress.sound_step = row["step"] - 1
        self._write(lambda: self._metrics.add(rows))
        self._call_back(rows, runner)
        figures = f"loss {sum(row['loss'] for row in rows) / len(rows):.3f}"
        if "expected_cost" in rows[-1]:
            figures += f", expected {rows[-1]['expected_cost']:.4g} {self._constants['cost_unit']}"
        self._console.progress(progress.phase, progress.step, figures)
        if worst >= limit:
            left = self._world.broadcast_from_rank0(lambda: checkpoints.go_back(self._folder, progress.sound_step))
            ever_finite = progress.streaks.get("skipped", 0) < progress.step
            remedy = advice.diverged(self._context.settings, self._folder, left, ever_finite)
            streak = f"in {worst} steps in a row, up to step {progress.step}"
            raise _CannotSave(f"the loss or its gradient was not finite {streak}. {remedy}")

    def _write(self, function: Callable[[], object]) -> None:
        try:
            self._world.on_rank0(lambda: self._write_here(function))
        except InputError as error:
            raise _CannotSave(str(error)) from None

    def _write_here(self, function: Callable[[], object]) -> None:
        """A folder that has gone is made again, so that the run can save before it stops."""
        if lock_identity(self._folder) not in (self._lock, None):
            raise InputError(f"{self._folder} was deleted or moved, and another run has it now. This one has stopped.")
        try:
            if self._metrics.is_gone():
                self._lost = True
                self._metrics.reopen()
            function()
        except InputError as error:
            raise InputError(advice.cannot_write(error, self._folder)) from None

    def save(self, runner: PhaseRunner) -> None:
        if self._saved_at == self._position():
            return
        self._log(runner)
        router.verify(runner.model, self._world.group)
        corrupt = sorted(set().union(*self._world.gather(self._context.corrupt)))
        self.progress.seconds = self.seconds()

        def write() -> None:
            state = {"model": runner.model.state_dict(), "learner": runner.state_dict(), "corrupt": corrupt}
            state |= {"progress": vars(self.progress), "metrics": self._metrics.state()}
            checkpoints.save(self._folder, self.progress.step, self._constants | state, self.progress.sound_step)

        self._write(write)
        self._saved_at = self._position()

    def close(self) -> None:
        self._console.stop()
        if self._metrics is not None:
            self._metrics.close()


class _CannotSave(InputError):
    """Ends the run with no further checkpoint."""


def _read_tensors(rows: list[Row], context: Context) -> None:
    """Replaces each tensor by its mean over the ranks, with one collective and one copy to the host."""
    places = [(row, key) for row in rows for key, value in row.items() if isinstance(value, Tensor)]
    if places:
        flat = torch.cat([row[key].reshape(-1).float() for row, key in places])
        values = iter((context.world.sum(flat) / context.world.size).tolist())
        for row, key in places:
            row[key] = [next(values) for _ in range(row[key].numel())] if row[key].ndim else next(values)
