"""Quarter turns: when a race allows them, and what training then sees."""

import dataclasses

import numpy as np

import zoo
from tests.data.files import take
from tests.outlines.test_default_search import written
from tests.outlines.test_halving import entrant
from zoo.data import Augment, load_data
from zoo.outlines.halving import Standings
from zoo.runs.config import open_config


def test_eight_epochs_show_an_image_in_all_eight_ways():
    data = load_data(None)
    split = dataclasses.replace(data.train, indices=data.train.indices[:1])
    (plain,) = take(1, data, split, batch_size=1, augment=Augment(crop=False, flip=False))
    expected = [side.rot90(count, (2, 3)) for side in (plain.images, plain.images.flip(3)) for count in range(4)]
    seen = [batch.images for batch in take(8, data, split, batch_size=1, augment=Augment(crop=False, turn=True))]
    assert sorted(x.numpy().tobytes() for x in seen) == sorted(x.numpy().tobytes() for x in expected)


def test_a_harm_that_few_images_cannot_prove_still_forbids_turns():
    def verdict(harm, noise):
        (trial,) = (runner := entrant(1.0, guessing=2.0)).trials
        runner.trials = [dataclasses.replace(trial, turned=trial.losses + harm + noise * (-1) ** np.arange(60))]
        return Standings([runner]).turnable()

    assert (verdict(0.02, 0.1), verdict(0.5, 0.1), verdict(0.3, 2.0)) == (True, False, False)
    assert Standings([entrant(1.0)]).turnable() is None


def test_a_race_turns_images_only_where_their_class_does_not_depend_on_it(tmp_path):
    def bar(random, length, upright):
        image, (row, column) = random.normal(100, 10, (12, 12)), random.integers([12, 13 - length])
        image[row, column : column + length] += 120
        return image.T if upright else image

    def raced(name, draw):
        network = zoo.create_model("convnet", False, 2, 1, layout="c8p c16p max", image_size=12)
        settings = {"epochs": 16, "batch_size": 16, "workers": 0, "device": "cpu", "output": tmp_path / name / "run"}
        result = zoo.search([network], written(tmp_path / name / "data", draw, 480, 100), quiet=True, **settings)
        assert result.summary["accuracy"] > 0.95
        assert open_config(result.folder / "config.yaml").turn is result.summary["turn"]
        return result.summary["turn"]

    assert raced("length", lambda random, label: bar(random, (2, 7)[label], random.integers(2))) is True
    assert raced("direction", lambda random, label: bar(random, 7, label)) is False
