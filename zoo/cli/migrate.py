"""`zoo migrate`: writes an old whole-model pickle again, beside itself."""

import argparse
from pathlib import Path

from zoo.errors import InputError
from zoo.migrations.pickle_graph import rewrite
from zoo.migrations.pickles import upgrade
from zoo.util.console import say
from zoo.util.files import atomic_write


def run(args: argparse.Namespace) -> None:
    old = Path(args.file).expanduser()
    if old.is_dir():
        raise InputError(f"{old} is a folder. Runs and saved models open as they are: only a pickled model needs this")
    try:
        old.open("rb").close()
    except OSError as error:
        raise InputError(f"cannot read {old}: {error.strerror}") from error
    new = old.with_name(f"{old.stem}.new{old.suffix}")
    if new.exists() and not args.force:
        raise InputError(f"{new} exists; give --force to replace it")
    atomic_write(new, lambda file: rewrite(old, file, upgrade))
    say(f"wrote {new}")
