"""Each example trains on two ranks, learns, and ends with ranks that agree."""

import os
import re
import subprocess
import sys
from statistics import mean

import pytest

from tests.ranks import ROOT
from tests.scripts import torchrun


def assert_trained(printed):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)$", printed, re.MULTILINE)]
    assert mean(losses[-3:]) < 0.8 * losses[0], printed
    assert printed.endswith("the ranks agree\n")


# A thread of gloo's that frees a tensor while Python exits aborts the process, though seldom.
THEN_LOOK_FOR_THREADS = """
import pathlib, own_resnet
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert "gloo" not in str(names), names
"""


def test_an_example_runs_under_torchrun_and_leaves_no_thread_behind(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    (script := tmp_path / "script.py").write_text(THEN_LOOK_FOR_THREADS)
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(script)]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'examples'}"}
    printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=200)
    assert_trained(printed)
    assert len(set(re.findall(r"kept \[.*\]", printed))) > 3


@pytest.mark.parametrize(
    ("command", "says"),
    [
        ("own_search.py", "likeliest candidates"),
        ("own_search.py --checkpoint", "likeliest candidates"),
        ("sandwich.py", "accuracy with one block"),
        ("checkpointing.py", "its BatchNorm updated"),
        ("checkpointing.py --reentrant", "its BatchNorm updated"),
        ("sync_batchnorm.py", "changed no weight"),
        ("accumulate_and_stop.py", "stopped early"),
        ("accumulate_and_stop.py --one-route", "stopped early"),
        ("with_lightning.py", "step 29"),
        ("with_lightning.py --manual", "step 29"),
        ("with_accelerate.py", "step 59"),
        ("with_trainer.py", "step 30"),
        ("any_network.py", "experts idle"),
        ("sharded.py FOLDER", "resumed"),
    ],
)
def test_the_example_learns_and_its_ranks_agree(command, says, tmp_path):
    name, *flags = [str(tmp_path) if word == "FOLDER" else word for word in command.split()]
    printed = torchrun(ROOT / "examples" / name, *flags).stdout
    assert_trained(printed)
    assert says in printed
