"""The open space: a user's own modules as a supernet, their blocks in ours, and saving either."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn

import router
import zoo
from tests.costs.models import MODELS, call
from tests.costs.test_extract import IMAGES, SPACE, to_gelu
from tests.models.helpers import predict, stir, tiny
from zoo.costs import Budget, Setup
from zoo.models.architecture import CANDIDATES
from zoo.supernets.custom import Custom
from zoo.supernets.pricing import price_search, timed


@pytest.mark.parametrize("name", MODELS)
def test_own_modules_are_priced_steered_saved_and_opened_with_their_own_code(name, tmp_path):
    model, example = MODELS[name]()
    supernet = Custom(stir(model), example, seed=0)
    assert not hasattr(supernet, "set_grad_checkpointing") and not hasattr(model, "router")
    supernet.steer(budget := Budget(sum(supernet.cost_table.range()) // 1.9, "macs"))
    supernet.merits = {gate: torch.rand(count) for gate, count in supernet.cost_table.options.items()}
    with supernet.router.phase("architecture"):
        call(supernet, example).latency_loss.backward()
    assert all(gate.logits.grad.any() for gate in supernet.gates().values() if gate.learns)
    network, wanted = supernet.export(budget).eval(), supernet.best_route(budget)
    assert supernet.cost_table(wanted) <= budget.amount
    with supernet.router.replay(wanted, partial=True):
        torch.testing.assert_close(call(network, example), call(supernet.eval(), example).logits)

    folders = [zoo.save_model(each, tmp_path / str(at)) for at, each in enumerate((network, supernet))]
    assert {path.name for path in folders[0].iterdir()} == {"route.json", "model.safetensors"}
    opened, again = (zoo.create_model(folder, model=MODELS[name]()[0]) for folder in folders)
    for each in (opened, again.export(budget)):
        torch.testing.assert_close(call(each.eval(), example), call(network, example), rtol=0, atol=0)
    assert again.budget == budget


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_own_modules_with_keyword_inputs_are_timed(runtime):
    supernet = Custom(*MODELS["gated"]()[:1], dict(zip(("x", "mask"), MODELS["gated"]()[1], strict=True)))
    price_search(supernet, runtime=runtime, say=str)
    timing = timed(supernet, supernet.export())
    assert supernet.cost_unit == "ms" and timing.ms > 0 and timing.checks_budget and runtime in timing.setup


def test_costs_that_the_user_gave_count_and_a_nested_choice_only_while_it_runs():
    inner = router.Choice([nn.ReLU(), nn.Tanh()], costs=[10, 20])
    model = nn.Sequential(router.Choice([inner, nn.Identity()], costs=[1, 2]))
    price_search(supernet := Custom(model, torch.zeros(1, 2)), runtime="torch")
    assert (supernet.cost_unit, supernet.cost_range()) == ("ms", (2, 21))
    assert not timed(supernet, supernet.export()).checks_budget
    inner.costs = None
    with pytest.raises(zoo.InputError, match=r"'0.candidates.0' has no costs"):
        Custom(model, torch.zeros(1, 2))


def test_a_saved_extract_needs_the_model_that_it_came_from(tmp_path):
    model, x = MODELS["strided"]()
    folder = zoo.save_model(network := zoo.extract(stir(model), {"0": 1, "1": 2, "2": 0}), tmp_path / "run" / "model")
    assert torch.equal(predict(zoo.create_model(folder.parent, model=MODELS["strided"]()[0]), x), predict(network, x))
    for options, message in [
        ({}, "only your code can build"),
        ({"model": to_gelu(MODELS["strided"]()[0])}, r"0\.2 is ReLU, and would open as GELU"),
        ({"model": MODELS["nested"]()[0]}, "names '0', which is no gate"),
        ({"model": model, "num_classes": 3}, "takes only a seed"),
    ]:
        with pytest.raises(zoo.InputError, match=message):
            zoo.create_model(folder, **options)
    zoo.save_model(tiny(), folder)
    with pytest.raises(zoo.InputError, match="leave out model="):
        zoo.create_model(folder, model=model)


def test_the_weights_that_release_0_1_left_of_such_a_search_open(tmp_path):
    model, x = MODELS["strided"]()
    network = nn.Sequential(*(stir(choice).candidates[pick] for choice, pick in zip(model, [1, 2, 0], strict=True)))
    (tmp_path / "model").mkdir()
    safetensors.torch.save_file(network.state_dict(), tmp_path / "model" / "model.safetensors")
    (tmp_path / "summary.json").write_text(json.dumps({"path": [1, 2, 0], "candidates": dict.fromkeys("012", ())}))
    assert torch.equal(predict(zoo.create_model(tmp_path, model=MODELS["strided"]()[0]), x), predict(network, x))


@pytest.fixture
def plain_candidate():
    zoo.register_candidate("Plain-3", lambda i, o, s: nn.Sequential(nn.Conv2d(i, o, 3, s, 1), nn.BatchNorm2d(o)))
    yield
    CANDIDATES.clear()


@pytest.mark.parametrize("share_weights", [False, True])
def test_a_registered_block_is_a_candidate_of_a_space_file(plain_candidate, share_weights, tmp_path):
    (tmp_path / "space.yaml").write_text(json.dumps(SPACE | {"candidates": ["Plain-3"]}))
    model = zoo.create_model("proxyless", num_classes=3, space=tmp_path / "space.yaml", share_weights=share_weights)
    model.start_search(trained=False)
    assert model.labels()["stage 1, block 1"] == ["k3e2", "k5e2", "Plain-3", "zero"]
    assert model.sizes()["blocks.2"][2] == 8 * 8 * 9 * 4 * 4
    model.price(Setup(), seconds=0)
    assert model.cost_table.layers["block-8x8x4-plain-3_c8s2"] > 0
    route = dict(zip(model.gates(), [2, 3, 2, 0], strict=True))
    network = stir(model).subnet(route)
    assert str(network.architecture) == "stem4s2 k3e1c4s1 Plain-3_c4s1 zero Plain-3_c8s2 k3e2c8s1 head8"
    folders = [zoo.save_model(each, tmp_path / str(at)) for at, each in enumerate((network, model))]
    with model.router.replay(route):
        wanted = predict(model, IMAGES)
    for opened in (zoo.create_model(folders[0]), zoo.create_model(folders[1]).subnet(route)):
        torch.testing.assert_close(predict(opened, IMAGES), wanted)
    CANDIDATES.clear()
    for folder in folders:
        with pytest.raises(zoo.InputError, match=r"no candidate 'Plain-3' is registered.*register_candidate"):
            zoo.create_model(folder)


def test_a_bad_candidate_is_named(plain_candidate):
    for name, message in [("plain-3", "another candidate"), ("zero", "another candidate"), ("a b", "letters")]:
        with pytest.raises(zoo.InputError, match=message):
            zoo.register_candidate(name, nn.Identity)
    zoo.register_candidate("unstrided", lambda i, o, _: nn.Conv2d(i, o, 1))
    with pytest.raises(zoo.InputError, match=r"stage 2, block 0, unstrided .* must give the shape \(1, 8, 4, 4\)"):
        zoo.create_model("proxyless", space=SPACE | {"kernels": [], "candidates": ["unstrided"]})


def _idle_edit(model):
    model.blocks[1].candidates[1].depthwise.conv.padding_mode = "reflect"


EDITS = {
    "activations": ("sd_resnet20", to_gelu, "stem.act is GELU.*would open as ReLU"),
    "a hook": ("sd_resnet20", lambda m: m.stem.register_forward_hook(lambda *call: -call[-1]), "outputs would change"),
    "a survival": ("sd_resnet20", lambda m: setattr(m.blocks[0].skip, "survival", 0.1), "outputs would change"),
    "an added layer": ("sd_resnet20", lambda m: m.stem.append(nn.Tanh()), "stem.3 is Tanh"),
    "an idle candidate": ("proxyless", _idle_edit, "padding_mode=reflect"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_model_is_never_saved_as_the_unedited_one(name, tmp_path):
    architecture, edit, message = EDITS[name]
    model = stir(zoo.create_model(architecture, **({"space": SPACE} if architecture == "proxyless" else {})))
    edit(model)
    with pytest.raises(zoo.InputError, match=f"edited: .*{message}"):
        zoo.save_model(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_what_matters_only_in_training_is_no_edit(tmp_path):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(tiny()).half()
    model.dropout.p, model.stem.bn.momentum = 0.3, None
    assert zoo.create_model(zoo.save_model(model, tmp_path / "model")).num_classes == 3
    with pytest.raises(zoo.InputError, match="GELU"):
        zoo.save_proxylessnas(to_gelu(tiny()), tmp_path / "theirs")
