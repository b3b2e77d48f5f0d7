"""The settings that follow from the model and the length of the run."""

from itertools import pairwise

import pytest
from torch import nn

import zoo
from zoo.job.defaults import with_defaults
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


@pytest.fixture(scope="module")
def supernet():
    return zoo.create_model("proxyless", space="small")


@pytest.mark.parametrize(
    ("per_epoch", "rate", "every"), [(4, 0.012, 1), (20, 0.012, 3), (100, 0.012, 5), (800, 0.006, 5), (2000, 0.005, 5)]
)
def test_a_short_search_compares_often_at_a_higher_learning_rate(supernet, per_epoch, rate, every):
    settings = with_defaults(Settings(), supernet, 128 * per_epoch, trained=False)
    assert (settings.estimator, settings.lr, settings.arch_every) == ("compare", rate, every)


def test_no_default_jumps_with_the_length_of_the_run_or_depends_on_the_datas_name(supernet):
    def chosen(per_epoch, data=None):
        settings = vars(with_defaults(Settings(data=data), supernet, 128 * per_epoch, trained=False))
        return {name: value for name, value in settings.items() if name not in ("data", "given", "chosen")}

    runs = [chosen(round(40 * 1.1**power)) for power in range(50)]
    for shorter, longer in pairwise(runs):
        assert longer == shorter | dict.fromkeys(
            ("lr", "search_lr", "finetune_lr"), pytest.approx(shorter["lr"], rel=0.1)
        )
    assert chosen(40, "sample") == chosen(40, "cifar10") == runs[0]
