import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from ssl_framework.augment import center_view
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data.datamodule import image_data
from ssl_framework.distributed import gather
from ssl_framework.types import PADDING

_IMAGES = 1024


class DataStatistics(Callback):
    """Sets a backbone's normalisation to each channel's mean and deviation in the training images, if it has none."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        backbones = [part for part in pl_module.modules() if isinstance(part, Backbone)]  # a target's copy too
        data, first = image_data(trainer), backbones[0]
        if trainer.ckpt_path or first.mean.any() or (first.std != 1).any():
            return
        if data is None:
            announce("The images aren't normalised: measuring them needs an ImageDataModule. Set mean and std instead.")
            return
        moments = []
        for batch in data.plain_loader(data.splits.train.sample(_IMAGES)):
            assert batch.images is not None
            images = center_view(batch.images.to(pl_module.device), first.image_size, first.framing)
            each = gather(torch.stack(torch.var_mean(images, (2, 3), correction=0), 1))  # (B, 2, C)
            moments.append(each[gather(batch.indices.to(pl_module.device)) != PADDING])
        variances, means = torch.cat(moments).unbind(1)
        mean, std = means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt().clamp(min=1 / 255)
        for backbone in backbones:
            backbone.mean.copy_(mean[:, None, None])
            backbone.std.copy_(std[:, None, None])
        shown = [[round(value, 3) for value in values.tolist()] for values in (mean, std)]
        announce(f"Normalising by the data's own mean {shown[0]} and deviation {shown[1]}.")
