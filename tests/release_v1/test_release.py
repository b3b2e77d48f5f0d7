"""What users of release 0.1.0 hold: whole-model pickles, and commands and names from its manual.

The files here are from its first build, and those in last/ from its last. None is ever written again.
"""

import pkgutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import zoo
from tests.manual import refusal_of
from tests.models.helpers import older
from zoo.cli import main

HERE = Path(__file__).parent
STAYED = ["gates", "network", "cifar_resnet", "timm_resnet", "features", "last/pruned", "last/timm_convnext"]
STAYED += ["last/distribute", "last/stock_ddp"]
MOVED = ["distribute", "timm_convnext", "supernet", "last/supernet", "last/shared", "last/elastic"]
MOVED += ["last/elastic_timed"]


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def tensors(output):
    return [output] if isinstance(output, torch.Tensor) else list(output)


def migrated(name, folder):
    (old := folder / "model.pt").write_bytes(content := (HERE / f"{name}.pt").read_bytes())
    assert main(["migrate", str(old)]) == 0
    assert old.read_bytes() == content
    return folder / "model.new.pt"


def check(name, path):
    """The model gives the release's outputs, trains on the routes that were to come, and exports the same network."""
    if ("distribute" in name or "ddp" in name) and older("torch", "2.14"):
        pytest.skip("the file holds a DistributedDataParallel of torch 2.14")
    expected = torch.load((HERE / name).parent / "expected.pt")[Path(name).name]
    model, x, routes = torch.load(path, weights_only=False).eval(), expected["input"], []
    assert sorted(model.state_dict()) == sorted(expected["keys"])
    with torch.no_grad():
        torch.testing.assert_close(tensors(model(x)), expected["output"], rtol=1e-4, atol=1e-5)
        if "range" in expected:
            low, high = expected["range"]
            assert (model.cost_range(), model.cost_unit) == (pytest.approx((low, high)), expected["unit"])
            exported = model.export(low + 0.6 * (high - low)).eval()
            torch.testing.assert_close(exported(x), expected["exported"], rtol=1e-4, atol=1e-5)
    inner = getattr(model.train(), "module", model)
    for _ in range(4):
        model.zero_grad()
        tensors(model(x))[0].square().mean().backward()
        assert any(parameter.grad is not None for parameter in model.parameters())
        routes.append(inner.router.route if hasattr(inner, "router") else {})
    assert routes == expected["routes"]


@pytest.mark.parametrize("name", STAYED)
def test_a_pickle_whose_classes_have_stayed_opens_as_it_is(name, group):
    check(name, HERE / f"{name}.pt")


@pytest.mark.parametrize("name", STAYED + MOVED)
def test_every_pickle_opens_after_zoo_migrate(name, group, tmp_path):
    check(name, migrated(name, tmp_path))


@pytest.mark.parametrize("name", ["supernet", "last/shared", "last/elastic_timed"])
def test_a_migrated_supernet_saves_with_its_costs(name, tmp_path):
    assert main(["migrate", str(migrated(name, tmp_path))]) == 0  # A second time changes nothing.
    model = torch.load(tmp_path / "model.new.new.pt", weights_only=False).eval()
    opened = zoo.create_model(zoo.save_model(model, tmp_path / "saved"))
    assert (opened.cost_range(), opened.cost_unit) == (pytest.approx(model.cost_range()), model.cost_unit)


def test_the_commands_of_its_manual_are_still_taken():
    lines = (HERE / "commands.txt").read_text().splitlines()[1:]
    assert {line: refusal for line in lines if (refusal := refusal_of(line))} == {}


NAMES = {
    "router": "Choice Gate OutOfStepError Skip Value any_rank attach checkpoint distribute drop_unsaved_state shard "
    "strip verify",
    "router.Router": "route sample sandwich replay phase expected_cost",
    "zoo": "InputError Space add_layerdrop add_stochastic_depth create_model list_models make_elastic register_block "
    "save_model save_proxylessnas search",
    "zoo.deploy": "write_onnx write_exported",
    "zoo.latency": "Setup",
}


def test_the_names_and_models_of_its_manual_still_exist():
    names = [(owner, name) for owner, names in NAMES.items() for name in names.split()]
    assert [name for owner, name in names if not hasattr(pkgutil.resolve_name(owner), name)] == []
    models = [f"sd_resnet{depth}" for depth in (20, 56, 110, 1202, 18, 34, 50, 101, 152)]
    models += [f"proxyless{kind}" for kind in ("", "_mobile", "_mobile_14", "_cpu", "_gpu", "_fashion")]
    assert set(models) <= set(zoo.list_models())
