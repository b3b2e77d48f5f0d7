"""`zoo evaluate`: scores a model on labelled images."""

import argparse
import json

from zoo.inference.evaluate import evaluate
from zoo.settings import check
from zoo.util.console import say, warn

_SETTINGS = ("data", "pretrained", "seed", "skip_corrupt", "batch_size", "device")


def run(args: argparse.Namespace) -> None:
    found = evaluate(args.model, check({key: getattr(args, key) for key in _SETTINGS}, as_flags=True), args.split, warn)
    if args.json:
        say(json.dumps(found))
        return
    images = f"all {found['images']:,}" if found["split"] == "all" else f"{found['images']:,} {found['split']}"
    say(f"Top-1 {found['top1']:.2%}, top-5 {found['top5']:.2%} on {images} images of {found['data']}")
