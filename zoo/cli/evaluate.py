"""Scores a trained model on labelled images: top-1 and top-5."""

import argparse
import json

from zoo.inference.evaluate import SPLITS, evaluate
from zoo.settings import check
from zoo.util.console import say, warn

_SETTINGS = ("data", "pretrained", "seed", "skip_corrupt", "batch_size", "device")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [--data SOURCE] [flags]"
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a saved model, or a name with --pretrained")
    parser.add_argument("--data", metavar="SOURCE", help="an image folder, tar shards or a data set [the run's own]")
    parser.add_argument("--split", choices=SPLITS, help="the images to score [test, else val, else all]")
    parser.add_argument("--seed", metavar="N", help="hold val out as training with this seed did [the run's own]")
    parser.add_argument("--pretrained", action="store_true", help="a name's published weights")
    parser.add_argument("--skip-corrupt", action="store_true", help="skip and list unreadable images")
    parser.add_argument("--batch-size", metavar="N", help="images at a time [the run's, or 64]")
    parser.add_argument("--device", metavar="NAME", help="auto, cpu or cuda [auto]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    found = evaluate(args.model, check({key: getattr(args, key) for key in _SETTINGS}, as_flags=True), args.split, warn)
    if args.json:
        say(json.dumps(found))
        return
    images = f"all {found['images']:,}" if found["split"] == "all" else f"{found['images']:,} {found['split']}"
    say(f"Top-1 {found['top1']:.2%}, top-5 {found['top5']:.2%} on {images} images of {found['data']}")
