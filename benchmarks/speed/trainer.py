"""How much of the main job's steps is work on the network, and how much is the trainer's own."""

import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

import zoo
from benchmarks.speed.timing import Bench
from zoo.searching.trial import Trial
from zoo.training.loop import Loop
from zoo.training.optimizing import GuardedOptimizer
from zoo.training.trainer import ModelRunner


def useful_share(seconds: dict[str, float]) -> float:
    """From the time in each timed method. One that never ran is a KeyError: the trainer has then changed."""
    useful = seconds["accumulate"] + seconds["losses"] + seconds["step"]
    return useful / (seconds["run"] - seconds["_validate"] - seconds["save"])


def share(bench: Bench, space: str) -> float:
    """Validation and checkpoints are no steps. Loading, logging and the ranks' votes are."""
    seconds: Counter[str] = Counter()

    def timed(owner: type, name: str) -> Any:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = original(*args, **kwargs)
            if bench.device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name] += time.perf_counter() - start
            return result

        return patch.object(owner, name, call)

    with ExitStack() as stack:
        for place in (
            (Loop, "run"),
            (Loop, "_validate"),
            (Loop, "save"),
            (ModelRunner, "accumulate"),
            (Trial, "losses"),
            (GuardedOptimizer, "step"),
        ):
            stack.enter_context(timed(*place))
        epochs, folder = bench.steps / 15, stack.enter_context(tempfile.TemporaryDirectory())
        zoo.search(space, output=folder, latency_table="macs", epochs=epochs, finetune_epochs=epochs, quiet=True)
    useful = useful_share(dict(seconds))
    if dist.get_rank() == 0:
        print(f"\n### The main job\n\nForward, backward, reduce and optimizer take {useful:.1%} of its steps.")
    return useful
