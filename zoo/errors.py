"""The error that bad input raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user gave is wrong. The command line prints the message alone, with no traceback."""


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Puts `subject`, such as a file's name, before the message of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from error.__cause__
