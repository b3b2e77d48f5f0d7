"""One `engine.Backend` for each way to distribute a model. Importing a backend's module registers it."""

from . import fsdp, stock_ddp  # noqa: F401
