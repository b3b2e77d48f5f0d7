"""How this folder's files were made. It runs only against release 0.1.0 (commit 81234f8), and must not run again.

PYTHONPATH=path/to/the/release python write.py FOLDER
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import router
import zoo

SPACE = {"widths": [4, 8], "depths": [2, 1], "strides": [1, 2], "kernels": [3, 5], "expansions": [2]}
SPACE |= {"stem": 4, "first": 4, "head": 8, "image_size": 8}
MEMBERS = {
    "router.Router": "route sample replay phase expected_cost",
    "router.Skip": "forward survival",
    "router.Gate": "forward survival",
    "router.Choice": "forward costs",
    "zoo.Space": "architecture layers to_dict",
    "zoo.latency.Table": "unit overhead spread price predict check to_dict save",
    "supernet": "price labels subnet choices costs cost_of cost_range steer total_loss "
    "likeliest_path export get_classifier reset_classifier set_grad_checkpointing forward_features forward_head",
}


def gates():
    def block():
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    skips = [router.Skip(block(), 0.5), router.Skip(block(), 0.6, shortcut=nn.Linear(4, 4), paper_scaling=True)]
    choice = router.Choice([block(), router.Skip(block(), 0.5), nn.Identity()], costs=[2.0, 1.0, 0.0])
    choice.logits.data = torch.tensor([0.3, 0.5, -0.2])
    return router.attach(nn.Sequential(*skips, choice), seed=1)


def models():
    """Each with the shape of an input. `Gate` is in the converted timm models."""
    importlib.import_module("zoo.models.cifar_resnet").WIDTHS = (2, 4, 6)  # For small files.
    table = Path(__file__).parents[1] / "stored_v1" / "finished" / "latency.json"
    space = json.loads((table.parent / "supernet" / "config.json").read_text())
    options = next(value for value in space.values() if isinstance(value, dict) and "space" in value)
    chans, side = space["pretrained_cfg"]["input_size"][:2]
    supernet = zoo.create_model(table.parent / "supernet", seed=2)
    assert supernet.latency_table is not None and options["target_ms"]
    convnext = zoo.create_model(
        "timm/convnext_atto", num_classes=3, image_size=28, drop_rate=0.6, seed=3, dims=(4,) * 4, depths=(1,) * 4,
        ls_init_value=1.0,
    )  # fmt: skip
    convnext.set_grad_checkpointing()
    resnet = zoo.create_model("timm/resnet10t", num_classes=3, drop_rate=0.6, seed=4, channels=(4,) * 4, stem_width=4)
    resnet.set_grad_checkpointing(reentrant=True)
    return {
        "gates": (gates(), (4,)),
        "distribute": (router.distribute(gates()), (4,)),
        "supernet": (supernet, (chans, side, side)),
        "network": (zoo.create_model("proxyless", space=SPACE, num_classes=3).subnet([1, 0, 1]), (3, 8, 8)),
        "cifar_resnet": (zoo.create_model("sd_resnet20", seed=5), (3, 8, 8)),
        "timm_convnext": (convnext, (3, 28, 28)),
        "timm_resnet": (resnet, (3, 16, 16)),
        "features": (zoo.create_model("proxyless", space=SPACE, features_only=True, seed=6), (3, 8, 8)),
    }


def write_models(folder):
    from test_release import behaviour

    expected = {}
    for name, (model, shape) in models().items():
        x = torch.randn(2, *shape)
        behaviour(model, x)  # So that the stream has moved, and whatever a step leaves behind is in the file.
        model.zero_grad()
        torch.save(model, folder / f"{name}.pt")
        expected[name] = {"input": x} | behaviour(torch.load(folder / f"{name}.pt", weights_only=False), x)
    torch.save(expected, folder / "expected.pt")


def parameters(thing):
    if thing is router.Router:  # Only `attach` makes one.
        return None
    if isinstance(thing, property) or (isinstance(thing, type) and issubclass(thing, Exception)):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(thing).parameters.values()
    ]


def write_interface(folder):
    from test_release import find
    from zoo.training.settings import OPTIONS, flag

    from zoo.cli import _COMMANDS, _parser

    modules = ("router", "zoo", "zoo.deploy", "zoo.latency", "zoo.cli")
    names = [f"{module}.{name}" for module in modules for name in importlib.import_module(module).__all__]
    names += [f"{owner}.{name}" for owner, members in MEMBERS.items() for name in members.split()]
    lines = {}
    for command in _COMMANDS:
        actions = _parser(command)._actions
        lines[command] = {"positionals": ["x" for action in actions if not action.option_strings], "flags": []}
        for action in (action for action in actions if not action.dest.startswith("help")):
            count = {0: 0, None: 1, "+": 2}.get(action.nargs)
            for spelling in action.option_strings:
                lines[command]["flags"] += [" ".join([spelling, *[word] * count]) for word in action.choices or "1"]
    record = {
        "signatures": {name: parameters(find(name)) for name in names},
        "commands": lines,
        "train_choices": [f"{flag(name)} {word}" for name, option in OPTIONS.items() for word in option.choices],
        "models": zoo.list_models(),
    }
    parts = (
        f"{json.dumps(key)}: "
        + (
            "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n}"
            if isinstance(value, dict)
            else json.dumps(value)
        )
        for key, value in record.items()
    )
    (folder / "interface.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    write_interface(Path(sys.argv[1]))
    write_models(Path(sys.argv[1]))
