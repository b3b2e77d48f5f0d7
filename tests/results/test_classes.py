"""Uneven classes: recall, the confusion matrix, the majority warning, and --balance-classes."""

import json
import os
import re
import shutil
import signal
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

from tests.data.files import make_folder, numbers, take
from tests.results.test_results import Page, command, plain_logits
from tests.test_stored_runs import FINISHED
from tests.training.jobs import FIXED, before_step, rows, summary, train_here, weights
from zoo.data import Augment, load_data
from zoo.report import write_report
from zoo.runs.accuracy import balanced_interval, by_class, commonest_mistakes, interval, majority_warning
from zoo.training.scoring import Score


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Flat images. Every shade is likeliest to be `plain`, so the most accurate model never gives another answer."""
    folder = tmp_path_factory.mktemp("uneven")
    for split, common, rare, suffix in (("train", 90, 3, "png"), ("val", 60, 5, "bmp")):
        for name, shades in (("dark", (0, 60, rare)), ("light", (195, 255, rare)), ("plain", (0, 255, common))):
            (folder / split / name).mkdir(parents=True)
            for shade in np.linspace(*shades, dtype=int).tolist():
                # In another format, or a val image could be a copy of a training image.
                Image.new("L", (12, 12), shade).save(folder / split / name / f"{shade}.{suffix}")
    return folder


def plain_confusion(model, split):
    files, classes = sorted(split.glob("*/*")), sorted(path.name for path in split.iterdir())
    answers = plain_logits(model, files).argmax(1)
    return Counter((file.parent.name, classes[answer]) for file, answer in zip(files, answers, strict=True))


def check_figures(found, counted):
    images = Counter(label for label, _ in counted.elements())
    recall = {label: counted[label, label] / count for label, count in images.items()}
    assert (found["recall"], found["class_images"]) == (recall, images)
    assert found["balanced_accuracy"] == pytest.approx(np.mean(list(recall.values())))


def test_a_model_that_only_knows_the_majority_is_told_so_and_the_advice_cures_it(uneven, tmp_path, capsys):
    flags = [*FIXED, "--data", uneven, "--epochs", 3, "--no-crop", "--lr", 0.003]
    assert train_here(*flags, "--output", tmp_path / "plain") == 0
    printed, found = capsys.readouterr(), summary(tmp_path / "plain")
    check_figures(found, counted := plain_confusion(tmp_path / "plain" / "model", uneven / "val"))
    assert {(a, b): n for a, b, n in found["confusions"]} == {k: n for k, n in counted.items() if k[0] != k[1]} != {}
    assert f"Balanced accuracy: {found['balanced_accuracy']:.2%}" in printed.out
    assert command("evaluate", tmp_path / "plain", "--json") == 0
    scored, page = capsys.readouterr(), Page(tmp_path / "plain" / "report.html")
    check_figures(json.loads(scored.out), counted)
    for text in (printed.err, scored.err, page.text):
        assert "always answering the majority class, 'plain', which scores 85.71%" in text
    assert "Confusion matrix" in page.text
    html = (tmp_path / "plain" / "report.html").read_text()
    assert {(a, b): int(n) for a, b, n in re.findall(r'title="(\w+) as (\w+)"[^>]*>(\d+)<', html)} == counted

    (advice,) = re.findall(r"train anew with (--[a-z-]+)", printed.err)
    assert train_here(*flags, advice, "--output", tmp_path / "even") == 0
    assert advice not in capsys.readouterr().err
    assert summary(tmp_path / "even")["balanced_accuracy"] > 0.7 > 0.5 > found["balanced_accuracy"]


def test_a_balanced_epoch_has_every_class_equally_often_on_any_ranks_and_from_any_step(tmp_path):
    make_folder(tmp_path, {"train/a": 50, "train/b": 8, "train/c": 2, "val/a": 1})
    data = load_data(str(tmp_path))
    batches = partial(take, data=data, batch_size=12, balance=True, augment=Augment(crop=False, flip=False))
    whole = batches(10)
    epochs = [[n for batch in part for n in numbers(batch.images)] for part in (whole[:5], whole[5:])]
    for seen in map(Counter, epochs):
        assert sorted(seen[n] for n in range(50)) == [0] * 30 + [1] * 20
        assert sorted(seen[n] for n in range(50, 58)) == [2] * 4 + [3] * 4
        assert seen[58] == seen[59] == 10
    assert set(epochs[0]) != set(epochs[1])
    halves = [batches(1, start=7, rank=rank, world_size=2)[0].images for rank in (0, 1)]
    assert torch.equal(torch.cat(halves), whole[7].images)


def test_a_balanced_run_on_two_ranks_resumes_exactly_and_counts_each_image_once(jobs, uneven):
    flags = [*FIXED, "--data", uneven, "--balance-classes", "--batch-size", 30]
    jobs.run(*flags, "--output", "whole")
    stop = partial(before_step, 4, partial(os.kill, 0, signal.SIGTERM))  # The job is a process group of its own.
    stopped = jobs.run(*flags, "--output", "parts", patch=stop, code=128 + signal.SIGTERM)
    assert "death signal" not in stopped  # The launcher's own log, which a second signal can break into.
    jobs.run("--resume", "--device", "cpu", "--workers", 0, "--output", "parts")
    whole, parts = jobs.folder / "whole", jobs.folder / "parts"
    assert 0 < summary(parts)["resumed_from_step"] < summary(parts)["steps"]
    assert weights(parts) == weights(whole) and rows(parts) == rows(whole)
    check_figures(summary(parts), plain_confusion(parts / "model", uneven / "val"))
    best = torch.load(max(parts.glob("checkpoints/step-*")))["progress"]["best"]
    assert Score(*best["score"]).merit == pytest.approx(summary(parts)["balanced_accuracy"])


def test_balancing_selects_the_model_that_knows_the_rare_classes():
    assert Score(0.9, 0.5, 96, 0.9).beats(Score(0.94, 0.3, 96, 0.33))
    assert not Score(0.9, 0.5, 96).beats(Score(0.94, 0.3, 96))


@pytest.mark.parametrize(("hits", "images"), [(0, 5), (90, 96), (12, 12), (8000, 10000)])
def test_intervals_are_wilsons(hits, images):
    expected = binomtest(hits, images).proportion_ci(method="wilson")
    assert interval(hits / images, images) == pytest.approx(tuple(expected), abs=1e-6)


def test_the_balanced_interval_covers_the_truth_about_as_often_as_it_says():
    generator, truth, images = np.random.default_rng(0), np.array([0.95, 0.7, 0.5]), np.array([900, 50, 10])
    covered = []
    for recall in generator.binomial(images, truth, (1000, 3)) / images:
        figures = {"recall": dict(enumerate(recall)), "class_images": images, "balanced_accuracy": recall.mean()}
        low, high = balanced_interval(figures)
        covered.append(low <= truth.mean() <= high)
    assert 0.92 < np.mean(covered) < 0.98


@pytest.mark.parametrize(
    ("confusion", "balanced", "words"),
    [
        ({(0, 0): 900, (1, 0): 50, (2, 0): 10}, False, "93.75% is no better.*33.33%.*--balance-classes"),
        ({(0, 0): 900, (1, 0): 49, (1, 1): 1, (2, 0): 10}, True, "not clearly better.*33.33%.$"),
        ({(0, 0): 50, (1, 0): 50}, False, "no better.*50.00%.$"),
        ({(0, 0): 900, (1, 1): 50, (2, 0): 10}, False, None),
        ({(0, 0): 9}, False, None),
    ],
)
def test_the_warning_advises_balancing_only_where_that_can_help(confusion, balanced, words):
    accuracy = sum(n for (a, b), n in confusion.items() if a == b) / sum(confusion.values())
    warning = majority_warning(accuracy, by_class(Counter(confusion), "abc"), balanced)
    assert re.search(words, warning) if words else warning is None


def test_very_many_classes_give_a_small_report_of_the_hardest(tmp_path):
    names = [f"class{number}" for number in range(20_000)]
    confusion = Counter({(n, n): 2 for n in range(20_000)} | {(n, n - 1): 1 for n in range(1, 20_000)} | {(777, 5): 9})
    figures = by_class(confusion, names) | {"confusions": commonest_mistakes(confusion, names), "classes": names}
    assert len(figures["confusions"]) == 1000 and figures["confusions"][0] == ["class777", "class5", 9]
    path = write_report(tmp_path, summary(FINISHED) | figures)
    assert "class777\n12\n17%" in Page(path).text and path.stat().st_size < 50_000


def test_a_released_run_reports_with_intervals_and_an_explained_legend(tmp_path):
    run = shutil.copytree(FINISHED, tmp_path / "run")
    found, text = summary(run), Page(write_report(run, summary(run))).text
    low, high = binomtest(round(found["accuracy"] * found["eval_images"]), found["eval_images"]).proportion_ci(
        method="wilson"
    )
    assert f"{low:.1%} to {high:.1%}" in text and "Confusion" not in text
    assert "front\n: exports that no cheaper export matches" in text


def test_a_damaged_recall_is_named_before_any_work(tmp_path, capsys):
    run = shutil.copytree(FINISHED, tmp_path / "run")
    (run / "summary.json").write_text(
        json.dumps(summary(run) | {"val_images": 5, "balanced_accuracy": 1, "recall": [1]})
    )
    assert command("export", run) == 2
    assert "summary.json: recall must" in capsys.readouterr().err


def test_a_run_with_its_own_metric_reports_that_and_is_not_scored_by_the_commands(tmp_path, capsys):
    run = shutil.copytree(FINISHED, tmp_path / "run")
    own = {"accuracy": None, "val_accuracy": None, "classes": [], "metric": "dice", "score": -0.25, "val_score": -0.5}
    (run / "summary.json").write_text(json.dumps(found := summary(run) | own | {"own_data": True}))
    (run / "front.json").unlink()
    text = Page(write_report(run, found)).text
    assert "dice\n-0.25" in text and "Accuracy" not in text
    assert command("evaluate", run) == 2
    assert "Score it in Python" in capsys.readouterr().err
