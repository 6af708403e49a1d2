"""DDP on a machine with one GPU: two ranks share it over gloo, and one rank uses NCCL. torchrun starts this file."""

import os
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy

from ssl_framework.callbacks import KNNMonitor, OnlineProbe
from tests.commands import free_port, python
from tests.helpers import UNLIKE, assert_identical, data, fit, tiny


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("nccl", 1)])
def test_ranks_on_one_card_learn_and_stay_equal(backend, ranks):
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    result = python("-m", "torch.distributed.run", *launch, __file__, backend, "cuda", PYTHONPATH=path)
    assert result.returncode == 0, result.stderr
    first, *others = (torch.load(f"{rank}.pt", "cpu") for rank in range(ranks))
    assert_identical(others, [first] * len(others))
    for variant, weights in first.items():
        assert all(weight.isfinite().all() for weight in weights)
        assert not all(map(torch.equal, weights, tiny(variant).backbone.parameters()))


if __name__ == "__main__":
    backend, device = sys.argv[1:]
    ranks, found = int(os.environ["WORLD_SIZE"]), {}
    for variant in UNLIKE:
        shared = [torch.device("cuda:0" if device == "cuda" else device)] * ranks
        strategy = DDPStrategy(parallel_devices=shared, process_group_backend=backend)
        options = {"accelerator": device, "strategy": strategy, "datamodule": data(preload=variant == "relic")}
        fit(method := tiny(variant, lr=0.01), OnlineProbe(), KNNMonitor(), **options)
        found[variant] = [weight.detach() for weight in method.backbone.parameters()]
    torch.save(found, f"{os.environ['RANK']}.pt")
