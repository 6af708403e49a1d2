import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from ssl_framework.augment import center_view
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule
from ssl_framework.distributed import gather
from ssl_framework.types import PADDING

_IMAGES = 1024


class DataStatistics(Callback):
    """Gives a backbone that has no normalisation yet the mean and deviation of each channel of the training images."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        backbones = [module for module in pl_module.modules() if isinstance(module, Backbone)]  # a target's too
        data, first = trainer.datamodule, backbones[0]  # type: ignore[attr-defined]
        if trainer.ckpt_path or first.mean.any() or (first.std != 1).any():
            return
        if not isinstance(data, ImageDataModule):
            announce("The images aren't normalised: measuring them needs an ImageDataModule. Set mean and std instead.")
            return
        moments = []
        for batch in data.plain_loader(data.splits.train.sample(_IMAGES)):
            assert batch.images is not None
            images = center_view(batch.images.to(pl_module.device), first.image_size)
            each = gather(torch.stack(torch.var_mean(images, (2, 3), correction=0), 1))  # (B, 2, C)
            moments.append(each[gather(batch.indices.to(pl_module.device)) != PADDING])
        variances, means = torch.cat(moments).unbind(1)
        mean, std = means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt().clamp(min=1 / 255)
        for backbone in backbones:
            backbone.mean.copy_(mean[:, None, None])
            backbone.std.copy_(std[:, None, None])
        shown = [[round(value, 3) for value in values.tolist()] for values in (mean, std)]
        announce(f"Normalising by the data's own mean {shown[0]} and deviation {shown[1]}.")
