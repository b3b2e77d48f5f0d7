import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from tests.data.files import make_folder, write
from zoo.data import eval_batches, load_data, train_batches
from zoo.data.workers import prefetch
from zoo.errors import InputError

# Like a trainer: it notes a signal, and goes on needing batches. It never closes the generator.
TRAINER = """
import multiprocessing, signal, sys
from zoo.data import load_data, train_batches

signals = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: signals.append(number))
data = load_data()
batches = train_batches(data, data.train, batch_size=256, seed=0, workers=2)
next(batches)
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
sys.stdin.readline()
for _ in range(50):
    next(batches)
print(len(set(signals)))
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="workers are guarded fully only on Linux")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.fixture
def trainer():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command, root = [sys.executable, "-c", TRAINER], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, text=True, start_new_session=True, **pipes) as process:
        try:
            workers = [int(pid) for pid in process.stdout.readline().split()]
            assert len(workers) == 2 and all(map(is_running, workers))
            yield process, workers
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@linux
def test_trainer_gets_batches_after_its_whole_group_is_signalled_and_then_exits(trainer):
    process, workers = trainer
    os.killpg(process.pid, signal.SIGTERM)
    os.killpg(process.pid, signal.SIGINT)
    output, errors = process.communicate("\n", timeout=60)
    assert (process.returncode, output) == (0, "2\n") and "Traceback" not in errors
    assert not any(map(is_running, workers))


@linux
def test_workers_end_with_a_killed_trainer(trainer):
    process, workers = trainer
    process.kill()
    deadline = time.monotonic() + 3  # PyTorch's own watchdog would take five
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, workers))


@linux
def test_workers_are_silent_when_the_trainer_dies_while_taking_a_batch():
    dies = "import os; multiprocessing.connection.answer_challenge = lambda *_: os._exit(9)"
    command = [sys.executable, "-c", TRAINER.replace("sys.stdin.readline()", dies)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=60)
    assert ended.returncode == 9
    assert "Traceback" not in ended.stderr


def test_closing_the_generator_stops_its_workers(sample):
    before = set(multiprocessing.active_children())
    batches = train_batches(sample, sample.train, batch_size=8, seed=0, workers=2)
    next(batches)
    assert len(set(multiprocessing.active_children()) - before) == 2
    batches.close()
    assert set(multiprocessing.active_children()) <= before


def test_an_error_stops_the_workers(tmp_path):
    make_folder(tmp_path, {"train/a": 1, "train/b": 1, "val/b": 9})
    write(tmp_path / "val" / "a" / "bad.png", b"")
    data, before = load_data(str(tmp_path)), set(multiprocessing.active_children())
    with pytest.raises(InputError) as caught:
        list(eval_batches(data, data.val, batch_size=1, workers=2))
    assert caught.value.path.endswith("bad.png") and set(multiprocessing.active_children()) <= before


def test_images_in_memory_need_no_workers(sample):
    before = set(multiprocessing.active_children())
    batches = train_batches(sample, sample.train, batch_size=8, seed=0)
    next(batches)
    assert set(multiprocessing.active_children()) <= before


def fail(kind, *_):
    raise kind("gone")


class CutOff:
    """Fails as it is received, as a tensor does whose worker dies while handing over its memory."""

    def __init__(self, kind):
        self.kind = kind

    def __reduce__(self):
        return fail, (self.kind,)


@linux
@pytest.mark.parametrize("kind", [ConnectionResetError, EOFError])
def test_a_batch_cut_off_in_transit_is_a_lost_worker_and_a_workers_own_error_is_not(kind, monkeypatch):
    monkeypatch.setattr("zoo.data.workers._SECONDS_TO_DIE", 0)  # This worker lives on.
    with pytest.raises(RuntimeError, match=r"^DataLoader worker"):
        next(prefetch(lambda number: CutOff(kind), range(1), workers=1, pin_memory=False))
    with pytest.raises(kind, match="gone"):
        next(prefetch(lambda number: fail(kind), range(1), workers=1, pin_memory=False))


def hang_up_and_die_later(number):
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
    return CutOff(EOFError)


@linux
def test_a_worker_that_hangs_up_before_it_is_dead_is_reported_with_its_signal():
    with pytest.raises(RuntimeError, match=r"^DataLoader worker .* killed by signal"):
        next(prefetch(hang_up_and_die_later, range(1), workers=1, pin_memory=False))
