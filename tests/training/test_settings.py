"""Flags, config files and recipes, and what bad ones get."""

from pathlib import Path

import pytest
import yaml

import zoo
from zoo.cli import main
from zoo.runs.config import RECIPES, open_config, requested, resumed, stored, write_inputs
from zoo.settings import Settings, check, fill

from .jobs import FIXED, SEARCH, SMALL, rows, snapshot, summary, train_here, weights

BAD = {
    "model": (["--model", "proxyles"], "proxyless"),
    "flag": (["--epoch", 3], "--epochs"),
    "path": (["--data", "nowhere"], "nowhere"),
    "budget": ([*SEARCH, "--target-macs", 1e-5], "below the cheapest network"),
    "unit": ([*SEARCH, "--target-ms", 5], "--target-macs"),
    "batch": (["--batch-size", 1], "too small to be shared by 2 ranks"),
    "number": (["--lr", "nan"], "--lr"),
    "table": (["--latency-table", "phone.csv"], "phone.csv"),
    "config": (["--config", "stochastic-depth"], "stochastic-depth-cifar"),
    "optimizer": ([*FIXED, "--optimizer", "adamww"], "adamw"),
    "budget with no search": ([*FIXED, "--target-ms", 3], "needs a supernet"),
    "sync-bn on the CPU": ([*FIXED, "--sync-bn"], "needs GPUs"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_gets_one_line_and_leaves_nothing(jobs, shapes, name):
    flags, message = BAD[name]
    (line,) = jobs.run("--data", shapes, *flags, "--output", "run", code=2).splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert not (jobs.folder / "run").exists()


def test_a_folder_that_holds_another_run_is_left_alone(jobs, shapes):
    flags = [*FIXED, "--epochs", 0.2, "--data", shapes, "--output", "run"]
    jobs.run(*flags)
    before = snapshot(jobs.folder / "run")
    (line,) = jobs.run(*flags, "--seed", 1, code=2).splitlines()
    assert "holds another run" in line
    assert snapshot(jobs.folder / "run") == before


def test_flags_override_a_config_and_the_saved_one_repeats_the_run(shapes, tmp_path):
    text = "\ufeff# Mine\nModel: sd_resnet20\nlr: 1e-3\nschedule: constant\nepochs: 50\namp: off\nclip-grad: 5\n"
    (tmp_path / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    flags = [*SMALL, "--data", shapes, "--epochs", 1]
    assert train_here(*flags, "--config", tmp_path / "mine.yaml", "--output", tmp_path / "a") == 0
    saved = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert (saved["model"], saved["epochs"], saved["clip_grad"], saved["weight_decay"]) == ("sd_resnet20", 1, 5, 0.05)
    assert {row["lr"] for row in rows(tmp_path / "a")} == {0.001}
    assert train_here("--config", tmp_path / "a" / "config.yaml", "--device", "cpu", "--output", tmp_path / "b") == 0
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize: 3", "batch_size"),
        ("epochs: many", "epochs"),
        ("epochs: 1\nepochs: 2", "twice"),
        ("version: 3", "upgrade"),
        ("- epochs", "mine.yaml"),
        ("model: !!python/object/apply:os.getcwd []", "python/object"),
    ],
)
def test_a_wrong_config_is_refused_naming_the_cause(text, message, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(text)
    assert train_here("--config", tmp_path / "mine.yaml", "--output", tmp_path / "run") == 2
    assert message in capsys.readouterr().err


SHRUNK = {
    "fashion-mnist-search": [*SMALL, "--latency-table", "macs", "--epochs", 0.5, "--finetune-epochs", 0],
    "proxyless-imagenet-search": [*SEARCH, "--target-macs", 0.02, "--warmup-epochs", 1, "--finetune-epochs", 0],
    "proxyless-imagenet-retrain": [*SMALL, "--epochs", 0.2],
    "stochastic-depth-cifar": [*SMALL, "--epochs", 0.2],
    "slimmable-cifar": [*SMALL, "--epochs", 0.1],
    "slimmable-imagenet": [*SMALL, "--epochs", 0.1],
    "early-exits-cifar": [*SMALL, "--epochs", 0.2],
    "once-for-all-imagenet": [
        *(*SMALL, "--epochs", 0.1, "--lr-warmup-epochs", 0, "--finetune-epochs", 0),
        *("--target-macs", 6, "--population", 2, "--generations", 1),
    ],
}


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_runs_when_shrunk(name, shapes, tmp_path):
    assert train_here("--config", name, *SHRUNK[name], "--data", shapes, "--output", tmp_path) == 0
    assert rows(tmp_path)[0]["lr"] == (open_config(name).lr or 0.005)
    assert summary(tmp_path)["model"] == open_config(name).model


def test_help_is_grouped_and_short_and_help_all_has_the_rest(capsys):
    pages = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main(["train", flag])
        pages.append(capsys.readouterr().out)
    assert len(pages[0].splitlines()) <= 55
    assert all(f"\n{group}:\n" in pages[0] for group in ("model", "data", "run", "training", "speed", "search"))
    assert ["--mixup" in page for page in pages] == [False, True]


def test_a_config_in_the_output_folder_is_not_written_over(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("epochs: 1  # Mine.")
    assert train_here("--config", tmp_path / "config.yaml", "--output", tmp_path, "--resume") == 2
    assert "would write over" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "epochs: 1  # Mine."


def test_a_search_goes_on_from_another_folder_at_a_new_rate(shapes, tmp_path, monkeypatch, capsys):
    run = tmp_path / "run"
    monkeypatch.chdir(shapes.parent)
    assert train_here(*SEARCH, "--schedule", "constant", "--data", shapes.name, "--seed", 3, "--output", run) == 0
    assert "the architecture gets 5 updates" in capsys.readouterr().err
    monkeypatch.chdir(tmp_path)
    (run / "model" / "model.onnx").write_text("the earlier weights")
    assert train_here("--resume", "--output", run, "--finetune-epochs", 3, "--lr", 1e-5, "--device", "cpu") == 0
    assert rows(run)[-1]["lr"] == 1e-5
    assert b"the earlier weights" not in (run / "model" / "model.onnx").read_bytes()

    assert train_here(*SMALL, "--model", run / "model", "--epochs", 0.2, "--output", "tuned") == 0
    saved = open_config("tuned/config.yaml")
    assert (saved.data, saved.seed) == (str(shapes), 3)


def test_a_run_started_with_a_relative_model_resumes_from_any_folder(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zoo.save_model(zoo.create_model("sd_resnet20"), "start")
    flags = [*SMALL, "--model", "start", "--data", shapes, "--output", tmp_path / "run"]
    assert train_here(*flags, "--epochs", 0.2) == 0
    monkeypatch.chdir(tmp_path / "run")
    assert train_here("--resume", "--output", ".", "--epochs", 0.4, "--device", "cpu") == 0
    assert train_here(*flags, "--epochs", 0.6, "--resume") == 0  # The first command again, from elsewhere.
    assert summary(tmp_path / "run")["resumed_from_step"] > 0


def test_a_config_keeps_its_values_even_where_they_equal_a_default(tmp_path):
    (tmp_path / "mine.yaml").write_text("version: 1\nepochs: 8\nwarmup_epochs: 2\nlr: 0.01\nfinetune_lr: 0.01")
    settings = requested({"config": str(tmp_path / "mine.yaml"), "epochs": 20, "lr": 0.1})
    assert (settings.epochs, settings.warmup_epochs, settings.lr, settings.finetune_lr) == (20, 2, 0.1, 0.01)


def test_what_a_run_chose_follows_new_flags_and_what_it_was_given_does_not(tmp_path):
    given = Settings(epochs=8, lr=0.01, finetune_lr=0.01)
    ran = fill(given, warmup_epochs=2, search_lr=0.01, finetune_lr=1, weight_decay=0.05, batch_size=64)
    write_inputs(tmp_path, ran, None)
    path = tmp_path / "config.yaml"
    again = fill(requested({"config": str(path)}), batch_size=32, label_smoothing=0.3)
    assert stored(again) == stored(ran)
    new = requested({"config": str(path), "epochs": 20, "lr": 0.1})
    assert (new.warmup_epochs, new.search_lr, new.finetune_lr, new.weight_decay) == (None, None, 0.01, 0.05)
    path.write_text(path.read_text().replace("\nwarmup_epochs: 2", "\nwarmup_epochs: 4"))
    assert requested({"config": str(path), "epochs": 20}).warmup_epochs == 4

    for lr in (0.002, 0.001):  # The record lasts through more than one resume.
        ran, _ = resumed(stored(ran), Settings(lr=lr), step=5)
        assert (ran.lr, ran.search_lr, ran.finetune_lr) == (lr, lr, 0.01)


def test_fill_changes_only_what_nobody_has_set():
    settings = fill(fill(Settings(epochs=10), epochs=3, batch_size=128, optimizer="sgd"), batch_size=1, lr=0.5)
    assert (settings.epochs, settings.batch_size, settings.optimizer, settings.lr) == (10, 128, "sgd", 0.5)
    assert settings.given == {"epochs"}


def test_flags_are_converted_and_errors_name_the_flag():
    typed = {"batch-size": "1e2", "milestones": ["0.9", "0.3"], "estimator": "Two_Path", "minutes": "2", "seed": None}
    assert check(typed) == {"batch_size": 100, "milestones": (0.3, 0.9), "estimator": "two-path", "minutes": 2}
    for name, value in {"batch_size": "0", "minutes": "0", "warmup_epochs": "-1", "drop_rate": "1"}.items():
        with pytest.raises(zoo.InputError, match=f"^--{name.replace('_', '-')} must be (greater|less) than or equal"):
            check({name: value}, as_flags=True)


@pytest.mark.parametrize("path", ["../stored_v1/stopped/config.yaml", "config_v2.yaml"])
def test_a_stored_config_of_each_version_opens(path):
    path = str(Path(__file__).parent / path)
    settings = requested({"config": path})
    assert (settings.epochs, settings.warmup_epochs, settings.batch_size, settings.lr) == (0.06, 0.015, 32, 0.005)
    assert "population" not in settings.given
    changed = requested({"config": path, "epochs": 2, "lr": 0.1})
    assert (changed.warmup_epochs, changed.finetune_lr) == (None, None)
