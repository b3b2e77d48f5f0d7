"""What programs written against release 0.1.0 rely on: its whole-model pickles, its signatures and its flags.

Never edit this folder. A later release may add names, optional arguments, flags and choices, and passes as it is.
"""

import functools
import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import zoo
from tests.models.helpers import older
from zoo.cli import main

HERE = Path(__file__).parent
MODELS = ["gates", "supernet", "network", "cifar_resnet", "timm_convnext", "timm_resnet", "features"]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
TUNED = ("zoo.search", "zoo.latency.measure", "zoo.latency.measure_modules", "zoo.latency.profile")


@functools.cache
def record():
    return json.loads((HERE / "interface.json").read_text())


def tensors(output):
    return [output] if isinstance(output, torch.Tensor) else list(output)


def behaviour(model, x):
    """The output in eval mode, then the routes, losses and final weights of four training steps."""
    with torch.no_grad():
        output = tensors(model.eval()(x))
    inner, routes, losses = getattr(model, "module", model), [], []
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        loss = sum((part - 1).square().mean() for part in tensors(model(x)) if part.ndim)
        loss.backward()
        optimizer.step()
        routes.append(dict(inner.router.route) if hasattr(inner, "router") else {})
        losses.append(loss.item())
    sums = {name: weight.detach().sum().item() for name, weight in model.named_parameters()}
    return {"output": output, "routes": routes, "losses": losses, "sums": sums, "keys": list(model.state_dict())}


def check_pickle(name):
    expected = torch.load(HERE / "expected.pt")[name]
    model = torch.load(HERE / f"{name}.pt", weights_only=False)
    found = behaviour(model, expected["input"])
    assert found["routes"] == expected["routes"]
    assert sorted(found["keys"]) == sorted(expected["keys"])
    torch.testing.assert_close(found["output"], expected["output"], rtol=1e-4, atol=1e-5)
    assert found["losses"] == pytest.approx(expected["losses"], rel=5e-3)
    assert found["sums"] == pytest.approx(expected["sums"], rel=5e-3, abs=5e-3)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_released_pickle_gives_its_outputs_and_trains_on_its_next_routes(name):
    check_pickle(name)


@pytest.mark.skipif(older("torch", "2.14"), reason="the file holds a DistributedDataParallel of torch 2.14")
def test_a_released_pickle_of_the_distribute_wrapper_trains():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert isinstance(check_pickle("distribute"), torch.nn.parallel.DistributedDataParallel)
    finally:
        dist.destroy_process_group()


def test_a_released_supernet_keeps_its_prices_and_saves_and_exports(tmp_path):
    model = torch.load(HERE / "supernet.pt", weights_only=False).eval()
    costs, path = model.costs(), model.likeliest_path()
    model.price(model.latency_table)
    assert (model.costs(), model.cost_unit) == (costs, "ms")
    zoo.save_model(model, tmp_path / "model")
    assert zoo.create_model(tmp_path / "model").cost_of(path) == pytest.approx(model.cost_of(path))
    x = torch.load(HERE / "expected.pt")["supernet"]["input"]
    torch.testing.assert_close(model.export()(x), model(x).logits)


def find(name):
    """A dotted name's object. The supernet's class has no public name, so it is that of a model."""
    owner, _, member = name.rpartition(".")
    if owner == "supernet":
        space = {"widths": [4], "depths": [1], "strides": [1], "head": 4}
        return getattr(type(zoo.create_model("proxyless", space=space, num_classes=2)), member)
    return getattr(pkgutil.resolve_name(owner), member)


def breaks(name, released):
    """The ways in which a call that the release took would now fail, or mean something else."""
    thing = find(name)
    if released is None:
        return
    now = inspect.signature(thing).parameters
    in_order = [p.name for p in now.values() if p.kind.name in POSITIONAL]
    for position, (word, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in [p.kind.name for p in now.values()]:
                yield f"{name} lost *{word}"
        elif word not in now or (kind != "POSITIONAL_ONLY" and now[word].kind.name == "POSITIONAL_ONLY"):
            yield f"{name} lost the keyword {word}"
        elif kind in POSITIONAL and in_order[position : position + 1] != [word]:
            yield f"{name} moved {word}"
        elif default is not None and now[word].default is now[word].empty:
            yield f"{name} now needs {word}"
        elif default is not None and name not in TUNED and repr(now[word].default) not in (default, "None"):
            yield f"{name} changed the default of {word}"
    for word in now.keys() - {word for word, _, _ in released}:
        if now[word].default is now[word].empty and not now[word].kind.name.startswith("VAR_"):
            yield f"{name} needs the new argument {word}"


def test_every_released_signature_takes_the_calls_that_it_took():
    assert [fault for name, released in record()["signatures"].items() for fault in breaks(name, released)] == []


def test_released_names_are_still_exported():
    for module in ("router", "zoo", "zoo.deploy", "zoo.latency", "zoo.cli"):
        released = {name.rpartition(".")[2] for name in record()["signatures"] if name.rpartition(".")[0] == module}
        assert released and released <= set(importlib.import_module(module).__all__)
    assert set(record()["models"]) <= set(zoo.list_models())
    assert issubclass(find("zoo.InputError"), ValueError)
    assert issubclass(find("router.OutOfStepError"), RuntimeError)


def refusal(capsys, *words):
    assert main(list(words)) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "profile", "export", "evaluate", "predict", "list", "download"])
def test_every_released_flag_is_still_taken(command, capsys):
    """A command names the first word that it does not know. That must be the last one, and then nothing runs."""
    start = [command, *record()["commands"][command]["positionals"]]
    assert "--qqqq" in refusal(capsys, *start, "--qqqq", "--zzzz")
    for line in record()["commands"][command]["flags"]:
        message = refusal(capsys, *start, *line.split(), "--zzzz")
        assert "--zzzz" in message and line.split()[0] not in message, line


def test_every_released_choice_of_the_trainer_is_still_taken(capsys, tmp_path):
    """Flags are checked before the config is read, so a good choice gets as far as the missing file."""
    end = ["--config", str(tmp_path / "absent.yaml"), "--output", str(tmp_path / "run")]
    assert "qqqq" in refusal(capsys, "train", "--estimator", "qqqq", *end)
    for line in record()["train_choices"]:
        assert "absent.yaml" in refusal(capsys, "train", *line.split(), *end), line
