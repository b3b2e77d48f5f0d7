"""`--sync-bn` on a pruned model, whose copies must survive the process group that SyncBatchNorm holds."""

from contextlib import closing
from functools import partial

import pytest
import torch
import torch.distributed as dist
from timm.layers import convert_sync_batchnorm

import zoo
from tests.device.standin import NAME
from tests.elastic.test_families import elastic, trained
from tests.models.helpers import predict, stir
from tests.ranks import Ranks
from tests.training.jobs import summary, train_here, write_shapes
from zoo.costs import Setup, setups, timing
from zoo.supernets.custom import Custom


def copies_of_every_kind():
    timing.MAX_SAMPLES, x = 20, torch.randn(2, 3, 32, 32)
    space = {"widths": [8], "depths": [2], "strides": [2], "kernels": [3, 5], "head": 8}
    shared = zoo.create_model("proxyless", space=space, image_size=32, share_weights=True)
    own = Custom(zoo.create_model("proxyless", space=space, features_only=True), x)
    for supernet in (elastic(trained("tv_mobilenetv3").float()), shared, own):
        wanted = supernet.sizes()
        for norm in convert_sync_batchnorm(supernet).modules():
            if isinstance(norm, torch.nn.SyncBatchNorm):
                norm.process_group = dist.group.WORLD
        supernet.price(Setup(), seconds=0)
        assert supernet.sizes() == wanted
        torch.testing.assert_close(supernet.export().eval()(x), supernet.eval()(x).logits)


def prune(flags):
    setups.MAX_GPU_BATCH, timing.MAX_SAMPLES = 2, 20
    return train_here(*flags)


@pytest.mark.parametrize("device", [NAME, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_model_is_pruned_with_statistics_that_the_ranks_share(device, tmp_path):
    whole = stir(zoo.create_model("timm/test_resnet", num_classes=3, in_chans=1, image_size=12))
    flags = ["--model", zoo.save_model(whole, tmp_path / "whole"), "--data", write_shapes(tmp_path / "shapes")]
    flags += [
        "--image-size",
        12,
        "--batch-size",
        48,
        "--epochs",
        2,
        "--finetune-epochs",
        0.5,
        "--arch-every",
        1,
        "--workers",
        0,
    ]
    flags += ["--target-ms", 1000, "--runtime", "torch", "--sync-bn", "--device", "auto", "--output", tmp_path / "run"]
    with closing(Ranks(2, NAME if device == NAME else "gloo")) as ranks:
        ranks.run(copies_of_every_kind)
        assert ranks.run(partial(prune, flags), timeout=280) == [0, 0]
    found, model = summary(tmp_path / "run"), zoo.create_model(tmp_path / "run" / "model")
    assert found["predicted_ms"] <= found["target_ms"] and found["world_size"] == 2
    assert predict(model, torch.randn(2, 1, 12, 12)).isfinite().all()
