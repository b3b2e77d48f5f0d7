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
    "zoo.costs.onnx_graph",
    "zoo.supernets.proxyless",
    "numpy.ma",
    "onnxscript.function_libs.torch_lib.ops",
    "torch.export._trace",
    "torch.onnx._internal.exporter._core",
]

gc.disable()
for name in MODULES:
    with suppress(Exception):  # The test that needs it will say what is wrong.
        importlib.import_module(name)
with suppress(Exception):  # What each job would otherwise build on first use.
    importlib.import_module("PIL.Image").init()
    templates = importlib.import_module("zoo.report")._TEMPLATES
    for name in templates.list_templates(["html", "css"]):
        templates.get_template(name)
    importlib.import_module("zoo.settings").check({"epochs": 1})
gc.freeze()  # Or each child's collector walks all of this, and so copies every page.
gc.enable()
