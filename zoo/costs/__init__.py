"""What a network costs: counting and timing a routed model, the cost table, and the best route for a budget."""

from zoo.costs.budget import Budget, Unit
from zoo.costs.measuring import measure, measure_modules
from zoo.costs.pricing import price
from zoo.costs.setups import Setup
from zoo.costs.sources import open_table
from zoo.costs.table import CostTable, Route

__all__ = ["Budget", "CostTable", "Route", "Setup", "Unit", "measure", "measure_modules", "open_table", "price"]
