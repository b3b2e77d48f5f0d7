"""Setting the threshold, for a loss of accuracy or for a mean latency."""

import pytest
import torch

import zoo
from zoo.exits.costs import ExitCosts, count_exits, time_exits
from zoo.exits.thresholds import Answers, caution, outcome, tradeoff, within_latency, within_loss

from .nets import by_hand, images_for, with_exits

COSTS = ExitCosts([1.0, 2.0, 3.2], 3.0, "made up")


def drawn(count, seed):
    """An exit is right as often as it is sure, and the last head almost always."""
    generator = torch.Generator().manual_seed(seed)
    sure = 1 - torch.rand(count, 2, generator=generator) ** 4 * 0.8
    chances = torch.cat([sure, torch.full((count, 1), 0.99)], 1)
    return Answers(torch.zeros(count, dtype=torch.long), sure, torch.rand(count, 1, generator=generator) < chances)


def test_an_outcome_counts_each_image_at_its_first_sure_exit():
    sure = torch.tensor([[0.9, 0.9], [0.5, 0.8], [0.1, 0.2], [torch.nan, 0.3]])
    right = torch.tensor([[0, 1, 1], [0, 1, 1], [0, 0, 1], [0, 0, 1]]).bool()
    answers = Answers(torch.tensor([0, 1, 1, 1]), sure, right)
    found = outcome(answers, 0.8)
    assert found == (0.8, 0.75, [0.25, 0.25, 0.5], 25, pytest.approx(25 * 2**0.5), 25)
    assert found.cost(COSTS) == pytest.approx(2.35) and outcome(answers, 2).cost(COSTS) == 3
    assert outcome(answers, 0.8, balanced=True).lost == pytest.approx(50)


@pytest.mark.parametrize("points", [0.5, 2])
def test_a_threshold_from_1000_images_keeps_its_promise_on_most_new_sets(points):
    new, picks = drawn(50_000, 100), [within_loss(tradeoff(drawn(1000, seed)), points, COSTS) for seed in range(10)]
    assert all(pick.lost <= points for pick in picks)
    there = [outcome(new, pick.threshold) for pick in picks]
    assert sum(each.lost <= points for each in there) >= 7
    assert max(each.cost(COSTS) for each in there) < 0.7 * COSTS.whole


def test_exits_that_cannot_pay_for_themselves_are_turned_off():
    labels, sure, right = drawn(500, 0)
    right[:, :2] = False
    assert within_loss(tradeoff(Answers(labels, sure, right)), 0.5, COSTS).threshold > 1


def test_a_lucky_lead_on_few_images_turns_no_exit_on():
    labels, sure, right = drawn(50, 0)
    right[:], right[:2, -1] = True, False
    assert within_loss(tradeoff(Answers(labels, sure, right)), 0.5, COSTS).threshold > 1


def test_a_rare_class_limits_what_balanced_accuracy_can_show():
    labels, sure, right = drawn(2000, 0)
    labels[:50] = 1
    chosen = within_loss(tradeoff(Answers(labels, sure, torch.ones_like(right)), balanced=True), 0.5, COSTS)
    assert "cannot show a loss below 1 points" in caution(chosen, 2000, 0.5, COSTS)


def test_few_images_promise_no_loss_that_they_cannot_show():
    labels, sure, right = drawn(50, 0)
    outcomes = tradeoff(Answers(labels, sure, torch.ones_like(right)))
    assert (chosen := within_loss(outcomes, 0.5, COSTS)).threshold > 1
    assert "50 val images cannot show a loss below 2 points" in caution(chosen, 50, 0.5, COSTS)
    assert (chosen := within_loss(outcomes, 2.1, COSTS)).shares[0] == 1 and not caution(chosen, 50, 2.1, COSTS)
    assert "no time here: 4 ms against 3 ms" in caution(chosen, 50, 2.1, ExitCosts([4, 5, 6], 3))


def test_a_latency_gets_the_highest_threshold_that_reaches_it():
    outcomes = tradeoff(drawn(1000, 0))
    for target in (1.0, 1.5, 2.5):
        assert target - 0.05 < within_latency(outcomes, target, COSTS).cost(COSTS) <= target
    assert within_latency(outcomes, 3, COSTS).threshold > 1
    with pytest.raises(zoo.InputError, match=r"0\.9 ms: an image takes 1 ms to the first exit, and 3 ms"):
        within_latency(outcomes, 0.9, COSTS)


@pytest.fixture(scope="module")
def model():
    return with_exits("mbconv")


def test_set_thresholds_says_what_the_model_then_does(model, monkeypatch):
    images = images_for(model, 60)
    labels = by_hand(model, images)[0].argmax(1)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 16)
    monkeypatch.setattr("zoo.exits.thresholds.time_exits", lambda *_: COSTS)
    for aim in ({"accuracy_loss": 60}, {"target_ms": 2}):
        found = zoo.set_thresholds(model.train(), batches, **aim)
        assert model.training and model.threshold == found.threshold < 1
        logits, exits = by_hand(model.eval(), images)
        assert found.accuracy == pytest.approx(float((logits.argmax(1) == labels).double().mean()))
        assert found.shares == pytest.approx([exits.count(at) / 60 for at in range(3)])
        assert found.lost <= 60 if "accuracy_loss" in aim else found.cost(COSTS) <= 2


@pytest.mark.parametrize("runtime", ["torch", "onnxruntime", None])
def test_each_exit_is_counted_and_timed(model, runtime):
    macs, times = count_exits(model, (3, 16, 16)), time_exits(model, (3, 16, 16), runtime)
    assert macs.by_exit == sorted(set(macs.by_exit)) and macs.whole < macs.by_exit[-1]
    assert len(times.by_exit) == 3 and min(*times.by_exit, times.whole) > 0
    assert times.measured_with == f"{runtime or 'onnxruntime'} on cpu, batch 1, 1 thread"


PAIR = torch.zeros(2, 3, 16, 16), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "no images"),
        (PAIR, {}, "each batch must be images and their labels"),
        ([(PAIR[0], PAIR[1] + 4)], {}, "the label 5, but the model has 5 classes"),
        ([PAIR], {"accuracy_loss": -1}, "accuracy_loss must be"),
        ([PAIR], {"accuracy_loss": 1, "target_ms": 1}, "one aim"),
        ([PAIR], {"target_ms": 1e-9}, "no threshold gives"),
        ([PAIR], {"target_ms": 1, "runtime": "tflite"}, "runtime must be"),
    ],
)
def test_bad_input_is_named_and_leaves_the_threshold(model, batches, options, message):
    before = model.threshold
    with pytest.raises(zoo.InputError, match=message):
        zoo.set_thresholds(model, batches, **options)
    assert model.threshold == before
