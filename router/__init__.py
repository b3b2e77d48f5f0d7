"""Routes a dynamic network the same way on every rank, and keeps its gradients exact under DDP."""

from .api import Router, attach, strip
from .backends.routed.wrapper import distribute
from .backends.sharding import shard
from .checkpointing import checkpoint
from .distributed_checkpoint import drop_unsaved_state
from .errors import OutOfStepError
from .gates import Choice, Gate, Skip, Value
from .sync import any_rank, verify

__all__ = ["Choice", "Gate", "OutOfStepError", "Router", "Skip", "Value"]
__all__ += ["any_rank", "attach", "checkpoint", "distribute", "drop_unsaved_state", "shard", "strip", "verify"]
