import pytest
import torch

import zoo
from tests.slimmable.reference import unsettled
from zoo.costs import Setup
from zoo.models.macs import count_macs


@pytest.fixture(scope="module")
def supernet():
    torch.manual_seed(0)
    return unsettled(zoo.create_model("proxyless_fashion_supernet", seed=0)).eval()


def test_a_subnet_computes_what_its_route_does_and_both_cost_what_the_table_says(supernet):
    x = torch.randn(2, 1, 28, 28)
    for route in supernet.router.sandwich(4):
        network = zoo.extract(supernet, route)
        with supernet.router.replay(route):
            torch.testing.assert_close(network(x), supernet(x).logits)
            assert supernet.cost_table(route) == count_macs(network, x.shape[1:]) == count_macs(supernet, x.shape[1:])


def test_times_that_follow_from_the_layers_sizes_are_recovered(supernet, monkeypatch):
    def ms(network):
        layout = network.architecture
        return 0.01 + 1e-8 * layout.macs(1, 28, 10) + 2e-4 * layout.blocks[0].width

    monkeypatch.setattr("zoo.supernets.staged.measure_modules", lambda pairs, *_, **__: [ms(net) for net, _ in pairs])
    table = supernet.time_costs(Setup(), 0)
    for route in supernet.router.sandwich(8):
        assert table(route) == pytest.approx(ms(supernet.subnet(route)), rel=0.02)
    assert table.error < 0.01


def test_one_batch_of_a_loader_calibrates_every_set_of_statistics():
    supernet = zoo.create_model("proxyless_fashion_supernet", image_size=8)
    with pytest.raises(zoo.InputError, match="no batches"):
        supernet.calibrate([])
    supernet.calibrate([[torch.randn(2, 1, 8, 8), torch.zeros(2)]])
    assert all(mean.any() for name, mean in supernet.named_buffers() if name.endswith("running_mean"))
