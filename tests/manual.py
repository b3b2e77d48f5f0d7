"""Finds the snippets and commands in the manual, and tries a command without running it."""

import contextlib
import io
import re
import shlex

from tests.ranks import ROOT
from zoo.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("C*.md")), *sorted(ROOT.glob("docs/*.md"))]
_TRAINER = re.compile(r"(?:scripts/run )?(?:zoo (?=[a-z])|(?:python|torchrun [^#]*?) (train)\.py\b)(.*)")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def is_command(line):
    return bool(_TRAINER.match(line))


def refusal_of(line):
    """Why `zoo` would not parse the line; empty if it would.

    A command names the first flag that it does not know. If that is one added at the end, it took all the rest.
    """
    train, rest = _TRAINER.match(line).groups()
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        main([*filter(None, [train]), *shlex.split(rest, comments=True), "--zzzz"])
    return "" if "unknown flag --zzzz" in printed.getvalue() else printed.getvalue() or "it ran"
