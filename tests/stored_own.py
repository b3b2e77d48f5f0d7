"""The model of the stored search over a user's own modules. Its runs could not resume if it changed."""

from torch import nn

import router


def own_model():
    choices = [router.Choice([nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, padding=1)], costs=[1, 2]) for _ in range(2)]
    return nn.Sequential(nn.Conv2d(1, 2, 4, 4), *choices, nn.Flatten(), nn.Linear(18, 10))
