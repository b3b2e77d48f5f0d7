"""`zoo.add_early_exits`: what the model returns, what it computes, and what it refuses."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import router
import zoo
from zoo.costs.cuts import find_cuts
from zoo.models.macs import counting_macs

from .nets import FAMILIES, by_hand, images_for, with_exits


def macs_of(model, images):
    model.requires_grad_(False)
    with counting_macs(model) as counter:
        model(images)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("family", FAMILIES)
def test_each_image_leaves_at_its_first_sure_exit_and_pays_only_for_the_way_there(family):
    model = with_exits(family)
    images = images_for(model)
    expected, exits = by_hand(model, images)
    assert set(exits) == {0, 1, 2}
    with torch.no_grad():
        assert_close(model(images), expected)
        assert model.forward_early(images)[1].tolist() == exits
    alone = [macs_of(model, images[exits.index(at)][None]) for at in range(3)]
    assert macs_of(model, images) == sum(alone[at] for at in exits)
    whole = macs_of(model.model, images[:1])
    assert alone[0] < 0.6 * alone[2] and alone[0] < alone[1] < alone[2]
    model.threshold = 1.5
    assert macs_of(model, images[:1]) == whole
    assert torch.equal(model(images), model.model(images))


@pytest.mark.parametrize("family", FAMILIES)
def test_in_training_the_last_logits_are_the_models_own_and_every_weight_learns(family):
    base = FAMILIES[family]()
    twin, model = copy.deepcopy(base), zoo.add_early_exits(base)
    assert model.training and model.model is base
    images, outputs = images_for(model, 4), []
    for each in (model, twin):
        torch.manual_seed(0)
        gates = getattr(each, "router", None)
        with gates.replay(gates.likeliest()) if gates else torch.enable_grad():
            outputs.append(each(images))
    assert type(outputs[0]) is tuple and [tuple(logits.shape) for logits in outputs[0]] == [(4, 5)] * 3
    assert torch.equal(outputs[0][-1], outputs[1])
    sum(logits.square().mean() for logits in outputs[0]).backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


def test_fresh_exits_change_no_answer_and_adding_them_moves_no_statistics():
    base = FAMILIES["sd_resnet"]()
    base.stem.bn.eval()
    before = copy.deepcopy(router.strip(base.state_dict()))
    model = zoo.add_early_exits(base)
    assert base.training and not base.stem.bn.training
    assert_close(router.strip(base.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(model.eval()(images := 10 * images_for(model)), base(images))


def test_exits_lie_at_equal_shares_of_the_macs_or_where_they_are_named():
    def places(exits):
        return [head.design.after for head in zoo.add_early_exits(zoo.create_model("sd_resnet20"), exits).exits]

    assert places(2) == ["blocks.2", "blocks.5"]
    assert places(["blocks.6", "stem"]) == ["stem.act", "blocks.6"]
    assert len(set(places(8))) == 8


def test_a_neck_reads_the_channels_wherever_they_are():
    layouts = {"timm convnext": "NCHW", "torchvision swin": "NHWC", "timm vit": "NLC"}
    for family, layout in layouts.items():
        assert {head.design.layout for head in zoo.add_early_exits(FAMILIES[family]()).exits} == {layout}


class Shortcut(nn.Module):
    """`same` returns the tensor that the shortcut holds, and `act` runs twice."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.fourth = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(4))
        self.same, self.act = nn.Identity(), nn.ReLU()

    def forward(self, x):
        x = self.act(self.first(x))
        return self.fourth(self.act(x + self.third(self.second(self.same(x))))).mean((2, 3))


def test_no_cut_lies_beside_a_shortcut_or_inside_a_gate():
    assert [cut.name for cut in find_cuts(Shortcut(), (3, 8, 8)).cuts] == ["first", "fourth"]
    candidates = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)), nn.Identity()]
    model = router.attach(nn.Sequential(router.Choice(candidates), nn.Conv2d(3, 3, 1), nn.Flatten()))
    assert [cut.name for cut in find_cuts(model, (3, 8, 8)).cuts] == ["0", "1"]


def test_one_threshold_serves_all_exits_and_one_above_1_turns_its_exit_off():
    model = with_exits("mbconv")
    images, calls = images_for(model), []
    model.exits[0].register_forward_hook(lambda *_: calls.append(1))
    for threshold, taken in ((0, 0), ([float("inf"), 0], 1), (torch.tensor([1.01, 1.01]), 2)):
        model.threshold = threshold
        assert model.forward_early(images)[1].tolist() == [taken] * 12
    assert len(calls) == 1
    model.threshold = 0.2
    assert model(images[:0]).shape == (0, 5)


def test_an_image_that_is_not_finite_spoils_no_other():
    model = with_exits("mbconv")
    images = images_for(model)
    expected, images[3] = model(images), torch.nan
    expected[3] = torch.nan
    assert_close(model(images), expected, equal_nan=True)


def test_threads_copies_pickles_and_extracted_routes_give_the_same():
    model = with_exits("sd_resnet").requires_grad_(False)
    images = images_for(model)
    expected = model(images)
    with ThreadPoolExecutor(4) as pool:
        assert_close(torch.cat([*pool.map(model, images.split(2))]), expected)
    plain = zoo.extract(model, model.router.likeliest())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), plain):
        assert_close(twin(images), expected)


def test_an_exit_stays_when_the_layer_before_it_is_replaced():
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = zoo.add_early_exits(nn.Sequential(*layers), ["1"], image_size=8).eval()
    expected = model.forward_all(images := images_for(model))
    assert_close(nn.SyncBatchNorm.convert_sync_batchnorm(model).forward_all(images), expected)


