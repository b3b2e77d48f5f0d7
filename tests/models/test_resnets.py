import pytest
import timm
import torch
from timm.data import resolve_data_config

import router
import zoo
from tests.models import reference
from tests.models.helpers import predict, stir


def _survivals(model):
    return [gate.survival for gate in model.modules() if isinstance(gate, router.Skip | router.Gate)]


def test_survival_falls_linearly_to_the_last_block():
    assert _survivals(zoo.create_model("sd_resnet110")) == pytest.approx([1 - n / 108 for n in range(1, 55)])
    assert _survivals(zoo.create_model("sd_resnet18", drop_rate=0.8)) == pytest.approx(
        [n / 10 for n in range(9, 1, -1)]
    )


def test_cifar_resnet_is_the_papers_in_eval_mode_and_in_training():
    model, x = stir(zoo.create_model("sd_resnet20")).double(), torch.randn(2, 3, 16, 16).double()
    w, route = model.state_dict(), [1, 0, 1, 0, 1, 1, 1, 0, 1]
    torch.testing.assert_close(predict(model, x), reference.classify(w, reference.cifar_resnet20(w, x)[-1]))
    with model.router.replay(dict(zip(model.router.sample(), route, strict=True))):
        torch.testing.assert_close(model.train()(x), reference.classify(w, reference.cifar_resnet20(w, x, route)[-1]))


def test_cifar_resnet_takes_odd_sizes():
    assert zoo.create_model("sd_resnet20")(torch.randn(2, 3, 13, 9)).shape == (2, 10)


@pytest.mark.parametrize("depth", [18, 50])
def test_pretrained_resnets_give_timms_logits(real_hub, depth):
    ours = zoo.create_model(f"sd_resnet{depth}", pretrained=True)
    theirs = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True)
    x = torch.randn(2, 3, 96, 96)
    assert torch.equal(predict(ours, x), predict(theirs, x))
    assert resolve_data_config(model=ours) == resolve_data_config(model=theirs)
    assert ours.pretrained_cfg["license"] == theirs.pretrained_cfg["license"]


@pytest.mark.parametrize("in_chans", [1, 5])
def test_other_classes_and_channels_adapt_as_in_timm(real_hub, in_chans):
    shape = {"pretrained": True, "num_classes": 7, "in_chans": in_chans}
    ours = router.strip(zoo.create_model("sd_resnet18", **shape).state_dict())
    theirs = timm.create_model("resnet18.a1_in1k", **shape).state_dict()
    assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in theirs.items()}
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == ["fc.weight", "fc.bias"]


@pytest.mark.parametrize("name", ["hf-hub:timm/resnet18.a1_in1k", "timm/resnet18.a1_in1k"])
def test_timms_own_repository_opens_and_skips(real_hub, name):
    ours, x = zoo.create_model(name, pretrained=True, drop_rate=0.2), torch.randn(1, 3, 64, 64)
    assert len(ours.router.sample()) == 8
    assert torch.equal(predict(ours, x), predict(timm.create_model("resnet18.a1_in1k", pretrained=True), x))


@pytest.mark.parametrize("name", ["sd_resnet18", "timm/resnet18.a1_in1k"])
def test_a_pretrained_backbone_gives_timms_feature_maps(real_hub, name):
    options, x = {"pretrained": True, "features_only": True, "in_chans": 1}, torch.randn(1, 1, 64, 64)
    ours, theirs = zoo.create_model(name, **options), timm.create_model("resnet18.a1_in1k", **options)
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x), rtol=0, atol=0)
