"""A run that was stopped ends byte for byte like one that never was."""

import io
import os
import random
import shutil
import signal
import time
import zipfile
from ast import literal_eval
from functools import partial

import pytest
import torch

from zoo.job import settling
from zoo.training.trainer import ModelRunner

from .jobs import (
    FIXED,
    SEARCH,
    SPACE,
    before_step,
    rows,
    saved_steps,
    snapshot,
    summary,
    train_here,
    wait_for,
    weights,
)

EVERYTHING = ["--ema-decay", 0.9, "--mixup", 0.4, "--cutmix", 1, "--dropout", 0.2, "--rand-augment", "rand-m5"]
EVERYTHING += ["--accumulate", 2, "--clip-grad", 1, "--checkpoint-activations"]
VARIANTS = {
    "compare": [*SEARCH, *EVERYTHING, "--epochs", 3, "--arch-every", 1],
    "full": [*SEARCH, "--estimator", "full", *EVERYTHING],
    "two-path": [*SEARCH, "--estimator", "two-path", "--optimizer", "nesterov", "--amp", "fp16"],
    "reinforce": [*SEARCH, "--estimator", "reinforce", "--optimizer", "lamb", "--schedule", "multistep"],
    "evolution": [*SEARCH, "--estimator", "evolution", "--population", 3, "--generations", 4],
    "stochastic-depth": [*FIXED, "--epochs", 1.5, "--accumulate", 2, "--route-per-micro-batch", "--ema-decay", 0.9],
}


def assert_same_run(stopped, whole):
    assert weights(stopped) == weights(whole)
    assert rows(stopped) == rows(whole)
    assert [row["step"] for row in rows(stopped)] == list(range(1, summary(whole)["steps"] + 1))
    assert summary(stopped)["accuracy"] == summary(whole)["accuracy"]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_run_stopped_every_few_steps_ends_the_same(name, shapes, tmp_path, monkeypatch):
    flags = [
        *VARIANTS[name],
        *["--finetune-epochs", 1.2] * (name != "stochastic-depth"),
        "--data",
        shapes,
        "--resume",
        "--output",
    ]
    assert train_here(*flags, tmp_path / "whole") == 0
    assert summary(tmp_path / "whole")["resumed_from_step"] == 0
    stops = []
    while True:
        with monkeypatch.context() as patches:
            before_step(3 + len(stops) % 2, lambda: os.kill(os.getpid(), signal.SIGTERM), patches.setattr)
            if (code := train_here(*flags, tmp_path / "stopped")) == 0:
                break
        assert code == 128 + signal.SIGTERM
        stops.append(saved_steps(tmp_path / "stopped")[-1])
    phases = {row["step"]: row["phase"] for row in rows(tmp_path / "whole")}
    assert {phases[step] for step in stops} >= set(phases.values()) - {"warmup"}
    assert summary(tmp_path / "stopped")["resumed_from_step"] == stops[-1]
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def die_in_a_write(number):
    original, calls = torch.save, []

    def save(state, file, *args, **kwargs):
        original(state, file, *args, **kwargs)
        if "progress" in state:
            calls.append(1)
            if len(calls) == number:
                file.truncate(file.tell() // 2)
                file.flush()
                os.killpg(0, signal.SIGKILL)

    torch.save = save


def test_kill_9_at_any_moment_changes_nothing(jobs, shapes, tmp_path):
    flags = [*SEARCH, *EVERYTHING, "--data", shapes, "--save-every", 3, "--log-every", 2, "--resume", "--output"]
    jobs.run(*flags, "whole")
    killed, moments = tmp_path / "killed", random.Random(0)
    assert jobs.start(*flags, killed, patch=partial(die_in_a_write, 2)).wait() == -signal.SIGKILL
    assert list(killed.glob("checkpoints/.*.partial"))
    total = summary(tmp_path / "whole")["steps"]
    for step in (3, 9, 15, total):
        job = jobs.start(*flags, killed)
        wait_for(lambda: max(saved_steps(killed), default=0) >= step)  # noqa: B023
        time.sleep(moments.uniform(0, 0.1))
        job.kill()
    jobs.run(*flags, killed)
    assert_same_run(killed, tmp_path / "whole")
    assert len(list((killed / "checkpoints").iterdir())) == 2


def record(path):
    """Notes each step's images and route, on each rank."""
    original = ModelRunner.accumulate

    def accumulate(self, images, *args, **kwargs):
        result = original(self, images, *args, **kwargs)
        with open(f"{path}.{os.environ.get('RANK', 0)}", "a") as file:
            print((list(self._router.route.values()), images.flatten(1).sum(1).round().tolist()), file=file)
        return result

    ModelRunner.accumulate = accumulate


def record_and_stop(path):
    record(path)
    before_step(3, lambda: os.kill(os.getpid(), signal.SIGTERM))


def global_steps(path, ranks):
    shares = [map(literal_eval, path.with_suffix(f".{rank}").read_text().splitlines()) for rank in range(ranks)]
    return [(step[0][0], [image for _, images in step for image in images]) for step in zip(*shares, strict=True)]


def test_other_ranks_continue_with_the_same_routes_and_global_batches(jobs, shapes, tmp_path):
    flags = [*FIXED, "--epochs", 1.2, "--data", shapes, "--resume", "--output"]
    jobs.run(*flags, "whole", nproc=1, patch=partial(record, tmp_path / "one"))
    jobs.run(*flags, "moved", nproc=2, patch=partial(record_and_stop, tmp_path / "two"), code=143)
    jobs.run(*flags, "moved", nproc=3, patch=partial(record, tmp_path / "three"))
    before, after = global_steps(tmp_path / "two", 2), global_steps(tmp_path / "three", 3)
    assert before and after and before + after == global_steps(tmp_path / "one", 1)
    assert len({tuple(route) for route, _ in after}) > 1
    assert (summary(tmp_path / "moved")["world_size"], summary(tmp_path / "moved")["resumed_from_step"]) == (
        3,
        len(before),
    )


@pytest.fixture(scope="module")
def finished(shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished") / "run"
    assert train_here(*SEARCH, "--data", shapes, "--save-every", 5, "--output", folder) == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def flip_a_weight(data):
    largest = max(zipfile.ZipFile(io.BytesIO(data)).infolist(), key=lambda e: ("/data/" in e.filename, e.file_size))
    at = data.index(zipfile.ZipFile(io.BytesIO(data)).read(largest))
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize("damage", [lambda data: data[:1000], lambda data: b"", flip_a_weight])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(run, finished, damage, capsys):
    earlier, newest = saved_steps(run)
    path = next(run.glob(f"checkpoints/*{newest}.pt"))
    path.write_bytes(damage(path.read_bytes()))
    assert train_here("--resume", "--output", run) == 0
    assert f"{path} is damaged" in capsys.readouterr().err
    assert summary(run)["resumed_from_step"] == earlier
    assert_same_run(run, finished)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_checkpoints_that_would_run_code_are_refused_and_kept(run, tmp_path, capsys):
    for path in run.glob("checkpoints/*"):
        torch.save({"version": 1, "model": Bomb(str(tmp_path / "ran"))}, path)
    before = snapshot(run)
    assert train_here("--resume", "--output", run) == 2
    assert "no earlier checkpoint can be read" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
    assert snapshot(run) == before


def test_a_checkpoint_of_a_later_release_is_refused(run, capsys):
    torch.save({"version": 3}, run / "checkpoints" / "step-000000099.pt")
    assert train_here("--resume", "--output", run) == 2
    assert "version is 3, but this release reads up to 2; upgrade" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "sd_resnet20"], "--model was proxyless and is now sd_resnet20"),
        (["--space", SPACE.replace("head: 16", "head: 24")], "head was 16 and is now 24"),
        (["--batch-size", 6], "--batch-size was 12 and is now 6"),
        (["--image-size", 16], "--image-size was 12 and is now 16"),
        (["--epochs", 3], "the supernet has finished training"),
        (["--data", "sample"], "new classes"),
    ],
)
def test_a_changed_run_is_refused_naming_the_difference(run, flags, message, capsys):
    before = snapshot(run)
    assert train_here("--resume", "--output", run, *flags) == 2
    assert message in capsys.readouterr().err
    assert snapshot(run) == before


