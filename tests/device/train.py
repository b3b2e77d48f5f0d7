"""`train.py` with the stand-in as the machine's GPU. Each spawned rank imports this file again."""

import atexit
import sys
from pathlib import Path

from tests.device import standin
from zoo.cli import main
from zoo.costs import setups, timing


def time_briefly():
    """Timing takes seconds, on batches that are meant to fill a real GPU."""
    setups.MAX_GPU_BATCH, timing.MAX_SAMPLES = 2, 1


def name_threads():
    names = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    sys.stdout.write(f"threads at exit: {names}\n")  # In one piece: the ranks end together.


if __name__ in ("__main__", "__mp_main__"):
    standin.install()
    time_briefly()
    atexit.register(name_threads)
if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
