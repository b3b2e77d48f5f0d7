"""Latency tables: measure one, or open one, and price a network's layers with it.

Call `table.check(space, ...)` before pricing a space's layers one by one: only it knows enough to give the whole
`zoo profile` command when an entry is missing.
"""

from zoo.costs.measuring import measure, measure_modules
from zoo.costs.setups import Setup
from zoo.latency.profiling import profile
from zoo.latency.sources import open_table
from zoo.latency.table import Table

__all__ = ["Setup", "Table", "measure", "measure_modules", "open_table", "profile"]
