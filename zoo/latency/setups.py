import sys

from zoo.costs import setups

sys.modules[__name__] = setups
