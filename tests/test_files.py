"""Reading text, JSON and YAML, and what a file that does not fit its schema is told."""

import io
import tarfile

import pytest
import yaml

import zoo
from zoo.data import load_data
from zoo.models.space import open_space
from zoo.runs.config import open_config
from zoo.util.files import atomic_write, draft_in

SPACE = "widths: [8]\ndepths: [2]\nstrides: [1]\n"


def read_config(path):
    settings = open_config(path)
    return {name: getattr(settings, name) for name in settings.given}


@pytest.fixture
def saved(tmp_path):
    return lambda content: str(atomic_write(tmp_path / "mine.yaml", content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_reads_with_or_without_a_byte_order_mark(saved, encoding):
    assert read_config(saved("data: café\r\nlr: 1e-3\r\n".encode(encoding))) == {"data": "café", "lr": 0.001}


def test_tabs_and_no_break_spaces_may_indent_and_stay_as_they_are_in_a_value(saved):
    values = read_config(saved('data:\xa0"a\tb\xa0c"\nspace:\n\twidths:\t[8]\n\tdepths: [1]\n\tstrides: [1]\n'))
    assert (values["data"], values["space"]["widths"]) == ("a\tb\xa0c", [8])
    assert read_config(saved(yaml.safe_dump({"data": "a\xa0b"}, allow_unicode=True))) == {"data": "a\xa0b"}


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_config, "data: café".encode("cp1252"), "save it as UTF-8"),
        (read_config, "lr: 1".encode("utf-16"), "save it as UTF-8"),
        (read_config, "lr: 1".encode("utf-16-le"), "save it as UTF-8"),
        (read_config, "lr: 1\nLR: 2", "lr is given twice, as 1 and as 2"),
        (read_config, "epochs: yes", "epochs must be a valid number, not True"),
        (read_config, "lr: .nan", "lr must be a finite number"),
        (read_config, "batch_size: 1.5", "batch_size must be a valid integer"),
        (read_config, "schedule: fast", "schedule must be 'cosine', .* not 'fast'"),
        (read_config, "Version: 3\nfuture: 1", "version is 3.*upgrade"),
        (read_config, "space: {widht: [8]}", r"space: there is no key widht \(did you mean widths\?\)"),
        (open_space, SPACE + "Widths: [16]", "widths is given twice"),
        (open_space, SPACE + "kernels: [3, 4]", r"kernels\[1\] must be odd"),
        (open_space, SPACE + "expansions: []", "expansions must have at least 1"),
        (open_space, SPACE + "zero: 2", "zero must be a valid boolean"),
    ],
)
def test_a_wrong_file_is_refused_naming_the_file_and_the_field(saved, read, content, message):
    with pytest.raises(zoo.InputError, match=rf"mine\.yaml: .*{message}"):
        read(saved(content))


def test_shard_labels_that_are_not_unicode_are_refused_and_not_merged(tmp_path):
    with tarfile.open(tmp_path / "train.tar", "w") as archive:
        for name, data in (("0.png", b"x"), ("0.cls", b"caf\xe9"), ("1.png", b"x"), ("1.cls", b"caf\xe8")):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    with pytest.raises(zoo.InputError, match=r"train\.tar:0\.cls: .*UTF-8"):
        load_data(str(tmp_path / "train.tar"))


def test_a_named_draft_replaces_what_a_killed_process_left_and_leaves_nothing(tmp_path):
    atomic_write(tmp_path / ".job.partial" / "old", "half")
    with pytest.raises(KeyboardInterrupt), draft_in(tmp_path, "job") as draft:
        draft.mkdir()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []
