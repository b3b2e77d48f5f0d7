"""`python train.py --model proxyless` is `zoo train --model proxyless`."""

import sys

from zoo.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
