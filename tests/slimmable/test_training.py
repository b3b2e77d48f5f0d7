"""Steps of several routes, and of several outputs, in the trainer."""

import os
import re
import signal
from functools import partial

import onnxruntime
import pytest
import torch
from torch.nn import functional as F

import zoo
from benchmarks import slimmable as benchmark
from tests.slimmable.reference import WIDTHS, add_gradients, filled, keys_at, plain
from tests.training.jobs import SMALL, before_step, rows, summary, train_here
from zoo.cli import main
from zoo.supernets.slimmable import Slimmable
from zoo.tasks.teacher import in_place_loss
from zoo.training.trainer import ModelRunner

SGD = ["--optimizer", "sgd", "--lr", 0.01]


def record(folder):
    """Stores the weights and images with which each rank begins each step, and the gradients with which it ends."""
    original, steps = ModelRunner.accumulate, []

    def accumulate(self, images, targets, *args, **kwargs):
        state = {key: value.clone() for key, value in self._model.state_dict().items()}
        result = original(self, images, targets, *args, **kwargs)
        steps.append((state, images, targets, {key: p.grad.clone() for key, p in self._model.named_parameters()}))
        torch.save(steps, folder / f"rank{os.environ['RANK']}.pt")
        return result

    ModelRunner.accumulate = accumulate


def divergence(logits, taught):
    theirs = (taught.detach() / 2).softmax(1)
    return 4 * (theirs * (theirs.log() - (logits / 2).log_softmax(1))).sum(1).mean()


def test_a_step_on_uneven_ranks_and_micro_batches_trains_every_width_and_the_run_reports_each(jobs, shapes, tmp_path):
    flags = [*SMALL, *SGD, "--batch-size", 13, "--accumulate", 2, "--epochs", 0.3, "--distill", 0.3]
    flags += ["--model", "slim_fashion", "--image-size", 28, "--data", shapes, "--output", run := tmp_path / "run"]
    printed = jobs.run(*flags, patch=partial(record, tmp_path))
    steps = [*zip(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)), strict=True)]
    assert len(steps) == 2
    for ranks in steps:
        state, expected = ranks[0][0], {}
        networks = [plain("slim_fashion", width, channels=1) for width in WIDTHS]
        sources = [filled(network, state, keys_at(state, pick)) for pick, network in enumerate(networks)]
        for _, images, labels, _ in ranks:
            for x, y in zip(images.double().tensor_split(2), labels.tensor_split(2), strict=True):
                *narrow, widest = (network(x) for network in networks)
                entropy = partial(F.cross_entropy, target=y, label_smoothing=0.1)
                loss = entropy(widest) + sum(0.7 * entropy(z) + 0.3 * divergence(z, widest) for z in narrow)
                (loss * len(x) / 13).backward()
        for each in sources:
            add_gradients(expected, each, state, 1)
        for *_, gradients in ranks:
            torch.testing.assert_close(gradients, expected, check_dtype=False, atol=1e-4, rtol=1e-3)

    reported = summary(run)["widths"]
    assert [row["width"] for row in reported] == [*WIDTHS] and reported[-1]["accuracy"] == summary(run)["accuracy"]
    assert reported[0]["mmacs"] < reported[-1]["mmacs"] / 10
    assert re.findall(r"Width ([\d.]+) *: [\d.]+%", printed) == ["0.25", "0.5", "0.75", "1"]
    for row in reported:
        assert rows(run)[-1][f"val_w{row['width']:g}_accuracy"] == pytest.approx(row["val_accuracy"], abs=1e-5)

    assert main(["export", str(run), "--onnx", "--width", "0.5"]) == 0
    model, x = zoo.create_model(run / "model").eval(), torch.randn(2, 1, 28, 28)
    (logits,) = onnxruntime.InferenceSession(run / "model" / "model-w0.5.onnx").run(None, {"input": x.numpy()})
    with model.router.replay(model.route(0.5)):
        torch.testing.assert_close(torch.from_numpy(logits), model(x), atol=1e-4, rtol=1e-4)


def terminate_before(step):
    before_step(step, lambda: os.kill(os.getpid(), signal.SIGTERM))


