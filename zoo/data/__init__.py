"""Data sets and their batches. Nothing here is a collective: ranks agree because each computes the same answer."""

from zoo.data.augment import Augment
from zoo.data.batches import Batch, eval_batches, steps_per_epoch, to_device, train_batches
from zoo.data.dataset import Data, Split
from zoo.data.identity import check_unchanged
from zoo.data.load import load_data

__all__ = [
    "Augment",
    "Batch",
    "Data",
    "Split",
    "check_unchanged",
    "eval_batches",
    "load_data",
    "steps_per_epoch",
    "to_device",
    "train_batches",
]
