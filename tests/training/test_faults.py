"""What happens when something dies, on real processes."""

import errno
import os
import resource
import shutil
import signal
import sys
import time
from functools import partial

import pytest
import safetensors.torch
import torch

from zoo.data import batches
from zoo.job import launch
from zoo.training.trainer import ModelRunner, PhaseTrainer
from zoo.training.world import World

from .jobs import FIXED, SEARCH, before_step, processes, rows, saved_steps, snapshot, summary, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


def start_endless(jobs, shapes, *flags):
    job = jobs.start(*SEARCH, "--epochs", 10_000, "--data", shapes, "--output", "run", "--log-every", 1, *flags)
    metrics = jobs.folder / "run" / "metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") > 3)
    return job


SIGNALS = {
    "SIGTERM to the launcher": (signal.SIGTERM, lambda job, number: os.kill(job.pid, number)),
    "SIGTERM to one rank": (signal.SIGTERM, lambda job, number: os.kill(job.ranks()[1], number)),
    "a closed terminal": (signal.SIGHUP, lambda job, number: os.killpg(job.pid, number)),
    "Ctrl-C": (signal.SIGINT, lambda job, number: os.killpg(job.pid, number)),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_a_signal_saves_and_ends_every_rank(jobs, shapes, name):
    job = start_endless(jobs, shapes, "--workers", 1)
    number, send = SIGNALS[name]
    send(job, number)
    assert job.wait(25) == 128 + number
    step = rows(jobs.folder / "run")[-1]["step"]
    assert saved_steps(jobs.folder / "run") == [0, step]
    assert job.output.count(f"Saved step {step}.") == 1
    assert "Traceback" not in job.output
    wait_for(lambda: not processes(job.log), 10)


@pytest.mark.parametrize("victim", ["rank 0", "rank 1", "launcher"])
def test_a_killed_process_ends_the_job_with_no_orphans(jobs, shapes, victim):
    job = start_endless(jobs, shapes, "--workers", 1)
    assert len(job.ranks()) >= 4  # With the loaders.
    os.kill(job.pid if victim == "launcher" else job.ranks()[int(victim[-1])], signal.SIGKILL)
    assert job.wait(60) != 0
    wait_for(lambda: not processes(job.log), 10)
    assert victim == "launcher" or f"{victim} was killed by SIGKILL" in job.output
    assert "Traceback" not in job.output


def test_a_run_that_lost_a_loading_process_says_so_and_resumes(jobs, shapes):
    job = start_endless(jobs, shapes, "--workers", 1, "--nproc", 1, "--warmup-epochs", 0)
    os.kill(job.ranks()[0], signal.SIGKILL)
    assert job.wait(60) == 1
    assert "lower --workers. Continue with --resume" in job.output and "Traceback" not in job.output
    jobs.run("--resume", "--output", "run", "--workers", 0, "--epochs", 1, "--finetune-epochs", 0, nproc=1)


def lose_rank_1_between_slow_polls():
    launch.LaunchConfig = partial(launch.LaunchConfig, monitor_interval=2)
    total = World.sum

    def dying(self, *args):
        if self.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return total(self, *args)

    World.sum = dying


def test_the_killed_rank_is_named_and_not_the_one_that_lost_it(jobs, shapes):
    flags = [*FIXED, "--data", shapes, "--output", "run"]
    assert "rank 1 was killed by SIGKILL" in jobs.run(*flags, patch=lose_rank_1_between_slow_polls, code=137)


def test_a_frozen_rank_is_given_up_after_the_timeout(jobs, shapes):
    def ended():
        return "cannot go on with the others" in job.output

    job = start_endless(jobs, shapes, "--timeout", 10)  # It covers the healthy start too.
    os.kill(job.ranks()[1], signal.SIGSTOP)
    wait_for(ended, 36)


def test_torchrun_restarts_a_job_that_lost_a_rank(jobs, shapes):
    options, run = (
        ["--standalone", "--local-addr=localhost", "--nproc-per-node=2", "--max-restarts=1"],
        jobs.folder / "run",
    )
    flags = [*SEARCH, "--finetune-epochs", 10, "--data", shapes, "--save-every", 4, "--resume", "--output", run]
    job = jobs.torchrun(options, *flags)
    wait_for(lambda: max(saved_steps(run), default=0) >= 4, 150)
    os.kill(job.ranks()[-1], signal.SIGKILL)
    assert job.wait(200) == 0, job.output
    assert summary(run)["resumed_from_step"] >= 4
    assert [row["step"] for row in rows(run)] == list(range(1, summary(run)["steps"] + 1))


def poison(steps, how):
    """On one rank alone: for images the first, whose statistics the others take. Stores each step's model."""
    accumulate, step, taken = ModelRunner.accumulate, PhaseTrainer.step, [0]

    def poisoned(self, images, targets, loss_of, *args, **kwargs):
        if os.environ["RANK"] == {"loss": "1", "images": "0"}[how] and taken[0] in steps:
            if how == "loss":  # Its gradient is finite.
                return accumulate(self, images, targets, lambda *a: loss_of(*a) + float("inf"), *args, **kwargs)
            images = images * float("nan")
        return accumulate(self, images, targets, loss_of, *args, **kwargs)

    def stored(self, at):
        taken[0] += 1
        row = step(self, at)
        state = {key: value for key, value in self.model.state_dict().items() if key != "router.stream"}
        torch.save(state, f"state.{taken[0]}.{os.environ['RANK']}")
        return row

    ModelRunner.accumulate, PhaseTrainer.step = poisoned, stored


@pytest.mark.parametrize(("how", "optimizer"), [("loss", "adamw"), ("images", "nesterov"), ("images", "lamb")])
def test_a_bad_loss_on_one_rank_makes_all_skip_the_step(jobs, shapes, how, optimizer):
    flags = [*FIXED, "--epochs", 1, "--optimizer", optimizer, "--data", shapes, "--output", "run"]
    assert "skipped 2 steps" in jobs.run(*flags, patch=partial(poison, (1, 4), how))
    assert [row["step"] for row in rows(jobs.folder / "run") if row.get("skipped")] == [1, 4]
    for rank in range(2):
        before, skipped, after = (torch.load(jobs.folder / f"state.{step}.{rank}") for step in (3, 4, 5))
        assert all(torch.equal(before[key], skipped[key]) for key in before)
        assert not torch.equal(skipped["classifier.weight"], after["classifier.weight"])
        assert all(tensor.isfinite().all() for tensor in after.values())


def test_a_bad_architecture_step_is_skipped_too(jobs, shapes):
    jobs.run(*SEARCH, "--estimator", "full", "--data", shapes, "--output", "run", patch=partial(poison, (5,), "images"))
    assert [row["step"] for row in rows(jobs.folder / "run") if row.get("arch_skipped")] == [5]
    supernet = safetensors.torch.load_file(jobs.folder / "run" / "supernet" / "model.safetensors")
    assert all(tensor.isfinite().all() for tensor in supernet.values())


def test_all_stop_after_several_bad_steps_in_a_row(jobs, shapes):
    flags = [*SEARCH, "--epochs", 100, "--data", shapes, "--output", "run"]
    output = jobs.run(*flags, patch=partial(poison, range(4, 999), "loss"), code=2)
    assert output.count("error: the loss or its gradient was not finite") == 1
    assert rows(jobs.folder / "run")[-1]["step"] <= 20


def fill_the_disk():
    """Past this size a write fails, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    before_step(5, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))


def test_a_full_disk_keeps_the_last_good_checkpoint(jobs, shapes):
    flags = [*SEARCH, "--data", shapes, "--output", "run", "--save-every", 4, "--resume"]
    output = jobs.run(*flags, patch=fill_the_disk, code=2)
    assert f"step-000000008.pt: {os.strerror(errno.EFBIG)}. The last checkpoint is intact" in output
    assert sorted(path.name[-6:] for path in (jobs.folder / "run" / "checkpoints").iterdir()) == ["002.pt", "004.pt"]
    jobs.run(*flags)
    assert summary(jobs.folder / "run")["resumed_from_step"] == 4


def test_a_second_run_on_a_live_folder_is_refused(jobs, shapes):
    job = start_endless(jobs, shapes)
    assert "in use by a run or an export that is still going" in jobs.run("--resume", "--output", "run", code=2)
    steps = (jobs.folder / "run" / "metrics.jsonl").read_text().count("\n")  # Its last line may be half written.
    time.sleep(0.2)
    os.kill(job.pid, signal.SIGTERM)
    job.wait()
    assert [row["step"] for row in rows(jobs.folder / "run")][: steps + 1] == list(range(1, steps + 2))


def drift():
    step = PhaseTrainer.step

    def drifting(self, at):
        if at == 1 and os.environ["RANK"] == "1":
            self.model.classifier.bias.data += 1e-6
        return step(self, at)

    PhaseTrainer.step = drifting


def test_ranks_that_disagree_write_no_checkpoint(jobs, shapes):
    output = jobs.run(*FIXED, "--data", shapes, "--output", "run", "--save-every", 2, patch=drift, code=1)
    assert "classifier.bias on rank 1 differs" in output
    assert saved_steps(jobs.folder / "run") == [0]


def damage_after_the_start(path):
    batches.MAX_KEPT_BYTES = 0  # As for a large data set, whose files are read again in each epoch.
    before_step(1, lambda: path.write_bytes(b"rubbish"))


@pytest.mark.parametrize("name", ["train/down/7.png", "val/plain/4.png", "test/plain/3.png"])
def test_a_corrupt_image_is_named_then_skipped_and_counted(jobs, shapes, name):
    data = shutil.copytree(shapes, jobs.folder / "data")
    flags = [*FIXED, "--data", data, "--output", "run", "--resume"]
    output = jobs.run(*flags, patch=partial(damage_after_the_start, data / name), code=2)
    assert output.count(str(data / name)) == 1
    before = snapshot(data)
    assert "skipped 1 unreadable" in jobs.run(*flags, "--skip-corrupt")
    result = summary(jobs.folder / "run")
    assert (result["skipped_files"], result["eval_images"]) == (1, 12 - name.startswith("test"))
    assert result["resumed_from_step"] > 0
    assert snapshot(data) == before
