"""`zoo profile`: measures a latency table, or writes a template for one."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import torch

from zoo.costs.setups import batch_for
from zoo.data import load_data
from zoo.errors import InputError
from zoo.latency import Setup, Table, profile
from zoo.latency.sheet import write_template
from zoo.latency.table import distinct_layers
from zoo.models.space import SMALL_IMAGES, Space, open_space
from zoo.util.checks import MAX_IMAGE_SIZE, channel_count, check_int, class_count
from zoo.util.console import say
from zoo.util.files import check_writable

NOISY_SPREAD = 0.25
POOR_FIT = 0.05


def _subject(args: argparse.Namespace) -> tuple[Space, int, int, int]:
    space = open_space(args.space) if args.space else None
    size, channels, classes = (space or open_space("imagenet")).image_size, 3, 1000
    if args.data is not None:
        data = load_data(args.data, image_size=args.image_size)
        size, channels, classes = data.image_size, data.channels, len(data.classes)
    size = check_int("--image-size", size if args.image_size is None else args.image_size, 1, MAX_IMAGE_SIZE)
    channels = channel_count(channels if args.in_chans is None else args.in_chans)
    classes = class_count(classes if args.num_classes is None else args.num_classes)
    return space or open_space("small" if size <= SMALL_IMAGES else "imagenet"), size, channels, classes


def _table_path(args: argparse.Namespace) -> Path:
    """Where the table goes. One is never replaced unasked: a run may have to resume with it."""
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
    least, most = (table.predict(fixed) + sum(map(pick, costs)) for pick in (min, max))
    spread, error = table.spread or 0.0, table.calibration.error or 0.0
    say(f"hardware: {', '.join(f'{key} {value}' for key, value in table.hardware.items())}")
    say(f"this space's networks take {least:.4g} to {most:.4g} ms")
    say(f"spread of repeats {spread:.1%}; error on {table.calibration.networks} whole networks {error:.1%}")
    if spread > NOISY_SPREAD or error > POOR_FIT:
        say("that is high: measure again when the machine is idle, or with more --seconds")


def run(args: argparse.Namespace) -> None:
    template = args.template or (args.output or "").lower().endswith(".csv")
    gpu = torch.cuda.is_available() and args.runtime == "torch" and not template
    setup = Setup(args.device or ("cuda" if gpu else "cpu"), args.runtime, args.batch_size, args.threads)
    if template:
        path, rows = write_template(*_subject(args), args.output or "latency-template", setup.batch_size, args.force)
        say(f"wrote {path}, and {rows} ONNX files in {path.parent / 'layers'}")
        say(f"time each file on your device, fill in the ms column, and search with --latency-table {path}")
        return
    path, subject = _table_path(args), _subject(args)
    setup = replace(setup, batch_size=args.batch_size or batch_for(setup.device, subject[1]))
    say(f"timing {len(distinct_layers(*subject))} layers at {subject[1]} px: {setup}")
    table = profile(*subject, setup, seconds=args.seconds)
    table.save(path)
    _report(table, *subject)
    say(f"wrote {path}; search with --latency-table {path}")
