"""The `zoo` command. A command's flags are in `flags.py`, and its module is imported only to run it."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from zoo import __version__
from zoo.cli.flags import COMMANDS
from zoo.errors import InputError
from zoo.util.checks import suggest
from zoo.util.console import print_error

__all__ = ["main"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See: {self.prog} --help")


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        lines = [f"  {name:10}{add_flags.__doc__}" for name, (add_flags, _) in COMMANDS.items()]
        print("usage: zoo COMMAND [--help]", "       zoo --version", "", *lines, sep="\n")
        return 0 if arguments else 2
    name, *rest = arguments
    if name == "--version":
        print(f"dynamic-zoo {__version__}")
        return 0
    if name not in COMMANDS:
        raise InputError(f"unknown command {name!r}{suggest(name, COMMANDS)}. The commands: {', '.join(COMMANDS)}")
    add_flags, module = COMMANDS[name]
    # No abbreviations: a flag added later would break the scripts that used one.
    add_flags(parser := _Parser(prog=f"zoo {name}", description=add_flags.__doc__, allow_abbrev=False))
    args, unknown = parser.parse_known_args(rest)
    if unknown:
        word, flags = unknown[0].partition("=")[0], parser._option_string_actions
        parser.error(f"unknown flag {word}{suggest(word, flags)}" if word[:1] == "-" else f"unexpected {word!r}")
    return importlib.import_module(f"zoo.cli.{module}").run(args) or 0


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit code: 2 after bad input, which gets one line and no traceback."""
    try:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has left, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would fail again as it exits.
        return 141  # As a shell reports a command that SIGPIPE ended.
    except InputError as error:
        print_error(str(error))
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
