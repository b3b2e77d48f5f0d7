"""Routes a dynamic network the same way on every rank, and keeps its gradients exact under DDP."""

from .api import Router, attach, strip
from .checkpointing import checkpoint
from .checks import any_rank, verify
from .errors import OutOfStepError
from .gates import Choice, Gate, Skip
from .tuned import distribute

__all__ = [
    "Choice",
    "Gate",
    "OutOfStepError",
    "Router",
    "Skip",
    "any_rank",
    "attach",
    "checkpoint",
    "distribute",
    "strip",
    "verify",
]
