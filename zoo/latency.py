"""`Setup`, for `supernet.price(zoo.latency.Setup())`. All else about latency is in `zoo.costs`."""

from zoo.costs import Setup, open_table

__all__ = ["Setup", "open_table"]
