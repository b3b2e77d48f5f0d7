"""After an unreadable image, the run goes on when that is replaced or removed, and every other keeps its split."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.data.files import make_folder, make_shard
from zoo.cli import main
from zoo.data import load_data
from zoo.data.division import Past
from zoo.data.roster import Roster
from zoo.job import run as job
from zoo.runs import rosters

from .jobs import SEARCH, before_step, rows, summary, train_here, weights, write_shapes

FLAGS = [*SEARCH, "--epochs", 1, "--finetune-epochs", 1, "--batch-size", 8]


@pytest.fixture
def data(tmp_path):
    """With no val folder, so that images are held out by position. Its 48 training images fill 6 batches exactly."""
    return write_shapes(tmp_path / "data", [("train", 20), ("test", 2)])


def files(data):
    splits = (split for split in (data.train, data.arch, data.val, data.test) if split)
    return {split.name: [split.store.path(index) for index in split.indices] for split in splits}


@pytest.fixture
def seen(monkeypatch):
    """The files of each split, for each run that got as far as training."""
    runs, train = [], job.train
    monkeypatch.setattr(job, "train", lambda context, *more: runs.append(files(context.data)) or train(context, *more))
    return runs


def meet_unreadable(path, flags, monkeypatch, capsys):
    with monkeypatch.context() as patches:
        patches.setattr("zoo.data.batches.MAX_KEPT_BYTES", 0)  # As for a large data set, which is read again.
        before_step(1, lambda: Path(path).write_bytes(b"cut short"), patches.setattr)
        assert train_here(*flags) == 2
    said = capsys.readouterr().err
    assert path in said and "Replace or remove it" in said


def as_sets(splits, without=()):
    return {name: set(paths) - set(without) for name, paths in splits.items()}


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_a_run_resumes_without_the_image_and_is_then_scored_exported_and_tuned_on_its_splits(
    data, split, seen, tmp_path, monkeypatch, capsys
):
    flags = [*FLAGS, "--data", data, "--resume", "--output", run := tmp_path / "run"]
    original = files(load_data(str(data), search=True))
    meet_unreadable(bad := original[split][1], flags, monkeypatch, capsys)
    Path(bad).unlink()
    if split != "test":  # Drawn afresh, the val images would be ones that were trained on.
        assert set(files(load_data(str(data), search=True))["val"]) & set(original["train"])
    assert train_here(*flags) == 0
    assert "1 removed" in capsys.readouterr().out
    assert as_sets(seen[-1]) == as_sets(original, [bad])
    assert summary(run)["resumed_from_step"] > 0 and summary(run)["steps"] == len(rows(run)) == 12

    assert main(["evaluate", str(run), "--split", "val", "--json", "--device", "cpu"]) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored["images"] == len(seen[-1]["val"])
    if split == "train":
        assert scored["top1"] == pytest.approx(summary(run)["val_accuracy"])
        assert main(["export", str(run), "--target-macs", "1000", "--device", "cpu"]) == 0
        tune = ["--model", run / "model", "--epochs", 0.1, "--workers", 0, "--resume", "--output", tmp_path / "tuned"]
        assert train_here(*tune) == train_here(*tune, "--epochs", 2) == 0
        assert seen[-1]["val"] == seen[-2]["val"] == original["val"]


def test_a_run_whose_image_is_replaced_by_a_sound_copy_ends_as_if_nothing_had_happened(
    data, tmp_path, monkeypatch, capsys
):
    flags = [*FLAGS, "--data", data, "--resume", "--output"]
    assert train_here(*flags, tmp_path / "whole") == 0
    bad = Path(files(load_data(str(data), search=True))["train"][0])
    sound = bad.read_bytes()
    meet_unreadable(str(bad), [*flags, tmp_path / "run"], monkeypatch, capsys)
    bad.write_bytes(sound + b"of another size")
    assert train_here(*flags, tmp_path / "run") == 0
    assert "1 replaced" in capsys.readouterr().out
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")


def test_two_ranks_resume_after_several_images_are_mended_but_not_on_other_data(jobs, data):
    flags = [*FLAGS, "--data", data, "--resume", "--output", "run"]
    first, second, third = map(Path, files(load_data(str(data), search=True))["train"][:3])
    assert "Replace or remove it" in jobs.run(
        *flags, patch=partial(before_step, 1, partial(first.write_bytes, b"")), code=2
    )
    first.unlink()
    second.rename(second.with_suffix(".jpg"))
    third.write_bytes(third.read_bytes() + b"more")
    other = shutil.copytree(data, jobs.folder / "other")
    for path in other.glob("train/*/1*"):
        path.unlink()
    assert "is not the data that the run began with" in jobs.run(*flags, "--data", other, code=2, nproc=1)
    assert "1 replaced, 2 removed, 1 new and left out" in jobs.run(*flags)


def test_images_that_were_skipped_may_be_removed_too(data, seen, tmp_path):
    flags = [*FLAGS, "--data", data, "--skip-corrupt", "--resume", "--output", tmp_path / "run"]
    (bad := Path(files(load_data(str(data), search=True))["val"][0])).write_bytes(b"")
    assert train_here(*flags) == 0
    bad.unlink()
    assert main(["evaluate", str(tmp_path / "run"), "--device", "cpu"]) == 0
    assert train_here(*flags, "--finetune-epochs", 1.2) == 0
    assert as_sets(seen[1]) == as_sets(seen[0], [str(bad)])


def test_a_run_of_the_first_release_gets_a_roster_when_it_resumes(data, tmp_path, monkeypatch, capsys):
    flags = [*FLAGS, "--data", data, "--resume", "--output", tmp_path / "run"]
    assert train_here(*flags, "--finetune-epochs", 0) == 0
    (tmp_path / "run" / "roster.npz").unlink()
    meet_unreadable(bad := files(load_data(str(data), search=True))["val"][0], flags, monkeypatch, capsys)
    Path(bad).unlink()
    assert train_here(*flags) == 0


def test_a_shards_images_keep_their_splits_when_it_is_packed_again_without_one(tmp_path):
    labels = {key: key % 2 for key in range(40)}
    before = load_data(str(make_shard(tmp_path / "a.tar", labels)))
    del labels[0]
    (tmp_path / "again").mkdir()
    past = Past(resumed=True, roster=replace(Roster.of(before), unreadable="0000.png"))
    after = load_data(str(make_shard(tmp_path / "again" / "a.tar", labels)), past=past)
    old, new = (
        {k: {path.rpartition(":")[2] for path in v} for k, v in files(each).items()} for each in (before, after)
    )
    assert new == as_sets(old, [before.train.store.names[0]]) and after.identity == before.identity


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_roster_of_each_version_still_finds_its_images(version, tmp_path):
    """Never write these files again: add one for a new version."""
    run = shutil.copytree(Path(__file__).with_name(f"roster_v{version}"), tmp_path / "run")
    (run / "config.yaml").write_text("seed: 0")
    roster, data = rosters.load(run), load_data(str(write_shapes(tmp_path / "data", [("train", 2)])))
    assert roster.unreadable == "train/down/1.png" and roster.identity["classes"] == list(data.classes)
    columns = ["key", "label", "split"]
    assert np.array_equal(Roster.of(data).rows["train"][columns], roster.rows["train"][columns])


def test_a_run_that_took_its_folders_for_classes_goes_on_so(tmp_path):
    make_folder(tmp_path, {f"{kind}/{year}": 5 for kind in ("cat", "dog") for year in (2021, 2022)})
    before = load_data(str(shutil.copytree(tmp_path, tmp_path.with_suffix(".as") / "train").parent))
    after = load_data(str(tmp_path), past=Past(resumed=True, roster=Roster.of(before)))
    assert (after.classes, after.val.indices.tolist()) == (("cat", "dog"), before.val.indices.tolist())
