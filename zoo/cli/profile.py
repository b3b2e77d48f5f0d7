"""`zoo profile`: measures a latency table, or writes a template for one."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import torch

from zoo.costs import CostTable, Setup
from zoo.costs.setups import batch_for
from zoo.costs.sheet import write_template
from zoo.data import load_data
from zoo.errors import InputError
from zoo.factory import create_model
from zoo.models.space import SMALL_IMAGES, open_space
from zoo.pretrained.build import build
from zoo.supernets.layered import CALIBRATION_NETWORKS, Layered
from zoo.supernets.shared import SharedProxyless
from zoo.util.checks import MAX_IMAGE_SIZE, channel_count, check_int, class_count
from zoo.util.console import say
from zoo.util.files import check_writable

NOISY_SPREAD = 0.25
POOR_FIT = 0.05


def _named(args: argparse.Namespace) -> Layered:
    """A supernet that has a space of its own."""
    if not isinstance(model := create_model(args.model), Layered):
        raise InputError(
            f"--model must be proxyless or a Once-for-All supernet, whose layers can be timed apart; not {args.model}"
        )
    if args.space:
        raise InputError(f"--space is for proxyless: {args.model}'s own blocks are its space")
    return model


def _supernet(args: argparse.Namespace) -> Layered:
    named = None if args.model == "proxyless" else _named(args)
    space = open_space(args.space) if args.space else None
    size, channels, classes = (space or open_space("imagenet")).image_size, 3, 1000
    if named:
        size, channels, classes = named.image_size, named.in_chans, named.num_classes
    if args.data is not None:
        data = load_data(args.data, image_size=args.image_size)
        size, channels, classes = data.image_size, data.channels, len(data.classes)
    size = check_int("--image-size", size if args.image_size is None else args.image_size, 1, MAX_IMAGE_SIZE)
    channels = channel_count(channels if args.in_chans is None else args.in_chans)
    classes = class_count(classes if args.num_classes is None else args.num_classes)
    if named:
        options = named.options() | {"image_size": size}
        return build(named.registered_as, classes, channels, options, None, None)
    return SharedProxyless(
        space or open_space("small" if size <= SMALL_IMAGES else "imagenet"), size, classes, channels
    )


def _table_path(args: argparse.Namespace) -> Path:
    """Where the table goes. One is never replaced unasked: a run may have to resume with it."""
    path = Path(args.output or "latency.json").expanduser()
    if os.path.isdir(path) or (args.output or "").endswith(("/", os.sep)):
        path /= "latency.json"
    if os.path.exists(path) and not args.force:
        raise InputError(f"{path} exists. Give another --output, or --force to replace it")
    check_writable(path)
    return path


def _report(table: CostTable) -> None:
    (least, most), spread, error = table.range(), table.spread or 0.0, table.error or 0.0
    say(f"hardware: {', '.join(f'{key} {value}' for key, value in table.hardware.items())}")
    say(f"this space's networks take {least:.4g} to {most:.4g} ms")
    say(f"spread of repeats {spread:.1%}; error on {CALIBRATION_NETWORKS} whole networks {error:.1%}")
    if spread > NOISY_SPREAD or error > POOR_FIT:
        say("that is high: measure again when the machine is idle, or with more --seconds")


def run(args: argparse.Namespace) -> None:
    template = args.template or (args.output or "").lower().endswith(".csv")
    gpu = torch.cuda.is_available() and args.runtime == "torch" and not template
    setup = Setup(args.device or ("cuda" if gpu else "cpu"), args.runtime, args.batch_size, args.threads)
    if template:
        path, rows = write_template(
            _supernet(args).each_layer(), args.output or "latency-template", setup.batch_size, args.force
        )
        say(f"wrote {path}, and {rows} ONNX files in {path.parent / 'layers'}")
        say(f"time each file on your device, fill in the ms column, and search with --latency-table {path}")
        return
    path, supernet = _table_path(args), _supernet(args)
    setup = replace(setup, batch_size=args.batch_size or batch_for(setup.device, supernet.image_size))
    say(f"timing {len(set(supernet.each_layer()))} layers at {supernet.image_size} px: {setup}")
    supernet.price(setup, seconds=args.seconds)
    supernet.cost_table.save(path)
    _report(supernet.cost_table)
    say(f"wrote {path}; search with --latency-table {path}")
