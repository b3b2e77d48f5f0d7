"""Flags, config files and recipes, and what bad ones get."""

import pytest
import yaml

from zoo.cli import main
from zoo.runs.config import RECIPES, read_config, with_config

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
        ("version: 2", "upgrade"),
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
}


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_runs_when_shrunk(name, shapes, tmp_path):
    assert train_here("--config", name, *SHRUNK[name], "--data", shapes, "--output", tmp_path) == 0
    assert rows(tmp_path)[0]["lr"] == read_config(name).get("lr", 0.005)
    assert summary(tmp_path)["model"] == read_config(name)["model"]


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
    assert not (run / "model" / "model.onnx").exists()

    assert train_here(*SMALL, "--model", run / "model", "--epochs", 0.2, "--output", "tuned") == 0
    saved = read_config("tuned/config.yaml")
    assert (saved["data"], saved["seed"]) == (str(shapes), 3)
    shorter = with_config({"config": str(run / "config.yaml"), "epochs": 0.4, "lr": 0.5})
    assert (shorter.get("warmup_epochs"), shorter["search_lr"]) == (None, 0.5)
