"""Small models, and ways to compare and count them."""

import json
from importlib.metadata import version

import torch
from packaging.version import Version
from torch.utils.flop_counter import FlopCounterMode

from zoo.models.network import Network

TINY = "stem4s2 k3e1c4 k3e2c8s2 zero k5e3c8 head8"


def older(library, release):
    return Version(version(library)) < Version(release)


def stir(model):
    """Moves every vector off its initial value. Zero-initialised scales would hide whole branches."""
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if tensor.is_floating_point() and tensor.numel() == max(tensor.shape, default=0):
                if name.endswith(("bias", "running_mean")):
                    tensor.normal_(0, 0.1)
                elif name.endswith(("weight", "running_var", "gamma", "layer_scale")):
                    tensor.uniform_(0.5, 1.0)
    return model


def tiny(num_classes=3, in_chans=3):
    return stir(Network(TINY, num_classes, in_chans))


def logits(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def predict(model, x):
    with torch.no_grad():
        return logits(model.eval()(x))


def same_weights(one, other):
    a, b = ({k: v for k, v in m.state_dict().items() if k != "router.stream"} for m in (one, other))
    return list(a) == list(b) and all(torch.equal(a[key], b[key]) for key in a)


def macs(call, x):
    """Counted by PyTorch."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        call(x)
    return counter.get_total_flops() // 2


def edit(path, field, value):
    """Sets a dotted field of a JSON file. `...` removes it."""
    holder = values = json.loads(path.read_text())
    *parents, last = (int(part) if part.isdigit() else part for part in field.split("."))
    for part in parents:
        holder = holder[part]
    if value is ...:
        del holder[last]
    else:
        holder[last] = value
    path.write_text(json.dumps(values))


def cached_files(cache):
    """What a later run could mistake for a download. Locks and the hub's own notes are not."""
    notes = {".locks", "refs", ".no_exist", "CACHEDIR.TAG"}
    return [path for path in cache.rglob("*") if path.is_file() and not notes & set(path.parts)]


def rows_of(supernet):
    """Each choice's costs, in the supernet's `cost_unit`."""
    return [gate.costs for gate in supernet.gates().values()]


def cost_of(supernet, path):
    return supernet.cost_table(supernet.checked(path)) / (1e6 if supernet.cost_unit == "MMACs" else 1)
