"""What the loop computes, against a plain one; and what it keeps."""

import os
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

import zoo
from tests.models import reference
from zoo.tasks import Score
from zoo.training import loop
from zoo.training.trainer import ModelRunner

from .jobs import FIXED, SEARCH, SMALL, SPACE, rows, summary, train_here, weights, write_shapes


def record(folder):
    """Stores the weights, images and route with which each rank begins each step."""
    original, steps = ModelRunner.accumulate, []

    def accumulate(self, images, targets, *args, **kwargs):
        before = {name: value.detach().clone() for name, value in self._ddp.module.named_parameters()}
        result = original(self, images, targets, *args, **kwargs)
        steps.append((before, images, targets, list(self._router.route.values())))
        torch.save(steps, folder / f"rank{os.environ['RANK']}.pt")
        return result

    ModelRunner.accumulate = accumulate


def test_steps_on_uneven_ranks_and_micro_batches_are_those_of_a_plain_loop(jobs, shapes):
    flags = ["--optimizer", "nesterov", "--lr", 0.01, "--weight-decay", 0.1, "--decay-all", "--schedule", "constant"]
    flags += ["--batch-size", 15, "--accumulate", 2, "--clip-grad", 2, "--checkpoint-activations", "--epochs", 1.5]
    jobs.run(*FIXED, *flags, "--data", shapes, "--output", "run", patch=partial(record, jobs.folder))
    steps = list(zip(*(torch.load(jobs.folder / f"rank{rank}.pt") for rank in range(2)), strict=True))
    plain = {name: value.double().requires_grad_() for name, value in steps[0][0][0].items()}
    optimizer = torch.optim.SGD(plain.values(), 0.01, momentum=0.9, weight_decay=0.1, nesterov=True)
    for ranks, row in zip(steps, rows(jobs.folder / "run"), strict=True):
        optimizer.zero_grad()
        loss = 0
        for ours, images, labels, route in ranks:
            torch.testing.assert_close(ours, plain, check_dtype=False, atol=1e-4, rtol=0)
            with torch.no_grad():  # Rounding must not add up from step to step.
                for name, value in ours.items():
                    plain[name].data.copy_(value)
            for part, targets in zip(images.double().tensor_split(2), labels.tensor_split(2), strict=True):
                logits = reference.classify(plain, reference.cifar_resnet20(plain, part, route)[-1])
                loss = loss + F.cross_entropy(logits, targets, label_smoothing=0.1, reduction="sum") / 15
        assert row["loss"] == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.values(), 2)
        optimizer.step()
    assert len(steps) == 9
    assert len({tuple(ranks[0][3]) for ranks in steps}) > 3


def test_validation_counts_each_image_once_with_fewer_images_than_ranks(jobs):
    data = write_shapes(jobs.folder / "data", (("train", 4), ("val", 1)))
    shutil.rmtree(data / "val" / "across")
    jobs.run(*FIXED, "--epochs", 1, "--data", data, "--output", "run", nproc=3)
    found = summary(jobs.folder / "run")
    assert (found["eval_split"], found["eval_images"], found["world_size"]) == ("val", 2, 3)


def script_validation(accuracies, folder):
    """Validation gives these accuracies, and stores the model that it was asked about."""
    waiting = list(enumerate(accuracies))

    def score(context, model, split):
        number, accuracy = waiting.pop(0)
        torch.save(model.state_dict(), folder / f"{number}.{context.world.rank}.pt")
        return Score(accuracy, 1.0, len(split))

    loop.score = score