def test_recalibration_shows_every_layer_every_image():
    model = with_exits("mbconv")
    twin, images = copy.deepcopy(model), images_for(model)
    model.threshold, twin.threshold = 0, 2
    zoo.recalibrate(model, images)
    zoo.recalibrate(twin.model, images)
    assert_close(model.model.state_dict(), twin.model.state_dict())
    assert all(head.neck[1].running_mean.any() for head in model.exits)


def gradients(model, run=None):
    with model.router.replay({name: index % 2 for index, name in enumerate(model.router.gates)}):
        sum(
            logits.square().sum() for logits in (model.train() if run is None else run)(images_for(model, 4))
        ).backward()
    found = {name: weight.grad for name, weight in model.named_parameters()}
    model.zero_grad()
    return found


@pytest.mark.parametrize("family", ["sd_resnet", "timm resnet with gates"])
def test_checkpointing_changes_no_gradient(family):
    expected = gradients(model := with_exits(family))
    model.set_grad_checkpointing()
    assert_close(gradients(model), expected)


def test_a_reentrant_checkpoint_around_an_exit_is_refused():
    (model := with_exits("sd_resnet")).set_grad_checkpointing(reentrant=True)
    with pytest.raises(zoo.InputError, match="reentrant=False"):
        gradients(model)


def test_a_compiled_model_trains_and_leaves_early():
    model = with_exits("sd_resnet")
    compiled, images = torch.compile(model, backend="eager"), images_for(model)
    assert_close(compiled(images), by_hand(model, images)[0])
    expected = gradients(model)
    for _ in range(2):
        assert_close(gradients(model, compiled), expected)


def test_the_router_keeps_the_models_seed():
    def routes(model):
        return [list(model.router.sample().values()) for _ in range(8)]

    assert routes(zoo.add_early_exits(FAMILIES["sd_resnet"]())) == routes(FAMILIES["sd_resnet"]())
    assert routes(zoo.add_early_exits(FAMILIES["sd_resnet"](), seed=1)) != routes(FAMILIES["sd_resnet"]())


def small():
    return FAMILIES["mbconv"]()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: zoo.add_early_exits(small(), 0), "exits must be a whole number from 1 to 8, not 0"),
        (lambda: zoo.add_early_exits(small(), "blocks.1"), "exits must be a whole number"),
        (lambda: zoo.add_early_exits(nn.Linear(8, 2), image_size=8), "need a classifier.*shape"),
        (lambda: zoo.add_early_exits(Shortcut(), 2, image_size=8), "room for 1 early exits, not 2"),
        (lambda: zoo.add_early_exits(small(), ["blocks.9"]), "after 'blocks.9'. One can go after: stem.*blocks.3"),
        (lambda: zoo.add_early_exits(small(), ["blocks.3", "blocks.3"]), "different places"),
        (lambda: zoo.add_early_exits(zoo.add_early_exits(small())), "has early exits already"),
        (lambda: zoo.add_early_exits(torch.compile(small(), backend="eager")), "before it is wrapped"),
        (lambda: zoo.add_early_exits(zoo.create_model("sd_resnet20", num_classes=0)), "need a classifier"),
        (lambda: zoo.add_early_exits(nn.Sequential(router.Value([1, 2]))), "many networks.*zoo.extract"),
        (lambda: zoo.add_early_exits(FAMILIES["timm vit"](), image_size=24), r"shape \(3, 24, 24\).*image_size"),
        (lambda: zoo.add_early_exits("resnet18"), "must be an nn.Module"),
        (lambda: zoo.add_early_exits(small(), threshold=[0.5]), "has 1 entries, but the model has 2"),
        (lambda: setattr(zoo.add_early_exits(small()), "threshold", float("nan")), "a threshold is a probability"),
        (lambda: setattr(zoo.add_early_exits(small()), "threshold", "0.9"), "not '0.9'"),
    ],
)
def test_bad_input_is_named(act, message):
    with pytest.raises(zoo.InputError, match=message):
        act()


TIMM = """resnet18 resnetv2_18 regnety_002 efficientnet_b0 mobilenetv3_small_050 mobilenetv4_conv_small convnext_atto
    ghostnet_050 repvgg_a0 vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 eva02_tiny_patch14_224 mixer_s32_224
    swin_tiny_patch4_window7_224 poolformer_s12 levit_128s mobilevit_xxs maxvit_pico_rw_256 pvt_v2_b0 efficientvit_b0
    fastvit_t8 tiny_vit_5m_224 xcit_nano_12_p16_224"""
TORCHVISION = """alexnet resnet18 squeezenet1_1 densenet121 googlenet shufflenet_v2_x0_5 mobilenet_v2 mnasnet0_5
    mobilenet_v3_small efficientnet_b0 regnet_x_400mf convnext_tiny swin_t vit_b_32"""


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*(f"timm/{name}" for name in TIMM.split()), *TORCHVISION.split()])
def test_the_libraries_families_take_exits(name):
    options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
    build = timm.create_model if name.startswith("timm/") else torchvision.models.get_model
    model = zoo.add_early_exits(build(name.removeprefix("timm/"), num_classes=5, **options))
    images, model = images_for(model, 3), model.requires_grad_(False)
    assert len(model(images[:2])) == 3
    every = model.eval().forward_all(images)
    for at, head in enumerate(model.exits):  # Makes each exit sure of the first image that reaches it, and no other.
        head.register_forward_hook(lambda _, __, logits: logits + torch.eye(1, logits.numel()).view_as(logits) * 100)
        every[at][at, 0] += 100
    rows = [0, 1, 2] if model.shrinks else [0]
    assert_close(model(images[rows]), torch.stack([every[at][at] for at in rows]), rtol=1e-3, atol=1e-4)
    print(name, model.shrinks, [(head.design.after, head.design.layout) for head in model.exits])
