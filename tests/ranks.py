"""What test_distributed.py compares between one process and two. torchrun starts this file for the two."""

import sys

import torch
import torch.distributed as dist
from torch import nn

from ssl_framework import Batch
from ssl_framework.callbacks import HealthMonitor, KNNMonitor, OnlineProbe, RRMGaps
from ssl_framework.distributed import own_rows, rank, shuffled, world_size
from tests.helpers import VARIANTS, data, fit, photos, tiny, trainer


def gradients(variant):
    """Of one step on fixed views, without batch statistics, averaged over ranks as DDP does."""
    method = tiny(variant).double()
    for module in method.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    views = [own_rows(view).double() for view in method.views(photos(8))]
    random_location, torch.randint = torch.randint, lambda high, shape, device: torch.full(shape, 1)
    try:
        method.objective(Batch(None, None, None, views=views)).loss.backward()
    finally:
        torch.randint = random_location
    flat = torch.cat([p.grad.flatten() for p in method.parameters() if p.requires_grad])
    if world_size() > 1:
        dist.all_reduce(flat)
    return flat / world_size()


def scores(**options):
    """Of fixed weights on sets of prime size."""
    probe, method = OnlineProbe(), tiny("simclr")
    validator = trainer(probe, KNNMonitor(k=3), HealthMonitor(), RRMGaps(), **options)
    probe.setup = lambda *args, setup=probe.setup, **kwargs: (setup(*args, **kwargs), _fix_head(probe.head))
    (metrics,) = validator.validate(method, data(53, 41, batch_size=4), verbose=False)
    return {name: value for name, value in metrics.items() if name != "val/loss"}


def _fix_head(head):
    head.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    head.norm.num_batches_tracked += 1


def training(variant, **options):
    probe, method, first_views = OnlineProbe(), tiny(variant), []
    method.backbone.net.register_forward_pre_hook(lambda _, inputs: first_views.append(inputs[0]))
    datamodule = data(24, 5, batch_size=4)
    datamodule.splits.train.images[:] = datamodule.splits.train.images[0].clone()  # so that only the views differ
    fit(method, probe, KNNMonitor(), HealthMonitor(), datamodule=datamodule, **options)
    shared = {name: value for name, value in method.state_dict().items() if "running_" not in name}
    return {"state": shared, "probe": probe.head.state_dict(), "views": first_views[:1]}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    ddp = {"devices": 2, "strategy": "ddp"}
    dealt = []
    torch.manual_seed(rank())
    results = {
        "unshuffled": shuffled(lambda x: dealt.append(x) or x, own_rows(torch.arange(32))),
        "dealt": dealt[0],
        "gradients": {variant: gradients(variant) for variant in VARIANTS},
        "scores": scores(**ddp),
        "training": {variant: training(variant, **ddp) for variant in VARIANTS},
    }
    torch.save(results, f"{sys.argv[1]}/{rank()}.pt")
