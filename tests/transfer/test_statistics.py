"""Adopting new data's statistics keeps a model's function, and makes training mode compute it too."""

import copy

import timm
import torch

from tests.models.helpers import predict, stir
from zoo.extraction.copying import Copier
from zoo.transfer.statistics import adopt_statistics


def test_both_modes_give_the_old_outputs_and_shared_weights_stay():
    original, x = stir(timm.create_model("test_efficientnet")), 2 * torch.randn(16, 3, 48, 48) + 1
    expected, model = predict(original, x), Copier(original, share_weights=True).finish()
    assert not torch.allclose(copy.deepcopy(original).train()(x), expected, atol=0.05)
    adopt_statistics(model, x.split(4))
    for found in (predict(model, x), model.train()(x), predict(original, x)):
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
