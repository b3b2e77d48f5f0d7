"""The step time of LayerDrop under `RoutedTrainer`, beside the stock `Trainer`. A small BART, one thread a rank.

torchrun --nproc-per-node 2 -m benchmarks.layerdrop

BART has a LayerDrop of its own, so the stock Trainer is timed with that too: with each rank's own draw, as where ranks
are seeded apart, and with one draw for all, which Trainer's common seed gives while the ranks use the generator alike.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers import BartConfig, BartForConditionalGeneration, Trainer, TrainerCallback, TrainingArguments

import zoo
from router.integrations.transformers import RoutedTrainer

RATE, BATCH, LENGTH, WARM_UP = 0.2, 4, 32, 2
NONE, OWN, COMMON, ROUTED = "Trainer, no LayerDrop", "Trainer, a draw a rank", "Trainer, one draw", "RoutedTrainer"


class Clock(TrainerCallback):
    """Records when each step ends. With `apart`, it gives each rank a seed of its own."""

    def __init__(self, seed: int, apart: bool) -> None:
        self.seed, self.apart, self.marks = seed, apart, []

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if not self.marks:
            torch.manual_seed(self.seed + 1000 * self.apart * args.process_index)
        self.marks.append(time.perf_counter())


def bart(width: int, rate: float) -> Any:
    sizes = {"layers": 6, "attention_heads": 4, "ffn_dim": 4 * width, "layerdrop": rate}
    sides = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    return BartForConditionalGeneration(BartConfig(vocab_size=1000, d_model=width, **sides))


def flops_saved(width: int) -> float:
    """On average: the rate, times the layers' share."""
    counts, row = [], torch.randint(4, 1000, (1, LENGTH))
    for rate in (0.0, 1.0):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            bart(width, rate)(row, labels=row)
        counts.append(counter.get_total_flops())
    return RATE * (1 - counts[1] / counts[0])


def step_times(way: str, width: int, steps: int, seed: int) -> list[float]:
    model = bart(width, 0.0 if way == NONE else RATE)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(4, 1000, (1024, LENGTH))]
    clock = Clock(seed, apart=way == OWN)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=WARM_UP + steps,
            per_device_train_batch_size=BATCH,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            ddp_find_unused_parameters=way != NONE,
        )
        kind = RoutedTrainer if way == ROUTED else Trainer
        model = zoo.add_layerdrop(model, seed=seed) if way == ROUTED else model
        trainer = kind(model, arguments, train_dataset=rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [end - start for start, end in pairwise(clock.marks[WARM_UP - 1 :])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=192)
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, default=3, help="the ways take turns, so that drift reaches all alike")
    args = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    times: dict[str, list[float]] = {way: [] for way in (NONE, OWN, COMMON, ROUTED)}
    for seed in range(args.rounds):
        for way in times:
            times[way] += step_times(way, args.width, args.steps, seed)
    means = {way: statistics.mean(seconds) for way, seconds in times.items()}  # Dropping makes steps unequal.
    if dist.get_rank() == 0:
        for way, mean in means.items():
            print(f"{way}: {1000 * mean:.0f} ms, {mean / means[NONE]:.2f}")
        print(f"The rate saves {flops_saved(args.width):.1%} of the FLOPs.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
