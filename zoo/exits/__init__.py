"""Early exits: small classifiers along a network, at which the images that they are sure of leave."""

from zoo.exits.adding import add_early_exits
from zoo.exits.model import NEVER, EarlyExits, without_exits
from zoo.exits.thresholds import set_thresholds

__all__ = ["NEVER", "EarlyExits", "add_early_exits", "set_thresholds", "without_exits"]
