"""The probe's leave-one-out logits are those of fits that really leave each image out."""

import pytest
import torch
from torch.nn import functional as F

from zoo.transfer import ridge


@pytest.mark.parametrize("width", [6, 50])
def test_leave_one_out_is_a_refit_without_each_image(width, monkeypatch):
    monkeypatch.setattr(ridge, "_PENALTIES", (0.3,))
    monkeypatch.setattr(ridge, "_SCALES", (2.0,))
    x, labels = torch.randn(20, width) * torch.rand(width) + 3, torch.arange(20) % 3
    other, fit = x[:5] + torch.randn(5, width), ridge.Ridge(x, labels, 3)
    deviation = x.std(0, correction=0)
    scale, penalty = deviation + 0.05 * deviation.mean(), torch.diag(torch.tensor([0.3 * width] * width + [0.0]))

    def predict(kept, rows):
        design, rows = (F.pad(each / scale, (0, 1), value=1).double() for each in (x[kept], rows))
        weights = torch.linalg.solve(design.T @ design + penalty, design.T @ F.one_hot(labels[kept]).double())
        return 2 * (rows @ weights).float()

    close = {"atol": 1e-3, "rtol": 1e-3}
    for rows, found in ((x, fit.logits), (other, fit.logits_of_variants(other))):
        expected = torch.stack([predict(torch.arange(20) != at, row) for at, row in enumerate(rows)])
        torch.testing.assert_close(found, expected, **close)
    torch.testing.assert_close(F.linear(other, fit.weight, fit.bias), predict(..., other), **close)


@pytest.mark.parametrize("features", [torch.ones(30, 8), torch.full((30, 8), torch.nan), torch.eye(30)])
def test_features_that_say_nothing_give_a_head_at_chance(features):
    fit = ridge.Ridge(features, labels := torch.arange(30) % 3, 3)
    assert fit.weight.isfinite().all()
    assert F.cross_entropy(fit.logits, labels) == pytest.approx(1.0986, abs=0.05)


@pytest.mark.parametrize(("images", "width", "live"), [(600, 512, 112), (600, 128, 28), (300, 512, 40)])
def test_a_few_live_features_among_many_dead_ones_are_fitted(images, width, live):
    for seed in range(6):
        torch.manual_seed(seed)
        features, labels = torch.zeros(images, width), torch.arange(images) % 2
        features[:, torch.randperm(width)[:live]] = torch.randn(images, live) + labels[:, None]
        assert (ridge.Ridge(features, labels, 2).logits.argmax(1) == labels).float().mean() > 0.95
