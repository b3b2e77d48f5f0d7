"""Measure a search space's latency table, or write a CSV template to fill in from another device."""

import argparse
import os
from pathlib import Path

import torch

from zoo.data import load_data
from zoo.errors import InputError
from zoo.latency import Setup, Table, profile
from zoo.latency.keys import distinct_layers
from zoo.latency.profiling import DEFAULT_SECONDS
from zoo.latency.setups import GPU_BATCH, RUNTIMES
from zoo.latency.template import write_template
from zoo.models.space import SMALL_IMAGES, Space, open_space
from zoo.util.checks import MAX_IMAGE_SIZE, channel_count, class_count, whole
from zoo.util.files import check_writable
from zoo.util.text import parse_yaml

NOISY_SPREAD = 0.25
POOR_FIT = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to time").add_argument
    add("--model", default="proxyless", choices=["proxyless"], help="the supernet")
    add("--space", help=f"a name, a file or JSON text (default: small up to {SMALL_IMAGES} px, else imagenet)")
    add("--data", help="take the image size, channels and classes from this data, as `zoo train` does")
    add("--image-size", type=int, metavar="PX", help="default: the data's, else the space's")
    add("--in-chans", type=int, metavar="N", help="default: the data's, else 3")
    add("--num-classes", type=int, metavar="N", help="default: the data's, else 1000")
    add = parser.add_argument_group("how to time it").add_argument
    add("--device", help="cpu, cuda, cuda:N, mps or xpu (default: cuda where PyTorch has it, else cpu)")
    add("--runtime", default="torch", choices=RUNTIMES, help="default: torch")
    add("--batch-size", type=int, metavar="N", help=f"default: 1 on the CPU, {GPU_BATCH} on a GPU")
    add("--threads", type=int, default=1, metavar="N", help="default: 1")
    add("--seconds", type=float, default=DEFAULT_SECONDS, help="time for at least this long (default: %(default)g)")
    add = parser.add_argument_group("what to write").add_argument
    add("--template", action="store_true", help="time nothing: write a CSV file to fill in, and each layer as ONNX")
    add("--output", metavar="PATH", help="default: latency.json, or latency-template/; NAME.csv implies --template")
    add("--force", action="store_true", help="replace what is at --output")


def _space(text: str) -> Space:
    if not text.lstrip().startswith("{"):
        return open_space(text)
    try:
        return open_space(parse_yaml(text))
    except InputError as error:
        raise InputError(f"--space: {error}") from None


def _subject(args: argparse.Namespace) -> tuple[Space, int, int, int]:
    space = _space(args.space) if args.space else None
    size, channels, classes = (space or open_space("imagenet")).image_size, 3, 1000
    if args.data is not None:
        data = load_data(args.data, image_size=args.image_size)
        size, channels, classes = data.image_size, data.channels, len(data.classes)
    size = whole("--image-size", size if args.image_size is None else args.image_size, 1, MAX_IMAGE_SIZE)
    channels = channel_count(channels if args.in_chans is None else args.in_chans)
    classes = class_count(classes if args.num_classes is None else args.num_classes)
    return space or open_space("small" if size <= SMALL_IMAGES else "imagenet"), size, channels, classes


def _table_path(args: argparse.Namespace) -> Path:
    """Checked before the slow part. A table is never replaced unasked: a run may have to resume with it."""
    path = Path(args.output or "latency.json").expanduser()
    if os.path.isdir(path) or (args.output or "").endswith(("/", os.sep)):
        path /= "latency.json"
    if os.path.exists(path) and not args.force:
        raise InputError(f"{path} exists. Give another --output, or --force to replace it")
    check_writable(path)
    return path


def _report(table: Table, space: Space, *sizes: int) -> None:
    fixed, rows = space.layers(*sizes)
    costs = [[table.price(layer) if layer else 0.0 for layer in row] for row in rows]
    cheapest, dearest = (table.predict(fixed) + sum(map(pick, costs)) for pick in (min, max))
    spread, error = table.spread or 0.0, table.calibration.error or 0.0
    print(f"hardware: {', '.join(f'{key} {value}' for key, value in table.hardware.items())}")
    print(f"this space's networks take {cheapest:.4g} to {dearest:.4g} ms")
    print(f"spread of repeats {spread:.1%}; error on {table.calibration.networks} whole networks {error:.1%}")
    if spread > NOISY_SPREAD or error > POOR_FIT:
        print("that is high: measure again when the machine is idle, or with more --seconds")


def run(args: argparse.Namespace) -> None:
    template = args.template or (args.output or "").lower().endswith(".csv")
    gpu = torch.cuda.is_available() and args.runtime == "torch" and not template
    setup = Setup(args.device or ("cuda" if gpu else "cpu"), args.runtime, args.batch_size, args.threads)
    if template:
        path, rows = write_template(*_subject(args), args.output or "latency-template", setup.batch_size, args.force)
        print(f"wrote {path}, and {rows} ONNX files in {path.parent / 'layers'}")
        print(f"time each file on your device, fill in the ms column, and search with --latency-table {path}")
        return
    path, subject = _table_path(args), _subject(args)
    print(f"timing {len(distinct_layers(*subject))} layers at {subject[1]} px: {setup}", flush=True)
    table = profile(*subject, setup, seconds=args.seconds)
    table.save(path)
    _report(table, *subject)
    print(f"wrote {path}; search with --latency-table {path}")
