"""The error that bad input raises."""


class InputError(ValueError):
    """Something that the user gave is wrong. The command line prints the message alone, with no traceback."""
