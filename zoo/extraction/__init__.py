"""One route of a routed model as a plain module, and BatchNorm statistics of its own."""

from zoo.extraction.fixing import extract
from zoo.extraction.recalibration import recalibrate

__all__ = ["extract", "recalibrate"]
