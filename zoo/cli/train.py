"""`zoo train`: starts the ranks."""

import argparse

from zoo.job.launch import launch


def run(args: argparse.Namespace) -> int:
    return launch(vars(args))
