"""Each message that tells the user what to do, and then the run that does it."""

import os
import re
import shlex
import shutil
import signal
from functools import partial

import pytest
import torch
from torch import nn

import router
import zoo
from zoo.cli import main
from zoo.errors import InputError
from zoo.models.cifar_resnet import CifarResNet
from zoo.runs import checkpoints
from zoo.tasks import Task

from .jobs import FIXED, SEARCH, before_step, rows, saved_steps, snapshot, summary, train_here, write_shapes

BRIEF = [*SEARCH, "--epochs", 0.5, "--finetune-epochs", 0.5]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def stop(number=signal.SIGTERM):
    os.kill(os.getpid(), number)


def advised(said):
    """The flags that a message ends with."""
    return shlex.split(re.findall(r"with: (--resume .*)", said)[-1])


REFUSALS = {
    "one budget": (
        [*BRIEF, "--target-ms", 9],
        "budget is --target-macs, not --target-ms",
        [*BRIEF, "--target-macs", 9],
    ),
    "a supernet": (
        [*FIXED, "--target-macs", 9],
        "such as proxyless",
        [*BRIEF, "--model=proxyless", "--target-macs", 9],
    ),
    "an optimizer": ([*BRIEF, "--optimizer", "adamww"], "did you mean 'adamw'", [*BRIEF, "--optimizer", "adamw"]),
    "RandAugment": (
        [*BRIEF, "--rand-augment", "m9"],
        "rand-m9-n2-mstd0.5",
        [*BRIEF, "--rand-augment=rand-m9-n2-mstd0.5"],
    ),
    "a batch size": (
        [*BRIEF, "--image-size", 1, "--batch-size", 2, "--accumulate", 2],
        "Give a --batch-size of 4 or more",
        [*BRIEF, "--image-size", 1, "--batch-size", 4, "--accumulate", 2],
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refused_start_works_as_advised(train, name):
    wrong, advice, right = REFUSALS[name]
    assert advice.replace("'", "") in train(2, *wrong).replace("'", "")
    train(0, *right)


def test_too_few_images_are_enough_with_as_many_more_as_advised(train, shapes, tmp_path):
    data = write_shapes(tmp_path / "few", [("train", 1)])
    for index in range(int(re.search(r"Add at least (\d+)", train(2, *BRIEF, data=data))[1])):
        shutil.copy(shapes / f"train/down/{10 + index}.png", data / f"train/down/more{index}.png")
    train(0, *BRIEF, data=data)


def test_a_model_for_one_image_size_runs_at_another_as_advised(shapes, tmp_path):
    model = nn.Sequential(nn.Flatten(), router.Choice([nn.Linear(8 * 8, 3), nn.Linear(8 * 8, 3)], [1, 2]))
    settings = {"epochs": 0.2, "finetune_epochs": 0, "batch_size": 12, "workers": 0, "device": "cpu"}
    with pytest.raises(zoo.InputError, match="Try another --image-size"):
        zoo.search(model, shapes, output=tmp_path, **settings)
    assert zoo.search(model, shapes, output=tmp_path, image_size=8, **settings).summary["steps"]


def test_a_model_that_views_its_maps_runs_with_flatten(shapes, tmp_path):
    class Net(nn.Sequential):
        def forward(self, x):
            return self[2](self.flat(self[1](self[0](x))))

    model = Net(nn.Conv2d(1, 2, 6, 6), router.Choice([nn.ReLU(), nn.Identity()], costs=[2, 1]), nn.Linear(8, 3))
    search = partial(zoo.search, model, shapes, epochs=1, finetune_epochs=1, device="cpu", workers=0, output=tmp_path)
    model.flat = lambda x: x.view(len(x), -1)
    with pytest.raises(InputError, match="use flatten or reshape"):
        search()
    model.flat = partial(torch.flatten, start_dim=1)
    assert search(quiet=True).summary["steps"]


def test_a_refused_resume_goes_on_in_each_way_that_is_named(train, run, capsys):
    train(143, *BRIEF, at_step=(2, stop))
    assert main(["export", "run", "--onnx"]) == 2
    unfinished = shlex.split(capsys.readouterr().err.partition("continue it: zoo ")[2])
    assert "Give --resume to continue it, or another --output" in train(2, *BRIEF)
    said = train(2, *BRIEF, "--resume", "--batch-size", 6)
    assert "give another --output folder. To use less memory, raise --accumulate" in said
    train(0, *BRIEF, "--resume", "--batch-size", 6, "--output", "other")
    train(143, *BRIEF, "--resume", "--accumulate", 2, at_step=(1, stop))
    assert main([*unfinished, "--nproc", "1", "--device", "cpu"]) == 0
    assert "--finetune-epochs can still change" in train(2, "--resume", "--epochs", 3)
    steps = summary(run)["steps"]
    train(0, "--resume", "--finetune-epochs", 1)
    assert summary(run)["steps"] > steps == summary(run)["resumed_from_step"]


def test_a_run_whose_checkpoints_are_damaged_goes_on_when_one_is_restored(train, run):
    train(143, *BRIEF, at_step=(2, stop))
    sound = snapshot(run / "checkpoints")
    for name in sound:
        (run / "checkpoints" / name).write_text("damaged")
    assert "Restore one" in train(2, "--resume")
    (run / "checkpoints" / min(sound)).write_bytes(sound[min(sound)])
    assert "Resuming from step" in train(0, "--resume")


@pytest.mark.parametrize("resume", [[], ["--resume"]])
@pytest.mark.parametrize(
    "names", ["config.yaml metrics.jsonl", "latency.json", "report.html", "model/a", "checkpoints/step-5.pt", ".lock"]
)
def test_the_users_own_files_are_never_written_over_and_resume_is_not_advised(train, run, names, resume):
    for name in names.split():
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text("version: 1  # Mine.\n")
    before = snapshot(run)
    said = train(2, *BRIEF, *resume)
    assert "would write over" in said and "--resume" not in said and snapshot(run) == before


def test_a_run_starts_beside_the_users_files_once_those_named_are_moved(train, run):
    run.mkdir()
    for name in ("config.yaml", "metrics.jsonl", "notes.txt"):
        (run / name).write_text("Mine.")
    for name in re.search(r"write over its (.*)\. Move them away", train(2, *BRIEF))[1].split(", "):
        (run / name).rename(run / f"my-{name}")
    train(0, *BRIEF)
    assert list(snapshot(run).values()).count(b"Mine.") == 3


def test_the_users_table_may_lie_in_the_runs_folder(train, run):
    train(0, *BRIEF, "--output", "first")
    run.mkdir()
    (run / "latency.json").write_bytes(mine := (run.parent / "first/latency.json").read_bytes() + b"\n\n")
    train(0, *BRIEF, "--latency-table", "run/latency.json")
    assert (run / "latency.json").read_bytes() == mine


def die(*_):
    raise KeyboardInterrupt


def test_a_run_that_died_before_its_first_checkpoint_starts_again_and_says_so(train, run, monkeypatch):
    with monkeypatch.context() as patches:
        patches.setattr(checkpoints, "save", die)
        train(130, *BRIEF, "--resume")
    assert (run / "config.yaml").exists() and not saved_steps(run)
    assert "run has no checkpoint to resume, so the run starts from step 0" in train(0, *BRIEF, "--resume")


def test_resume_passes_over_the_empty_folder_of_a_launch_that_was_stopped_while_profiling(train, tmp_path, capsys):
    train(143, *BRIEF, "--output", run := tmp_path / "runs/proxyless-20260101-000000", at_step=(2, stop))
    (tmp_path / "runs/proxyless-20260102-000000").mkdir()
    (tmp_path / "runs/proxyless-20260102-000000/.lock").touch()
    assert train_here("--resume") == 0
    assert summary(run)["resumed_from_step"] >= 2


def test_resuming_a_finished_run_with_other_flags_changes_no_file(train, run):
    train(0, *BRIEF)
    before = snapshot(run)
    assert "has finished, and stays as it is" in train(0, "--resume", "--lr", 0.5, "--finetune-epochs", 0.2)
    assert snapshot(run) == before


@pytest.fixture
def small_memory(monkeypatch):
    """The allocator's real error, past 6 images at a time."""
    forward = CifarResNet.forward

    def hungry(self, x):
        torch.empty(1 << 60 if len(x) > 6 and self.training else 0, dtype=torch.uint8)
        return forward(self, x)

    monkeypatch.setattr(CifarResNet, "forward", hungry)


@pytest.mark.parametrize(
    "remedy", [["--batch-size", 6], ["--batch-size", 6, "--resume"], ["--accumulate=2", "--resume"]]
)
def test_a_run_with_too_little_memory_for_its_first_step_goes_on_in_its_folder(train, run, small_memory, remedy):
    said = train(2, *FIXED, "--epochs", 0.2)
    assert "error: out of memory with 12 image(s) of 12 px at a time. Give --accumulate 2 or more, or " in said
    assert "a smaller --batch-size" in said and advised(said) == ["--resume", "--output", "run"]
    train(0, *FIXED, "--epochs", 0.2, *remedy)
    assert summary(run)["steps"] == (3 if "--batch-size" in remedy else 2)


def test_a_run_that_runs_out_of_memory_later_is_advised_only_what_keeps_it(train, run):
    def fail():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    said = train(2, *FIXED, "--epochs", 0.5, "--save-every", 2, at_step=(4, fail))
    assert "--batch-size" not in said
    assert "Give --accumulate 2 or more, or --checkpoint-activations, and" in said
    train(0, "--accumulate", 2, "--checkpoint-activations", *advised(said))
    assert summary(run)["resumed_from_step"] == 2


def run_out_of_memory_on_rank_1():
    before_step(2, lambda: torch.empty(int(os.environ["RANK"]) << 60, dtype=torch.uint8))


def test_one_rank_out_of_memory_ends_the_job_with_its_advice(jobs, shapes):
    said = jobs.run(*FIXED, "--data", shapes, "--output", "run", patch=run_out_of_memory_on_rank_1, code=2)
    assert "error: rank 1: out of memory with 6 image(s)" in said


@pytest.mark.parametrize(("rate", "back_to"), [("--lr", "0"), ("--search-lr", "[34]"), ("--finetune-lr", "2[01]")])
def test_a_diverged_search_goes_back_to_sound_weights_and_finishes_at_a_lower_rate(train, run, rate, back_to):
    flags = [*SEARCH, "--epochs", 3.5, "--finetune-epochs", 3, "--warmup-epochs", 0.5, "--optimizer", "sgd"]
    said = train(2, *flags, "--save-every", 2, "--log-every", 2, rate, 1e12)
    assert f"{rate} (now 1e+12)" in said and re.search(f"continue from step {back_to},", said)
    train(0, rate, 0.01, *advised(said))
    assert [row["step"] for row in rows(run)] == list(range(1, summary(run)["steps"] + 1))
    assert summary(run)["skipped_steps"] == 0 and max(row["loss"] for row in rows(run)) < 3


def test_a_loss_that_was_never_finite_is_not_blamed_on_the_rate(train, monkeypatch):
    monkeypatch.setattr(Task, "loss", lambda _, output, __: output.sum() * float("nan"))
    said = train(2, *FIXED)
    assert "the learning rate is not the cause" in said and "--lr" not in said


@pytest.mark.parametrize(("step", "flags"), [(2, ["--log-every", 1, "--tensorboard"]), (5, []), (6, [])])
def test_a_run_whose_folder_is_deleted_says_so_and_saves_anew(train, run, step, flags):
    said = train(2, *BRIEF, *flags, at_step=(step, partial(shutil.rmtree, run)))
    assert "was deleted or moved" in said and "make room" not in said and "intact" not in said
    train(0, *advised(said))
    assert summary(run)["resumed_from_step"] >= step and (run / "config.yaml").exists()


def test_a_run_leaves_its_folder_to_another_that_has_taken_it(train, run):
    def take():
        run.rename("moved")
        run.mkdir()
        for name in (".lock", "metrics.jsonl"):
            (run / name).touch()

    assert "another run has it now" in train(2, *BRIEF, at_step=(2, take))
    assert list(snapshot(run).values()) == [b"", b""]


def test_a_file_that_cannot_be_written_is_not_called_a_full_disk(train, run):
    blocked = run / "checkpoints" / "step-000000002.pt"
    said = train(2, *FIXED, "--epochs", 0.5, "--save-every", 2, at_step=(1, blocked.mkdir))
    assert "Is a directory. The last checkpoint is intact: mend that" in said
    blocked.rmdir()
    train(0, *advised(said))


def test_a_hang_up_saves_unless_nohup_has_it_ignored(train, tmp_path):
    hang_up, flags = (2, partial(stop, signal.SIGHUP)), [*BRIEF, "--output", "my run"]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        said = train(129, *flags, at_step=hang_up)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        train(0, *advised(said), at_step=hang_up)
    finally:
        signal.signal(signal.SIGHUP, before)
    assert summary(tmp_path / "my run")["resumed_from_step"] >= 2
