import sys

from zoo.costs import timing

sys.modules[__name__] = timing
