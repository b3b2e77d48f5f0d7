"""`python train.py --space small` as a user types it, only shorter."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import zoo

from .jobs import FIXED, ROOT, rows, summary


def on_a_terminal(command, folder):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    environment, output = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}, b""
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            with suppress(OSError):  # How a terminal says that it was closed.
                while chunk := os.read(ours, 4096):
                    output += chunk
            assert process.wait(30) == 0, output.decode()
        finally:
            process.kill()
            os.close(ours)
    return output.decode()


def test_the_main_job_searches_the_sample_and_writes_its_folder(tmp_path):
    command = [sys.executable, ROOT / "train.py", "--space", "small", "--epochs", "0.25", "--finetune-epochs", "0.5"]
    output = on_a_terminal(command, tmp_path)
    for text in ("built-in sample", "Measuring every candidate", "Network found", "Accuracy:", "ms measured"):
        assert output.count(text) == 1
    assert re.search(r"search +\d+%\|.*loss \d.*expected [\d.]+ ms.* left", output)
    (run,) = (tmp_path / "runs").iterdir()
    found = summary(run)
    assert (found["eval_split"], found["eval_images"], found["resumed_from_step"]) == ("test", 2000, 0)
    assert found["world_size"] == min(2, len(os.sched_getaffinity(0)))
    assert found["accuracy"] > 0.5
    assert 0 < found["predicted_ms"] <= found["target_ms"]
    assert list(dict.fromkeys(row["phase"] for row in rows(run))) == ["warmup", "search", "finetune"]
    assert str(zoo.create_model(run / "model").architecture) == found["architecture"]
    options = {"num_classes": 10, "in_chans": 1, "space": "small", "image_size": 28}
    supernet = zoo.create_model("proxyless", latency_table=run / "latency.json", **options)
    assert supernet.cost_table(dict(zip(supernet.gates(), found["path"], strict=True))) == found["predicted_ms"]


def test_off_a_terminal_one_rank_prints_plain_lines(jobs, shapes):
    output = jobs.run(*FIXED, "--data", shapes, "--output", "run")
    assert not re.search(r"[\x1b|]", output)
    assert output.count("train step 7/14, loss") == output.count("Accuracy:") == 1
