"""Every command's flags and help. This imports no torch, so that help and a mistyped flag answer at once."""

import argparse
import functools
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from zoo.models.space import SMALL_IMAGES
from zoo.settings import FIELDS, choices, details, flag, kind

_TRAINED = "a run's folder, a saved model, an ONNX file, or a name with --pretrained"


def _add_settings(parser: ArgumentParser, everything: bool) -> None:
    group = functools.cache(parser.add_argument_group)
    for name, field in FIELDS.items():
        text = str(field.description) + f": {', '.join(choices(field))}" * bool(choices(field))
        text = f"{text} [{field.default}]" if field.default and field.default is not True and text[-1] != "]" else text
        text = argparse.SUPPRESS if details(field).get("rare") and not everything else text
        add = functools.partial(group(details(field)["group"]).add_argument, default=argparse.SUPPRESS, dest=name)
        if kind(field) is bool:
            for value, spelling in ((True, flag(name)), (False, flag(f"no_{name}"))):
                shown = argparse.SUPPRESS if value == bool(field.default) else text
                add(spelling, action="store_const", const=value, help=shown)
        else:
            metavar = {int: "N", str: "NAME"}.get(str if choices(field) else kind(field), "X")
            many = "+" if isinstance(field.default, tuple) or details(field).get("many") else None
            add(flag(name), help=text, metavar=details(field).get("metavar", metavar), nargs=many)


def _add_width(parser: Any) -> None:
    parser.add_argument("--width", type=float, metavar="X", help="one width of a slimmable network, such as 0.5")


class _HelpAll(argparse.Action):
    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        full = ArgumentParser(parser.prog, parser.usage, formatter_class=parser.formatter_class)
        _add_settings(full, everything=True)
        full.print_help()
        parser.exit()


def _train(parser: ArgumentParser) -> None:
    """Trains a model, or searches for one. With no flags, searches on a small sample of Fashion-MNIST."""
    parser.usage = "%(prog)s [--model NAME] [--data SOURCE] [flags]"
    parser.epilog = "Each flag is also a key of the --config file. Each switch has a --no- form."
    parser.formatter_class = functools.partial(argparse.HelpFormatter, max_help_position=30, width=120)
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help="show every flag")
    _add_settings(parser, everything=False)


def _profile(parser: ArgumentParser) -> None:
    """Measures a search space's latency table, or writes a CSV template to fill in from another device."""
    add = parser.add_argument_group("what to time").add_argument
    add("--model", default="proxyless", metavar="NAME", help="proxyless, or a Once-for-All supernet [proxyless]")
    add("--space", help=f"a name, a file or JSON text (default: small up to {SMALL_IMAGES} px, else imagenet)")
    add("--data", help="take the image size, channels and classes from this data, as `zoo train` does")
    add("--image-size", type=int, metavar="PX", help="default: the data's, else the space's")
    add("--in-chans", type=int, metavar="N", help="default: the data's, else 3")
    add("--num-classes", type=int, metavar="N", help="default: the data's, else 1000")
    add = parser.add_argument_group("how to time it").add_argument
    add("--device", help="cpu, cuda, cuda:N, mps or xpu (default: cuda where PyTorch has it, else cpu)")
    add("--runtime", default="torch", choices=("torch", "onnxruntime"), help="default: torch")
    add("--batch-size", type=int, metavar="N", help="default: 1 on the CPU, 64 on a GPU")
    add("--threads", type=int, default=1, metavar="N", help="default: 1")
    add("--seconds", type=float, default=6.0, help="time for at least this long (default: %(default)g)")
    add = parser.add_argument_group("what to write").add_argument
    add("--template", action="store_true", help="time nothing: write a CSV file to fill in, and each layer as ONNX")
    add("--output", metavar="PATH", help="default: latency.json, or latency-template/; NAME.csv implies --template")
    add("--force", action="store_true", help="replace what is at --output")


