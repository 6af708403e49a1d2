"""What test_distributed.py compares between one process and two. torchrun starts this file for the two."""

import gc
import sys
import time
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from ssl_framework import Batch, ImageDataModule, Sharded, embed, evaluate
from ssl_framework.augment import Mask
from ssl_framework.callbacks import (
    HealthMonitor,
    KeepBest,
    KNNMonitor,
    LastCheckpoint,
    OnlineProbe,
    Pictures,
    RRMGaps,
    VerdictCheck,
)
from ssl_framework.callbacks.pace import UNSIZED, Pace
from ssl_framework.data import Loader, catalog_of
from ssl_framework.data.catalog import Catalog
from ssl_framework.data.sources.datasets import DATASETS
from ssl_framework.distributed import first_rank_first, from_all_ranks, own_rows, rank, shuffled, world_size
from ssl_framework.distributed.sharding import own_shard
from ssl_framework.nn import MemoryBank
from tests.helpers import ONE_BLOCK, UNLIKE, VARIANTS, Clock, Hook, data, fit, photos, ready, tiny, trainer

SYNCHRONISED = ("relic", "relic-one-network", "simclr", "byol", "moco-v3", "moco-v3-vit", "curl", "rotnet")
SYNCHRONISED += (
    "linear",
    "finetune",
    "distill",
    "distill-patches",
    "simsiam",
    "barlowtwins",
    "vicreg",
    "nnclr",
    "dino",
)
# The scoring callbacks see only a backbone, so these are each kind of backbone and each validation step.
SCORED = (*UNLIKE, "amdim", "cmc", "cpc", "linear", "supervised")

SHARDED = {  # the variant, its changes, and the trainer's clipping
    "lars": ("byol", {"optimizer": "lars", "lr": 5.0, "checkpoint_activations": True}, None),
    "adamw": ("dino", ONE_BLOCK | {"optimizer_args": {"foreach": True}, "local_crops": 0}, 0.1),
    "muon": ("moco-v3-vit", {"optimizer": "muon"}, None),
}


def gradients(variant):
    """Of one step on fixed views, without batch statistics, averaged over ranks as DDP does."""
    # timm resamples a ViT's positions for small crops in float32, and KoLeo is defined within a rank.
    changes = {"views": {"local": {"size": 16}}} if variant in ("ibot", "dinov2") else {}
    changes |= {"koleo_weight": 0.0} if variant == "dinov2" else {}
    changes |= {"mix_share": 0.0} if variant == "distill-mixed" else {}  # a rank mixes only its own images
    method = ready(variant, **changes).double()
    for module in method.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()
    views = [own_rows(view).double() for view in method.views(photos(8))]
    numbers = own_rows(torch.arange(8))
    if variant == "bigbigan-latent":
        method.views = lambda generated: [generated]
    if hasattr(method, "patch_views"):
        method.patch_views = lambda patches: [patches]
    if variant == "ijepa":
        size = method.scheduled.phase.switches["target_size"]
        masks = [own_rows(indices) for indices in method.masking(torch.empty(8), size)]
        method.masking = lambda *_: masks
    elif hasattr(method, "masking"):
        hidden = torch.cat([own_rows(crop) for crop in method.masking(torch.empty(8 * len(views[:2]))).hidden.split(8)])
        method.masking = lambda _: Mask.of(hidden, int(hidden.sum()))
    draws = {  # the same for each image, whichever rank has it
        "randint": lambda high, shape, device: torch.full(shape, 1),
        "rand": lambda count, pieces, device: torch.arange(pieces).cos().expand(count, -1),
        "randn_like": lambda x: torch.arange(x.shape[-1]).cos().expand_as(x).to(x),
    }
    with patch.multiple(torch, **draws):
        method.objective(Batch(None, numbers, numbers, views=views)).loss.backward()
    flat = torch.cat([p.grad.flatten() for p in method.parameters() if p.requires_grad])
    if world_size() > 1:
        dist.all_reduce(flat)
    return flat / world_size()