def test_moved_data_resumes_and_changed_data_does_not(run, shapes, tmp_path, capsys):
    moved = shutil.copytree(shapes, tmp_path / "moved")
    assert train_here("--resume", "--output", run, "--data", moved) == 0
    (moved / "train" / "down" / "3.png").unlink()
    assert train_here("--resume", "--output", run, "--data", moved) == 2
    assert "class 'down' had 39 images and has 38" in capsys.readouterr().err


def test_an_edited_model_config_is_refused(finished, shapes, tmp_path, capsys):
    config = shutil.copy(finished / "model" / "config.json", tmp_path / "net.json")
    flags = ["--model", config, "--scratch", "--data", shapes, "--epochs", 1, "--workers", 0, "--resume"]
    assert train_here(*flags, "--output", tmp_path / "again") == 0
    config.write_text(config.read_text().replace("stem8s2", "stem8s1"))
    assert train_here(*flags, "--output", tmp_path / "again") == 2
    assert "the model has changed. Its blocks was stem8s2" in capsys.readouterr().err


def test_resuming_a_finished_run_only_reports_it(run, capsys):
    before = snapshot(run)
    assert train_here("--resume", "--output", run) == 0
    assert "Accuracy:" in capsys.readouterr().out
    assert snapshot(run) == before


def test_a_finished_run_can_be_trained_for_longer(run, finished):
    assert train_here("--resume", "--output", run, "--finetune-epochs", 3, "--finetune-lr", 1e-4) == 0
    earlier = rows(finished)
    assert rows(run)[: len(earlier)] == earlier
    assert summary(run)["steps"] == len(rows(run)) > len(earlier)
    assert 0 < rows(run)[len(earlier)]["lr"] < 1e-4


def test_resume_with_no_output_continues_the_newest_run_of_the_model(finished, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "proxyless-20250101-000000").mkdir(parents=True)
    (tmp_path / "runs" / "proxyless_mobile-20270101-000000").mkdir()
    shutil.copytree(finished, tmp_path / "runs" / "proxyless-20260101-000000")
    assert train_here("--model", "proxyless", "--resume") == 0
    assert f"Resuming from step {summary(finished)['steps']}" in capsys.readouterr().out


def never_trim():
    """A run that measured its own table also times its result, which a run that is given the table does not."""
    settling._TRIMS = 0


def test_a_measured_table_and_its_budget_carry_over(jobs, shapes, tmp_path):
    flags = [*(flag for flag in SEARCH if flag not in ("--latency-table", "macs")), "--data", shapes, "--output", "run"]
    jobs.run(*flags, patch=partial(record_and_stop, tmp_path / "steps"), code=143)
    table = (tmp_path / "run" / "latency.json").read_bytes()
    (tmp_path / "run" / "latency.json").unlink()
    assert "Measuring" not in jobs.run(*flags, "--resume", patch=never_trim)
    assert (tmp_path / "run" / "latency.json").read_bytes() == table
    jobs.run(*flags, "--latency-table", "run/latency.json", "--output", "whole")
    assert_same_run(tmp_path / "run", tmp_path / "whole")
