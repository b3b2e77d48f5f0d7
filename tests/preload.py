"""What the tests' fork server imports, once, so that no rank, job or script has to.

Nothing here may start a thread, which would not survive a fork. That rules out onnxruntime.
"""

import gc
import importlib
from contextlib import suppress

MODULES = [
    "pytest",
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "router",
    "zoo.cli.train",
    "onnxscript",
    "torch.onnx._internal.exporter._core",
]

gc.disable()
for name in MODULES:
    with suppress(Exception):  # The test that needs it will say what is wrong.
        importlib.import_module(name)
gc.freeze()  # Or each child's collector walks all of this, and so copies every page.
gc.enable()
