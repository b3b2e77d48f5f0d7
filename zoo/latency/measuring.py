import sys

from zoo.costs import measuring

sys.modules[__name__] = measuring
