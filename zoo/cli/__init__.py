"""The `zoo` command. Each command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from zoo.errors import InputError
from zoo.util.checks import suggest

__all__ = ["main"]

_COMMANDS = {
    "train": "train",
    "profile": "profile",
    "export": "export",
    "evaluate": "evaluate",
    "predict": "predict",
    "list": "listing",
    "download": "download",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: {self.prog} --help")


def _parser(name: str) -> _Parser:
    module = importlib.import_module(f"zoo.cli.{_COMMANDS[name]}")
    # No abbreviations: a flag added later would break the scripts that used one.
    parser = _Parser(prog=f"zoo {name}", description=module.__doc__, allow_abbrev=False)
    module.add_arguments(parser)
    parser.set_defaults(command=module.run)
    return parser


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        lines = [f"  {name:10}{(_parser(name).description or '').splitlines()[0]}" for name in _COMMANDS]
        print("usage: zoo COMMAND [--help]", "", *lines, sep="\n")
        return 0 if arguments else 2
    name, *rest = arguments
    if name not in _COMMANDS:
        raise InputError(f"unknown command {name!r}{suggest(name, _COMMANDS)}. The commands: {', '.join(_COMMANDS)}")
    parser = _parser(name)
    args, unknown = parser.parse_known_args(rest)
    if unknown:
        word, flags = unknown[0].partition("=")[0], parser._option_string_actions
        parser.error(f"unknown flag {word}{suggest(word, flags)}" if word[:1] == "-" else f"unexpected {word!r}")
    return vars(args).pop("command")(args) or 0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code: 2 after bad input, which gets one line and no traceback."""
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
