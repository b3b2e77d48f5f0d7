"""Labels images with a trained model."""

import argparse
import sys
from collections.abc import Iterator

from zoo.inference.evaluate import BATCH_SIZE
from zoo.inference.output import as_csv, as_json, as_text
from zoo.inference.predict import Prediction, find_images, predict
from zoo.inference.saved import one_process, open_classifier
from zoo.settings import check
from zoo.util.checks import MAX_CLASSES, whole
from zoo.util.console import printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL IMAGE_OR_FOLDER ... [flags]"
    parser.add_argument("model", metavar="MODEL", help="a run's folder, a saved model, or a name with --pretrained")
    parser.add_argument("images", metavar="IMAGE_OR_FOLDER", nargs="+", help="folders are read at any depth")
    parser.add_argument("--top", metavar="K", type=int, default=3, help="labels for each image [3]")
    parser.add_argument("--pretrained", action="store_true", help="a name's published weights")
    parser.add_argument("--batch-size", metavar="N", default=BATCH_SIZE, help=f"images at a time [{BATCH_SIZE}]")
    parser.add_argument("--device", metavar="NAME", default="auto", help="auto, cpu or cuda [auto]")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print one JSON object")
    forms.add_argument("--csv", action="store_true", help="print a row for each label")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if any file got no label."""
    flags = check({"batch_size": args.batch_size, "device": args.device}, as_flags=True)
    top, world, store = whole("--top", args.top, 1, MAX_CLASSES), one_process(flags["device"]), find_images(args.images)
    saved, failed = open_classifier(args.model, args.pretrained), False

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
