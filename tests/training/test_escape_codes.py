"""Escape codes in a user's names never reach the terminal."""

import pytest

from zoo.job import building

from .jobs import train_here, write_shapes
from .test_advice import BRIEF, stop

TITLE = "\x1b]0;hello\x07\x9b2J"


@pytest.mark.parametrize("flag", ["--data", "--model", "--config", "--weights", "--latency-table", "--optimizer", "-"])
def test_escape_codes_in_a_refused_name_do_not_reach_the_terminal(train, flag):
    said = train(2, *BRIEF, flag, TITLE) if flag != "-" else train(2, f"--{TITLE}")
    assert said.replace("\n", "").isprintable() and "hello" in said


def test_escape_codes_in_the_names_of_a_run_and_its_classes_do_not_reach_the_terminal(train, tmp_path, monkeypatch):
    data = write_shapes(tmp_path / TITLE, [("train", 5)])
    (data / "train" / "down").rename(data / "train" / TITLE)
    flags = [*BRIEF, "--output", f"run{TITLE}"]
    said = train(143, *flags, data=data, at_step=(1, stop)) + train(2, *flags) + train(0, *flags, "--resume", data=data)
    assert said.replace("\n", "").isprintable() and said.count("hello") >= 4


def test_escape_codes_in_a_traceback_do_not_reach_the_terminal(shapes, tmp_path, monkeypatch, capsys):
    def fail(*_, **__):
        raise OSError(TITLE)

    monkeypatch.setattr(building, "price_search", fail)
    assert train_here(*BRIEF, "--data", shapes, "--output", tmp_path) == 1
    said = capsys.readouterr().err
    assert said.replace("\n", "").isprintable() and "Traceback" in said and "hello" in said
