"""The examples that search something other than an image classifier, each on two ranks."""

import re
from ast import literal_eval

import pytest

from tests.scripts import torchrun
from tests.training.jobs import ROOT


@pytest.mark.parametrize(
    ("name", "least", "is_right"),
    [
        # Chance is a third, and the best guess from one pixel gets 63%.
        ("segmentation", 0.8, lambda route: {key.partition(".")[0] for key in route} == {"backbone", "decoder"}),
        # A mean over 5 samples gains 7 dB.
        ("signals", 8, lambda route: max(route.values()) >= 2),
        # With no layer, no token can see another.
        ("transformer", 0.9, lambda route: route["depth"] > 0),
    ],
    ids=["segmentation", "signals", "transformer"],
)
def test_the_example_finds_a_network_that_works_within_its_budget(name, least, is_right, tmp_path):
    script = ROOT / "examples" / f"search_{name}.py"
    assert len(script.read_text().splitlines()) < 80
    route, cost, score = torchrun(script, tmp_path / "run").stdout.splitlines()
    assert is_right(literal_eval(route.removeprefix("route ")))
    spent, budget = map(float, re.match(r"cost (\d+) of (\d+) MACs", cost).groups())
    assert spent <= budget and float(score.split()[-1]) > least
