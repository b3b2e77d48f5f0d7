"""Keeps the names importable that pickles of version 0.1.0 hold: those of a `distribute` or stock DDP wrapper."""

import sys

from . import handshake, sync, torch_internals
from .backends.routed import wrapper

sys.modules.update({"router.private": torch_internals, "router.tuned": wrapper})
vars(handshake)["share_after_join"] = sync.share_after_join
