"""`zoo migrate` on any pickle: it changes only what has moved, runs nothing, and loses nothing."""

import enum
import logging
import operator
import os
import pickle
import re
import zipfile
from collections import OrderedDict, defaultdict
from datetime import date, datetime, timezone
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import router
from zoo.cli import main


class Kind(enum.Enum):
    WIDE = 1


class Own(nn.Sequential):
    """A user's class, with what users keep on one."""

    def __init__(self, gates=3):
        super().__init__(*(router.Skip(nn.Linear(2, 2), 0.5) for _ in range(gates)))
        self.notes = {"kind": Kind.WIDE, "tags": {"a"}, "raw": b"\xff", "by": defaultdict(list), "at": Path("x")}
        self.double_it = partial(torch.mul, other=2)


SAVERS = {
    "zip": torch.save,
    "protocol 4": partial(torch.save, pickle_protocol=4),
    "legacy": partial(torch.save, _use_new_zipfile_serialization=False),
    "pickle": lambda value, path: path.write_bytes(pickle.dumps(value)),
}


@pytest.mark.parametrize("form", SAVERS)
def test_a_checkpoint_with_a_users_own_model_comes_through_whole(form, tmp_path):
    model, x = router.attach(Own(), 1), torch.randn(2)
    SAVERS[form]({"model": model, "weight": model[0].branch.weight, "epoch": 3}, tmp_path / "a.b.pth")
    assert main(["migrate", str(tmp_path / "a.b.pth")]) == 0
    new = tmp_path / "a.b.new.pth"
    found = pickle.loads(new.read_bytes()) if form == "pickle" else torch.load(new, weights_only=False)
    assert (found["epoch"], found["model"].notes) == (3, model.notes)
    assert found["weight"] is found["model"][0].branch.weight
    assert all(torch.equal(found["model"].double_it(found["model"](x)), 2 * model(x)) for _ in range(5))


def test_a_deep_model_is_migrated_and_its_tensors_can_be_mapped(tmp_path):
    torch.save(model := router.attach(Own(200)), tmp_path / "model.pt")
    assert main(["migrate", str(tmp_path / "model.pt")]) == 0
    found = torch.load(tmp_path / "model.new.pt", weights_only=False, mmap=True)
    torch.testing.assert_close(found.state_dict(), model.state_dict())
    assert {parameter.data_ptr() % 64 for parameter in found.parameters()} == {0}


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


def test_no_file_runs_code(tmp_path, capsys):
    mark = tmp_path / "ran"
    torch.save(Calls(os.mkdir, (str(mark),)), tmp_path / "direct.pt")
    assert main(["migrate", str(tmp_path / "direct.pt")]) == 2
    assert "mkdir when opened" in capsys.readouterr().err
    torch.save(Calls(partial(Path.touch, mark), ()), tmp_path / "indirect.pt")
    assert main(["migrate", str(tmp_path / "indirect.pt")]) == 2
    torch.save(Calls(torch.save, (1, str(mark))), tmp_path / "library.pt")
    assert main(["migrate", str(tmp_path / "library.pt")]) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["direct.pt", "indirect.pt", "library.pt"]


@pytest.mark.parametrize("form", SAVERS)
def test_loggers_patterns_operators_and_dates_come_through(form, tmp_path):
    notes = [logging.getLogger("a"), re.compile("a+"), operator.add, operator.imul, date(2024, 1, 2)]
    notes += [datetime(2024, 1, 2, tzinfo=timezone.utc), logging.getLogger, re.compile]
    SAVERS[form](notes, tmp_path / "a.pt")
    assert main(["migrate", str(tmp_path / "a.pt")]) == 0
    new = tmp_path / "a.new.pt"
    assert (pickle.loads(new.read_bytes()) if form == "pickle" else torch.load(new, weights_only=False)) == notes


def as_attribute(value):
    (holder := OrderedDict()).note = value
    return pickle.dumps(holder)


REFUSED = {
    "an OrderedDict's attribute": (as_attribute(Calls(torch.seed, ())), "torch.random.seed when opened"),
    "a storage's key": (b"\x80\x02X\x07\0\0\0storagectorch\nones\nK\x01\x85R\x86Q.", "torch.ones when opened"),
    "a class's method": (b"\x80\x02cbuiltins\ngetattr\ncpathlib\nPath\nVcwd\n\x86R)R.", "Path.cwd when opened"),
    "a newline in a module": (b"\x80\x04\x8c\x03a\nb\x8c\x01C\x93.", "not the name of"),
    "a newline in a class": (b"\x80\x04\x8c\x01a\x8c\x03B\nC\x93.", "not the name of"),
    "methodcaller": (pickle.dumps(operator.methodcaller("a")), "methodcaller when opened"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_call_is_refused_wherever_it_lies(case, tmp_path, capsys):
    content, message = REFUSED[case]
    (tmp_path / "a.pt").write_bytes(content)
    assert main(["migrate", str(tmp_path / "a.pt")]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]


def test_bad_input_is_named_and_nothing_is_overwritten(tmp_path, capsys):
    def refusal(name, *flags):
        assert main(["migrate", str(tmp_path / name), *flags]) == 2
        return capsys.readouterr().err

    torch.save(nn.Linear(2, 2), tmp_path / "model.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "model.pt").read_bytes()[:200])
    (tmp_path / "text.pt").write_text("Not a model.")
    (tmp_path / "empty.pt").touch()
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("a/b.txt", "")
    for name in ("cut.pt", "text.pt", "empty.pt", "other.zip"):
        assert f"{name} as a pickled model" in refusal(name)
    assert "cannot read" in refusal("absent.pt")
    assert "is a folder" in refusal("")
    assert not list(tmp_path.glob("*new*"))
    (new := tmp_path / "model.new.pt").write_text("mine")
    assert "--force" in refusal("model.pt")
    assert new.read_text() == "mine"
    assert main(["migrate", str(tmp_path / "model.pt"), "--force"]) == 0
    assert isinstance(torch.load(new, weights_only=False), nn.Linear)