def whole_run(variant, devices=1, **options):
    """The state after four real steps with batch statistics, on views that chance has no part in."""
    fixed = {"crop_scale": None, "flip": 0, "shift": 0, "jitter": 0, "grayscale": 0, "blur": 0}
    changes = {"backbone": "timm/test_efficientnet", "backbone_args": {}, "image_size": 64} if variant == "byol" else {}
    views = [fixed | {"solarize": 0}, fixed | {"solarize": 1}][: VARIANTS[variant][0].view_count]
    changes |= {} if variant == "linear" else {"optimizer": "lars", "lr": 5.0}
    method, probe = tiny(variant, views=views, **changes), OnlineProbe()
    fit(method, probe, datamodule=data(32, 5, 8 // devices), precision="64-true", devices=devices, **options)
    return method.state_dict() | probe.head.state_dict()


def sharded_runs(out, **options):
    """With FSDP, each optimiser's whole checkpoint after two epochs, of which one rank has trained the first."""
    return {name: resumable(name, f"{out}/{name}.ckpt", devices=2, strategy=Sharded(), **options) for name in SHARDED}


def resumable(name, start=None, *callbacks, devices=1, **options):
    variant, changes, clipping = SHARDED[name]
    fixed = {"crop_scale": None, "flip": 0, "jitter": 0, "grayscale": 0, "blur": 0}
    method = tiny(variant, views=[fixed | {"solarize": 0}, fixed | {"solarize": 1}], **changes)
    options |= {"precision": "64-true", "devices": devices, "max_epochs": 2, "gradient_clip_val": clipping}
    watchers = LastCheckpoint(), OnlineProbe(), KNNMonitor(k=3), Pictures()
    with patch("ssl_framework.callbacks.pictures.publish"):
        fitted = fit(method, *watchers, *callbacks, datamodule=data(16, 5, 8 // devices), ckpt_path=start, **options)
    fitted.strategy.barrier()
    saved = torch.load("last.ckpt", weights_only=True)
    held = sum(own_shard(weight).numel() for weight in method.encoder.parameters())
    fitted.strategy.barrier()
    return {"weights": saved["state_dict"], "moments": saved["optimizer_states"][0]["state"], "held": held}


def outwaits_the_timeout():
    """The first rank works for longer than a collective may take. Call it last, as the short timeout stays."""
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
    return from_all_ranks(first_rank_first(lambda: time.sleep(3 * (rank() == 0)) or rank()))


def broadcast_buffers(variant, **options):
    names = []
    note = Hook(on_train_start=lambda trainer, _: names.extend(trainer.strategy.model.named_module_buffers))
    fit(tiny(variant), note, datamodule=data(8, 5, batch_size=4), limit_val_batches=0, **options)
    return names


def commands(out):
    """What two commands find, as the command line runs them on each rank."""
    encoder, source = tiny("simclr").backbone, f"{out}/photos"
    embed(encoder, source, out=f"{out}/features-{world_size()}.npz")
    return evaluate(encoder, source, checks=False).linear_top1


def adaptation(devices=1, **options):
    """The last state, the kept encoder and the verdict, with frozen blocks, adapters, an anchor and a target."""
    fixed = {"crop_scale": None, "flip": 0, "jitter": 0, "grayscale": 0, "blur": 0}
    settings = {"train_blocks": 1, "adapter_rank": 2, "heads_first": 0.3, "anchor_weight": 0.5, "checks": 2}
    views, check, keeper = [fixed | {"solarize": 0}, fixed | {"solarize": 1}], VerdictCheck(), KeepBest()
    method = tiny("byol", views=views, adaptation=settings, optimizer="lars", lr=5.0)
    fit(method, check, keeper, datamodule=data(32, 41, 8 // devices), precision="64-true", devices=devices, **options)
    return method.state_dict(), keeper._kept, torch.tensor([check.verdict.kept_step, check.verdict.end])


def without_labels(**options):
    """Most batches have no label, and the last validation batch is one image."""
    datamodule = data(16, 9, batch_size=4)
    datamodule.splits.train.labels[2:], datamodule.splits.val.labels[1:] = -1, -1
    callbacks = OnlineProbe(), KNNMonitor(), HealthMonitor(), RRMGaps(trials=2)
    return sorted(fit(tiny("moco-v1"), *callbacks, datamodule=datamodule, **options).callback_metrics)


def streamed(out):
    """What this rank gets of the shards in an epoch, with two workers."""
    (split,) = catalog_of(f"{out}/shards", root=out).parts.values()
    loaders = (Loader(split, 4, 28, training=training, shuffle=True, num_workers=2) for training in (True, False))
    return [[(batch.indices, batch.images) for batch in loader] for loader in loaders]


def with_bad_files(out, **options):
    datamodule = ImageDataModule(f"{out}/photos", 4, num_workers=0)
    fitted = fit(tiny("simclr"), OnlineProbe(), KNNMonitor(), HealthMonitor(), datamodule=datamodule, **options)
    return fitted.global_step, sorted(datamodule.splits.train.skipped.reasons)


def bank():
    torch.manual_seed(0)
    memory = MemoryBank(10, 4)
    memory.update(own_rows(torch.tensor([7, 1, 4, 2])), own_rows(torch.randn(4, 4)))
    return memory.vectors


def downloads(out, **options):
    """Each rank notes whether the dataset was there when it looked, and takes its time to fetch it if not."""

    def fetch(root):
        found.append((root / "dataset").exists())
        time.sleep(0 if found[0] else 0.5)
        (root / "dataset").touch()
        return Catalog({"train": data().splits.train, "val": data().splits.val}, data().classes)

    found, DATASETS["slow"] = [], fetch
    trainer(limit_val_batches=1, **options).validate(tiny("byol"), ImageDataModule("slow", root=out), verbose=False)
    return found


def teacher(root, **options):
    """The cached features, and how many images this rank's teacher encoded for them."""
    method, sizes = tiny("distill"), []
    method.teacher.encoder.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    fit(method, datamodule=data(23, 5, batch_size=4, root=root), limit_val_batches=0, **options)
    return {"features": method._cached, "encoded": sum(sizes)}


def sized(**options):
    """The second rank's clock runs three times as fast."""
    clock = Clock(step_seconds=1 + 2 * rank())
    with patch("ssl_framework.clock.time", clock):
        pace, check = Pace(minutes=0.6), VerdictCheck()
        length = {"max_epochs": -1, "max_steps": UNSIZED}
        fitted = fit(tiny("byol"), clock, pace, check, datamodule=data(53, 41, batch_size=4), **length, **options)
    chosen = pace.chosen["trainer.max_steps"]
    return {"chosen": chosen, "steps": fitted.global_step, "images": check.verdict.images, "end": check.verdict.end}


def scores(variant, **options):
    """Of fixed weights on sets of prime size. The second rank's last validation batch holds only padding."""
    probe, method = OnlineProbe(), tiny(variant)
    options["precision"] = "64-true"  # in float32, the size of a batch can tip a near tie
    validator = trainer(probe, KNNMonitor(k=3), HealthMonitor(), RRMGaps(trials=3), **options)
    probe.setup = lambda *args, setup=probe.setup, **kwargs: (setup(*args, **kwargs), _fix_head(probe.head))
    (metrics,) = validator.validate(method, data(53, 41, batch_size=10), verbose=False)
    return {
        name: value
        for name, value in metrics.items()
        if name.startswith(("val/top", "lr_", "val/probe", "val/knn", "val/rank", "rrm/"))
    }


def _fix_head(head):
    head.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    head.norm.num_batches_tracked += 1


def training(variant, **options):
    probe, method, first_views = OnlineProbe(), tiny(variant), []
    first = next(module for module in method.backbone.modules() if isinstance(module, nn.Conv2d))
    first.register_forward_pre_hook(lambda _, inputs: first_views.append(inputs[0]))
    datamodule = data(24, 5, batch_size=4)
    datamodule.splits.train.images[:] = datamodule.splits.train.images[0].clone()  # so that only the views differ
    monitors = [KNNMonitor(), HealthMonitor()] if variant in SCORED else []
    fit(method, probe, *monitors, datamodule=datamodule, **options)
    shared = {name: value for name, value in method.state_dict().items() if "running_" not in name}
    return {"state": shared, "probe": probe.head.state_dict(), "views": first_views[:1]}


if __name__ == "__main__":
    gc.freeze()
    dist.init_process_group("gloo")
    ddp = {"devices": 2, "strategy": "ddp"}
    dealt = []
    torch.manual_seed(rank())
    results = {
        "unshuffled": shuffled(lambda x: dealt.append(x) or x, own_rows(torch.arange(32))),
        "dealt": dealt[0],
        "gradients": {variant: gradients(variant) for variant in VARIANTS},
        "scores": {variant: scores(variant, **ddp) for variant in SCORED},
        "whole runs": {v: whole_run(v, sync_batchnorm=v == "byol", **ddp) for v in SYNCHRONISED},
        "adaptation": adaptation(**ddp),
        "sharded": sharded_runs(sys.argv[1]),
        "commands": commands(sys.argv[1]),
        "without labels": without_labels(**ddp),
        "streamed": streamed(sys.argv[1]),
        "bad files": with_bad_files(sys.argv[1], **ddp),
        "bank": bank(),
        "teacher": [teacher(f"root-{rank()}", **ddp) for _ in range(2)],  # the ranks share no disk
        "sized": sized(**ddp),
        "downloads": downloads(sys.argv[1], **ddp),
        "views again": training("byol", **ddp)["views"],
        "training": {variant: training(variant, **ddp) for variant in VARIANTS},
        "broadcast": [name for variant in ("moco-v2", "insdis") for name in broadcast_buffers(variant, **ddp)],
        "patience": outwaits_the_timeout(),
    }
    torch.save(results, f"{sys.argv[1]}/{rank()}.pt")
