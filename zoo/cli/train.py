"""Trains a model, or searches for one. With no flags, searches on a small sample of Fashion-MNIST."""

import argparse
import functools
from typing import Any

from zoo.job.launch import launch
from zoo.settings import OPTIONS, flag


def _add_settings(parser: argparse.ArgumentParser, everything: bool) -> None:
    groups = {name: parser.add_argument_group(name) for name in dict.fromkeys(o.group for o in OPTIONS.values())}
    for name, option in OPTIONS.items():
        default = "" if option.default in (None, (), 0) else f" [{option.default}]"
        text = option.help + default if everything or not option.rare else argparse.SUPPRESS
        add = functools.partial(groups[option.group].add_argument, default=argparse.SUPPRESS, dest=name)
        if option.kind is not bool:
            add(flag(name), help=text, metavar=option.metavar, nargs="+" if option.kind is tuple else None)
            continue
        for value, spelling in ((True, flag(name)), (False, flag(f"no_{name}"))):
            add(
                spelling,
                action="store_const",
                const=value,
                help=argparse.SUPPRESS if value == bool(option.default) else text.removesuffix(" [True]"),
            )


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        whole = argparse.ArgumentParser(parser.prog, parser.usage, formatter_class=parser.formatter_class)
        _add_settings(whole, everything=True)
        whole.print_help()
        parser.exit()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--model NAME] [--data SOURCE] [flags]"
    parser.epilog = "Each flag is also a key of the --config file. Each switch has a --no- form."
    parser.formatter_class = functools.partial(argparse.HelpFormatter, max_help_position=30, width=120)
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help="show every flag")
    _add_settings(parser, everything=False)


def run(args: argparse.Namespace) -> int:
    return launch(vars(args))
