"""The settings that follow from the model and the length of the run."""

import pytest
import torch
from torch import nn

import zoo
from zoo.job.defaults import for_kind, with_defaults
from zoo.job.prepare import Kind
from zoo.settings import Settings


def with_weights(size, norm):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), norm)
    nn.init.constant_(model[0].weight, size)
    return model


@pytest.mark.parametrize(
    ("size", "norm", "rate"),
    [
        (0.02, nn.BatchNorm2d(4), 6e-4),
        (0.1, nn.BatchNorm2d(4), 3e-3),
        (9, nn.BatchNorm2d(4), 5e-3),
        (9, nn.GELU(), 5e-4),
    ],
)
def test_trained_weights_get_a_rate_by_their_size_where_batchnorm_hides_it(size, norm, rate):
    assert with_defaults(Settings(), with_weights(size, norm), 10, trained=True).lr == rate
    assert with_defaults(Settings(lr=0.3), with_weights(size, norm), 10, trained=True).lr == 0.3


@pytest.mark.parametrize(
    ("per_epoch", "estimator", "rate", "every"),
    [(4, "compare", 0.012, 1), (20, "compare", 0.012, 3), (100, "compare", 0.012, 5), (2000, "full", 0.005, 5)],
)
def test_a_short_search_compares_often_at_a_higher_rate(per_epoch, estimator, rate, every):
    with torch.device("meta"):
        supernet = zoo.create_model("proxyless", space="small")
    settings = with_defaults(Settings(), supernet, per_epoch, trained=False)
    assert (settings.estimator, settings.lr, settings.arch_every) == (estimator, rate, every)


@pytest.mark.parametrize(
    ("searches", "given", "epochs"),
    [
        (True, {}, (7, 6)),
        (True, {"data": "sample"}, (7, 6)),
        (True, {"data": "cifar10"}, (10, None)),
        (True, {"epochs": 3}, (3, None)),
        (True, {"warmup_epochs": 8}, (10, None)),
        (False, {}, (10, None)),
    ],
)
def test_only_an_unplanned_search_of_the_sample_is_shorter(searches, given, epochs):
    settings = for_kind(Settings(**given), Kind(searches), given)
    assert (settings.epochs, settings.finetune_epochs) == epochs