def _export(parser: ArgumentParser) -> None:
    """Takes networks for any budgets from a finished search, or writes a model as ONNX or for torch.export."""
    parser.usage = "%(prog)s RUN [--target-ms X ...] [flags]\n       %(prog)s MODEL [--onnx] [--int8] [--torch-export]"
    parser.add_argument(
        "source", metavar="RUN or MODEL", help="a run's folder, a saved model, or a model's or supernet's name"
    )
    parser.add_argument("--onnx", action="store_true", help="write ONNX files, with their labels and preprocessing")
    parser.add_argument("--int8", action="store_true", help="write model.int8.onnx, if it loses at most two points")
    parser.add_argument("--data", metavar="SOURCE", help="for --int8, a search or thresholds [the run's own]")
    parser.add_argument("--skip-corrupt", action="store_true", help="with --int8, skip unreadable images")
    parser.add_argument("--torch-export", action="store_true", help="write .pt2 files, for torch.export.load")
    parser.add_argument("--force", action="store_true", help="replace what exists, and write int8 whatever it loses")
    search = parser.add_argument_group("for a search")
    budgets = search.add_mutually_exclusive_group()
    for name, text in (("--target-ms", "latency budgets [a spread]"), ("--target-macs", "or in millions of MACs")):
        budgets.add_argument(name, nargs="+", action="extend", metavar="X", help=text)
    search.add_argument("--device", metavar="NAME", help="auto, cpu or cuda [auto]")
    model = parser.add_argument_group("for a model")
    model.add_argument("--pretrained", action="store_true", help="a name's published weights")
    model.add_argument("--output", metavar="FOLDER", help="where the files go [beside a saved model, else here]")
    _add_width(model)
    exits = parser.add_argument_group("for a model with early exits")
    aims = exits.add_mutually_exclusive_group()
    for name, text in (
        ("--exit-loss", "set thresholds to lose at most so many points"),
        ("--exit-ms", "or for these mean latencies"),
    ):
        aims.add_argument(name, nargs="+", action="extend", metavar="X", help=text)
    exits.add_argument("--runtime", choices=("torch", "onnxruntime"), help="what to time in [onnxruntime on the CPU]")


def _evaluate(parser: ArgumentParser) -> None:
    """Scores a trained model on labelled images. Of several, prints a table of accuracy, latency, MACs and size."""
    parser.usage = "%(prog)s MODEL ... [--data SOURCE] [flags]"
    parser.add_argument("models", metavar="MODEL", nargs="+", help=_TRAINED)
    parser.add_argument("--data", metavar="SOURCE", help="as for zoo train [the run's own]")
    parser.add_argument(
        "--runtime", default="torch", choices=("torch", "onnxruntime"), help="times the table's PyTorch models [torch]"
    )
    parser.add_argument("--split", choices=("test", "val", "train", "all"), help="[test, else val, else all]")
    parser.add_argument("--seed", metavar="N", help="hold val out as training with this seed did [the run's own]")
    parser.add_argument("--pretrained", action="store_true", help="a name's published weights")
    _add_width(parser)
    parser.add_argument("--skip-corrupt", action="store_true", help="skip and list unreadable images")
    parser.add_argument("--batch-size", metavar="N", help="images at a time [the run's, or 64]")
    parser.add_argument("--device", metavar="NAME", help="auto, cpu or cuda [auto]")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _predict(parser: ArgumentParser) -> None:
    """Labels images with a trained model."""
    parser.usage = "%(prog)s MODEL IMAGE_OR_FOLDER ... [flags]"
    parser.add_argument("model", metavar="MODEL", help=_TRAINED)
    parser.add_argument("images", metavar="IMAGE_OR_FOLDER", nargs="+", help="folders are read at any depth")
    parser.add_argument("--top", metavar="K", type=int, default=3, help="labels for each image [3]")
    parser.add_argument("--pretrained", action="store_true", help="a name's published weights")
    _add_width(parser)
    parser.add_argument("--batch-size", metavar="N", default=64, help="images at a time [%(default)s]")
    parser.add_argument("--device", metavar="NAME", default="auto", help="auto, cpu or cuda [auto]")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print one JSON object")
    forms.add_argument("--csv", action="store_true", help="print a row for each label")


def _listing(parser: ArgumentParser) -> None:
    """Prints the models, their sizes and their pretrained weights."""
    parser.add_argument("pattern", nargs="?", default="", help="a word in the name, or a pattern such as 'sd_*'")


def _download(parser: ArgumentParser) -> None:
    """Fetches pretrained weights ahead of time, for machines with no network."""
    parser.add_argument("names", nargs="+", metavar="NAME", help="a name, timm/NAME, a URL or hf-hub:owner/repo")
    parser.add_argument("--output", metavar="FOLDER", help="also write the model as a folder that --model opens")
    parser.add_argument("--force", action="store_true", help="fetch again what is in the cache")


def _migrate(parser: ArgumentParser) -> None:
    """Writes an old whole-model pickle again, as FILE with .new before its suffix."""
    parser.add_argument("file", metavar="FILE", type=Path, help="what torch.save(model) wrote with an earlier release")
    parser.add_argument("--force", action="store_true", help="replace the new file if it exists")


# Each command's flags, and the module of this package whose `run(args)` does its work.
COMMANDS = {
    "train": (_train, "train"),
    "profile": (_profile, "profile"),
    "export": (_export, "export"),
    "evaluate": (_evaluate, "evaluate"),
    "predict": (_predict, "predict"),
    "list": (_listing, "listing"),
    "download": (_download, "download"),
    "migrate": (_migrate, "migrate"),
}
