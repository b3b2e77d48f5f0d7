"""The command answers without loading torch, timm still learns our models, and a closed pipe is no error."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import zoo
from zoo.cli import main
from zoo.cli.flags import COMMANDS

ROOT = Path(__file__).parents[1]


def python(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "timeout": 250} | options
    return subprocess.run([sys.executable, *words], cwd=ROOT, **options)


@pytest.mark.parametrize(
    ("words", "code", "answer"),
    [
        ("-m zoo --help", 0, "profile"),
        ("-m zoo --version", 0, f"dynamic-zoo {zoo.__version__}"),
        ("-m zoo export --help", 0, "--onnx"),
        ("train.py --help", 0, "--target-ms"),
        ("train.py --epoch 3", 2, "did you mean --epochs?"),
    ],
)
def test_help_the_version_and_a_mistyped_flag_import_neither_torch_nor_timm(words, code, answer):
    done = python("-X", "importtime", *words.split())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == code and answer in done.stdout + done.stderr
    assert "zoo.cli.flags" in imported and not imported & {"torch", "timm", "numpy"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    assert f"usage: zoo {name}" in capsys.readouterr().out


# Each order gets a fresh timm and zoo in a fork, which spares importing torch again.
ORDERS = """
import os, torchvision
orders = [
    "import zoo, timm",
    "import timm, zoo",
    "import zoo, importlib.util; importlib.util.find_spec('timm'); from timm.layers import Mlp",
    "import zoo.models.base",  # It is half loaded when it imports timm.
]
for order in orders:
    if not os.fork():
        exec(order)
        import timm
        print(timm.is_model("sd_resnet20") and timm.create_model("proxyless_fashion").num_classes, flush=True)
        os._exit(0)
    os.wait()
"""


def test_timm_knows_our_models_in_any_order_of_imports():
    done = python("-c", ORDERS)
    assert done.stdout.split() == ["10"] * 4, done.stderr


@pytest.mark.parametrize("words", ["--help", "train --help-all", "list proxyless_fashion"])
def test_a_closed_pipe_ends_a_command_quietly(words):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        done = python("-m", "zoo", *words.split(), stdout=pipe, env=os.environ | {"PYTHONUNBUFFERED": ""})
    assert (done.returncode, done.stderr) == (141, "")
