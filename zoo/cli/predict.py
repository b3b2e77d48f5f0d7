"""`zoo predict`: labels images."""

import argparse
import sys
from collections.abc import Iterator

from zoo.inference.predict import Prediction, as_csv, as_json, as_text, find_images, predict
from zoo.inference.saved import one_process, open_classifier
from zoo.settings import check
from zoo.util.checks import MAX_CLASSES, check_int
from zoo.util.console import printable, say


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any file got no label."""
    flags = check({"batch_size": args.batch_size, "device": args.device}, as_flags=True)
    top, world, store = (
        check_int("--top", args.top, 1, MAX_CLASSES),
        one_process(flags["device"]),
        find_images(args.images),
    )
    saved, failed = open_classifier(args.model, args.pretrained, args.width), False

    def predictions() -> Iterator[Prediction]:
        nonlocal failed
        for prediction in predict(saved, store, world, top, flags["batch_size"]):
            if prediction.error:
                failed = True
                print(printable(f"error: cannot label {prediction.path}: {prediction.error}"), file=sys.stderr)
            yield prediction

    for line in (as_json if args.json else as_csv if args.csv else as_text)(predictions()):
        say(line)
    return int(failed)
