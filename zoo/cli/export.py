"""`zoo export`: writes a search's networks, or a model's files."""

import argparse

from zoo.errors import InputError
from zoo.inference.export_exits import export_exits
from zoo.inference.export_files import INT8, ONNX, PROGRAM, export_files
from zoo.inference.export_search import export_search
from zoo.inference.export_supernet import export_supernet
from zoo.inference.saved import local_path
from zoo.registry import REGISTRY
from zoo.runs.folder import is_finished, is_run, locked
from zoo.runs.summary import Run
from zoo.settings import check, flag


def run(args: argparse.Namespace) -> None:
    flags = check({name: getattr(args, name) for name in ("data", "device", "skip_corrupt", "runtime")}, as_flags=True)
    key, unit = ("target_ms", "ms") if args.target_ms else ("target_macs", "MMACs")
    targets = [check({key: value}, as_flags=True)[key] for value in getattr(args, key) or ()]
    suffixes = [ONNX] * args.onnx + [INT8] * args.int8 + [PROGRAM] * args.torch_export
    if targets and args.width is not None:
        raise InputError("--width is for a slimmable network, and a budget for a search or a supernet: give one")
    if aim := next((name for name in ("exit_loss", "exit_ms") if getattr(args, name)), None):
        if targets or args.width is not None or args.pretrained:
            other = flag(key) if targets else "--pretrained" if args.pretrained else "--width"
            raise InputError(
                f"{flag(aim)} is for your own model with early exits, and {other} is not: give one of them"
            )
        aims = [check({aim: value}, as_flags=True)[aim] for value in getattr(args, aim)]
        export_exits(args.source, aims, aim == "exit_ms", suffixes, args.output, flags, args.force)
        return
    folder = local_path(args.source, args.pretrained)
    if args.runtime and (not args.target_ms or (folder and is_run(folder))):
        raise InputError("--runtime is for --exit-loss and --exit-ms, and for a supernet's --target-ms")
    if folder and is_run(folder):
        if not is_finished(folder):
            with locked(folder):  # Says that it is still going, if it is.
                Run.open(folder)
        if Run.open(folder).searched and args.width is None:
            if args.pretrained or args.output is not None:
                raise InputError(f"--output and --pretrained are for one model, such as {folder / 'model'}")
            export_search(folder, targets, unit if targets else None, suffixes, flags, args.force)
            return
    elif targets and (folder or args.pretrained or args.source in REGISTRY):
        export_supernet(args.source, args.pretrained, targets, unit, suffixes, args.output, flags, args.force)
        return
    elif folder is None and not suffixes:
        raise InputError(
            f"there is no run's folder at {args.source}. For a model's name, give --onnx or --torch-export."
        )
    if targets:
        raise InputError(
            f"budgets need the folder of a finished search, and {args.source} is none. Early exits take --exit-ms."
        )
    if "data" in flags and not args.int8:
        raise InputError(f"--data is for --int8, or for the folder of a finished search, and {args.source} is none")
    if not suffixes:
        raise InputError(
            f"{args.source} is no search, so there are no budgets to export. Give --onnx or --torch-export."
        )
    export_files(args.source, args.pretrained, suffixes, args.output, flags, args.force, args.width)