@pytest.mark.parametrize(
    ("flags", "accuracies", "best", "epochs"),
    [([], [0.1, 0.5, 0.7, 0.6, 0.65], 2, 4), (["--ema-decay", 0.9], [0.1, 0.1, 0.5, 0.9, *[0.6] * 4], 3, 3)],
)
def test_all_stop_early_together_and_keep_the_best_model(jobs, shapes, flags, accuracies, best, epochs):
    patch = partial(script_validation, accuracies, jobs.folder)
    options = ["--epochs", 50, "--batch-size", 45, "--patience", 2, "--data", shapes, "--output", "run"]
    assert "Stopping early" in jobs.run(*FIXED, *flags, *options, patch=patch)
    found, kept = summary(jobs.folder / "run"), load_file(jobs.folder / "run" / "model" / "model.safetensors")
    assert (found["steps"], found["val_accuracy"], found["best_is_ema"]) == (2 * epochs, accuracies[best], bool(flags))
    same = [
        torch.equal(torch.load(jobs.folder / f"{number}.0.pt")["classifier.weight"], kept["classifier.weight"])
        for number in range(len(accuracies))
    ]
    assert same == [number == best for number in range(len(accuracies))]


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (FIXED, 0.9),
        ([*FIXED, "--keep", "last"], 0.6),
        ([*SEARCH, "--estimator", "compare"], 0.6),
        ([*SEARCH, "--estimator", "compare", "--keep", "best"], 0.9),
        ([*SEARCH, "--estimator", "compare", "--patience", 5], 0.9),
        ([*SEARCH, "--estimator", "full"], 0.9),
    ],
)
def test_a_short_search_keeps_its_last_epoch_and_other_runs_their_best(flags, kept, shapes, tmp_path, monkeypatch):
    accuracies = iter([0.1, 0.9, 0.6])
    monkeypatch.setattr(loop, "score", lambda *_: Score(next(accuracies), 1.0, 15))
    epochs = ["--finetune-epochs", 2] if "--estimator" in flags else ["--epochs", 2]
    assert train_here(*flags, *epochs, "--data", shapes, "--output", tmp_path) == 0
    found = summary(tmp_path)
    assert (found["val_accuracy"], found["best_step"] == found["steps"]) == (kept, kept == 0.6)


def test_patience_needs_the_best_model_to_be_kept(shapes, tmp_path, capsys):
    flags = [*FIXED, "--keep", "last", "--patience", 2, "--data", shapes, "--output", tmp_path]
    assert train_here(*flags) == 2
    assert "give --keep best" in capsys.readouterr().err
    assert train_here(*flags, "--keep", "best") == 0


def test_tensorboard_gets_the_metrics(shapes, tmp_path):
    assert train_here(*FIXED, "--epochs", 1, "--tensorboard", "--data", shapes, "--output", tmp_path) == 0
    events = EventAccumulator(str(next(tmp_path.rglob("events.out.*")).parent)).Reload()
    losses = [row["loss"] for row in rows(tmp_path)]
    (tag,) = [tag for tag in events.Tags()["scalars"] if tag.rpartition("/")[2] == "loss"]
    assert [event.value for event in events.Scalars(tag)] == pytest.approx(losses, rel=1e-5)  # The file has 6 digits.


def test_checkpointed_activations_change_no_byte_of_a_search(shapes, tmp_path):
    for name, flags in (("plain", []), ("checkpointed", ["--checkpoint-activations"])):
        assert train_here(*SEARCH, *flags, "--data", shapes, "--output", tmp_path / name) == 0
    assert weights(tmp_path / "plain") == weights(tmp_path / "checkpointed")


def compile_without_a_c_compiler():
    torch.compile = partial(torch.compile, backend="aot_eager")


def test_a_compiled_search_follows_the_eager_one(jobs, shapes):
    flags = [*SEARCH, "--finetune-epochs", 0.5, "--optimizer", "sgd", "--lr", 0.01, "--data", shapes]
    flags += ["--space", SPACE.replace("depths: [3]", "depths: [2]"), "--epochs", 1, "--output"]
    jobs.run(*flags, "eager")
    jobs.run(*flags, "compiled", "--compile", patch=compile_without_a_c_compiler)
    eager, compiled = ([row["loss"] for row in rows(jobs.folder / name)] for name in ("eager", "compiled"))
    assert compiled == pytest.approx(eager, abs=1e-3)


def test_a_timm_model_trains_with_real_skipping(jobs, shapes):
    flags = ["--model", "timm/test_convnext", "--drop-rate", 0.3, "--image-size", 32, "--epochs", 0.5]
    jobs.run(*SMALL, *flags, "--data", shapes, "--output", "run")
    assert len(zoo.create_model(jobs.folder / "run" / "model").router.sample()) == 9