def test_a_resumed_run_of_the_sandwich_rule_ends_as_an_unbroken_one(jobs, shapes, tmp_path):
    flags = [*SMALL, "--model", "proxyless_fashion_supernet", "--routes", "sandwich", "--accumulate", 2, "--epochs", 1]
    flags += ["--estimator", "random", "--population", 2, "--generations", 1, "--finetune-epochs", 0]
    flags += ["--target-macs", 1, "--data", shapes, "--resume", "--output"]
    jobs.run(*flags, "broken", patch=partial(terminate_before, 3), code=143, nproc=1)
    for folder in ("broken", "whole"):
        assert train_here(*flags, tmp_path / folder) == 0
    broken, whole = (tmp_path / folder / "supernet" / "model.safetensors" for folder in ("broken", "whole"))
    assert broken.read_bytes() == whole.read_bytes() and summary(tmp_path / "broken")["resumed_from_step"]
    # Six steps cannot have reached each of its sets of statistics.
    state = zoo.create_model(whole.parent).state_dict()
    assert all(count > 0 for key, count in state.items() if key.endswith("num_batches_tracked"))


def test_shrinking_is_told_the_share_done_and_its_routes_are_held_over_micro_batches(shapes, tmp_path, monkeypatch):
    told, widths, forward = [], [], Slimmable.forward

    def noting(self, x):
        logits = forward(self, x)
        widths.extend(self.router.route.values() if self.training else ())
        return logits

    monkeypatch.setattr(Slimmable, "forward", noting)
    monkeypatch.setattr(Slimmable, "shrinking_routes", lambda self, done: [self.route(1), {}][: 1 + (done > 0)], False)
    monkeypatch.setattr(Slimmable, "before_shrinking_step", lambda _, *shares: told.append(shares[:2]), False)
    flags = [*SMALL, "--model", "slim_fashion", "--routes", "shrinking", "--accumulate", 2, "--epochs", 4 / 7]
    assert train_here(*flags, "--data", shapes, "--output", tmp_path) == 0
    assert told == [(0, 0), (0, 0.25), (0.25, 0.5), (0.5, 0.75)]
    drawn = widths[3::4]
    assert widths == [3, 3] + [pick for each in drawn for pick in (3, each, 3, each)] and len(set(drawn)) > 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --model sd_resnet20 --routes sandwich", "--routes sandwich needs a supernet or a slimmable network"),
        ("train --model slim_fashion --routes shrinking", "slim_fashion has no progressive shrinking"),
        ("export slim_fashion --onnx --width 0.3", "--width: slim_fashion has no width 0.3"),
        ("export sd_resnet20 --onnx --width 0.5", "--width 0.5 needs a slimmable network"),
    ],
)
def test_a_flag_that_the_model_cannot_follow_is_named(words, message, shapes, tmp_path, capsys):
    flags = ["--data", shapes, "--nproc", 1, *SMALL] * words.startswith("train")
    assert main([*words.split(), *map(str, flags), "--output", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


def test_the_last_of_several_outputs_teaches_the_others_and_learns_only_the_labels():
    logits, y = torch.randn(3, 5, 4, dtype=torch.float64, requires_grad=True), torch.randint(4, (5,))
    found = in_place_loss(lambda z, y: F.cross_entropy(z.float(), y), 0.25, tuple(logits), y)
    early = (0.75 * F.cross_entropy(z, y) + 0.25 * divergence(z, logits[-1]) for z in logits[:-1])
    expected = F.cross_entropy(logits[-1], y) + sum(early)
    gradients = [torch.autograd.grad(loss, logits)[0] for loss in (found, expected)]
    torch.testing.assert_close([found.double(), gradients[0]], [expected, gradients[1]], atol=1e-5, rtol=1e-5)


@pytest.mark.sweep
def test_the_benchmark_trains_each_width_apart(shapes, capsys):
    flags = [shapes, "--model", "slim_fashion", "--seeds", 0, "--flags", *SMALL, "--nproc", 1, "--epochs", 0.2]
    benchmark.main([*map(str, flags)])
    table = re.findall(r"\| (\S+) \| [\d.]+% \| [\d.]+% \|", capsys.readouterr().out)
    assert table == ["0.25", "0.5", "0.75", "1", "Mean"]
