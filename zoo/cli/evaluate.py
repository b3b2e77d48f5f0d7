"""`zoo evaluate`: scores a model on labelled images, or compares several."""

import argparse
import functools
import json

from zoo.inference.compare import as_table, compare
from zoo.inference.evaluate import evaluate, scored_on, select
from zoo.inference.exits import exit_line
from zoo.inference.saved import one_process, open_classifier
from zoo.runs.accuracy import recall_line
from zoo.settings import check
from zoo.util.console import say, warn

_SETTINGS = ("data", "seed", "skip_corrupt", "batch_size", "device")
_MOST_CLASSES = 30


def run(args: argparse.Namespace) -> None:
    flags = check({key: getattr(args, key) for key in _SETTINGS}, as_flags=True)
    world, warn_once = one_process(flags.get("device", "auto")), functools.cache(warn)
    models = [open_classifier(name, args.pretrained, args.width) for name in args.models]
    # A model with no run is scored on the first run's images, so that the rows compare.
    first_run = next((saved.run for saved in models if saved.run), None)
    images_of = functools.cache(lambda folder: select(folder, flags, args.split, warn_once))
    pairs = [(saved, images_of(saved.run or first_run)) for saved in models]
    if len(pairs) > 1:
        found = compare(pairs, world, args.runtime, warn)
        lines = list(as_table(found))
    else:
        found = evaluate(*pairs[0], world, warn)
        accuracy = f"Top-1 {found['top1']:.2%}, top-5 {found['top5']:.2%} on {scored_on(found)}"
        lines = [accuracy, recall_line(found, _MOST_CLASSES), *([exit_line(found)] if "exit_shares" in found else [])]
    for line in [json.dumps(found)] if args.json else lines:
        say(line)
