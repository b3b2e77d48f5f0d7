"""Takes networks for any budgets from a finished search, or writes a model as ONNX or for torch.export."""

import argparse

from zoo.errors import InputError
from zoo.inference.export_files import export_files
from zoo.inference.export_search import export_search
from zoo.inference.saved import local_path
from zoo.runs.folder import is_finished, is_run, locked
from zoo.runs.summary import Run
from zoo.settings import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [--target-ms X ...] [flags]\n       %(prog)s MODEL --onnx --torch-export [flags]"
    parser.add_argument("source", metavar="RUN or MODEL", help="a run's folder, a saved model or a name")
    parser.add_argument("--onnx", action="store_true", help="write ONNX files")
    parser.add_argument("--torch-export", action="store_true", help="write .pt2 files, for torch.export.load")
    parser.add_argument("--force", action="store_true", help="replace exports and files that exist")
    search = parser.add_argument_group("for a search")
    budgets = search.add_mutually_exclusive_group()
    for flag, text in (("--target-ms", "latency budgets [a spread]"), ("--target-macs", "or in millions of MACs")):
        budgets.add_argument(flag, nargs="+", action="extend", metavar="X", help=text)
    search.add_argument("--data", metavar="SOURCE", help="the search's data, if it has moved")
    search.add_argument("--device", metavar="NAME", help="auto, cpu or cuda [auto]")
    model = parser.add_argument_group("for a model")
    model.add_argument("--pretrained", action="store_true", help="a name's published weights")
    model.add_argument("--output", metavar="FOLDER", help="where the files go [beside a saved model, else here]")


def run(args: argparse.Namespace) -> None:
    flags = check({"data": args.data, "device": args.device}, as_flags=True)
    key, unit = ("target_ms", "ms") if args.target_ms else ("target_macs", "MMACs")
    targets = [check({key: value}, as_flags=True)[key] for value in getattr(args, key) or ()]
    suffixes = [".onnx"] * args.onnx + [".pt2"] * args.torch_export
    if (folder := local_path(args.source, args.pretrained)) and is_run(folder):
        if not is_finished(folder):
            with locked(folder):  # Says that it is still going, if it is.
                Run.open(folder)
        if Run.open(folder).searched:
            if args.pretrained or args.output is not None:
                raise InputError(f"--output and --pretrained are for one model, such as {folder / 'model'}")
            export_search(folder, targets, unit if targets else None, suffixes, flags, args.force)
            return
    elif folder is None and not suffixes:
        raise InputError(
            f"there is no run's folder at {args.source}. For a model's name, give --onnx or --torch-export."
        )
    if targets or "data" in flags:
        raise InputError(f"budgets and --data need the folder of a finished search, and {args.source} is none")
    if not suffixes:
        raise InputError(
            f"{args.source} is no search, so there are no budgets to export. Give --onnx or --torch-export."
        )
    export_files(args.source, args.pretrained, suffixes, args.output, args.force)
