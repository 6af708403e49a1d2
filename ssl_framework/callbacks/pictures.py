from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from ssl_framework.augment import View, center_view
from ssl_framework.backbones.vit import is_plain_vit
from ssl_framework.data.datamodule import image_data
from ssl_framework.data.photos import PhotoCrops
from ssl_framework.distributed.sharding import is_sharded
from ssl_framework.errors import require_positive
from ssl_framework.evaluation import Features
from ssl_framework.lightning.internals import is_dev_run
from ssl_framework.lightning.position import is_due
from ssl_framework.loggers import publish
from ssl_framework.loggers.pictures import drawing
from ssl_framework.reports import pictures
from ssl_framework.seeding import seeded
from ssl_framework.types import PADDING, UNLABELLED, Batch, StepOutputs, as_batch

if TYPE_CHECKING:
    from ssl_framework.methods import Method

_IMAGES, _DRAWS = 8, 4


class Pictures(Callback):
    """Draws views.png at the start, and neighbours.png and embedding.png from the first rank's validation images.

    For a ViT it adds attention.png and patches.png, and for any method its `own_pictures`. They go to the run's
    folder, and to W&B, TensorBoard or MLflow.

    Args:
        every_n_epochs: How often to draw the neighbours and the embedding. They are always drawn at the end.
        max_samples: The most validation images to draw them from.
        enabled: False draws nothing.
    """

    def __init__(self, every_n_epochs: int | None = 10, max_samples: int = 2000, enabled: bool = True) -> None:
        require_positive(every_n_epochs=every_n_epochs, max_samples=max_samples)
        self.every_n_epochs, self.max_samples, self.enabled = every_n_epochs, max_samples, enabled
        self._has_drawn_views = False
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self._images = torch.empty(0)

    def on_train_start(self, trainer: Trainer, pl_module: "Method") -> None:
        self._has_drawn_views = False

    def on_train_batch_start(self, trainer: Trainer, pl_module: "Method", batch: object, batch_idx: int) -> None:
        if self._has_drawn_views or not self._draws(trainer):
            return
        self._has_drawn_views, batch = True, as_batch(batch, pl_module.backbone.channels)
        with drawing("views"), seeded(0, device=pl_module.device):
            draws = range(max(1, 2 * _DRAWS // len(pl_module.views)))
            drawn = [_with_views(trainer, pl_module, batch, draw) for draw in draws]
            columns = [drawn[0][0], *(view for _, views in drawn for view in views)]
            publish(trainer, "views", pictures.grid(list(map(pictures.thumbnails, columns)), 1))

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: "Method", outputs: StepOutputs, batch: object, *_: object
    ) -> None:
        room = self.max_samples - sum(len(labels) for _, labels, _ in self._parts)
        if room > 0 and self._draws(trainer) and not trainer.sanity_checking and is_due(trainer, self.every_n_epochs):
            images = as_batch(batch, pl_module.backbone.channels).images
            assert images is not None
            if not self._parts:
                self._images = center_view(images[:_IMAGES], pl_module.image_size, pl_module.backbone.framing)
            kept = ((outputs["indices"] != PADDING) & outputs["features"].isfinite().all(1)).nonzero()[:room, 0]
            features, labels = outputs["features"][kept].float().cpu(), outputs["labels"][kept].cpu()
            self._parts.append((features, labels, pictures.thumbnails(images)[kept.cpu()]))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: "Method") -> None:
        parts, self._parts = self._parts, []
        if sum(len(labels) for _, labels, _ in parts) > 1:
            features, labels, images = map(torch.cat, zip(*parts, strict=True))
            classes = data.classes if (data := image_data(trainer)) else ()
            with drawing("neighbours"):
                publish(trainer, "neighbours", pictures.neighbours(features, images))
            kind = "images" if (labels == UNLABELLED).any() else "validation images"  # those may be training images
            with drawing("embedding"):
                publish(trainer, "embedding", pictures.embedding(Features(features, labels), classes, kind))
            if any(map(is_sharded, pl_module.parameters())):  # one rank alone can't run the network
                return
            with drawing("patches"):
                for name, columns in _of_patches(pl_module, self._images).items():
                    publish(trainer, name, pictures.grid(list(map(pictures.thumbnails, [self._images, *columns])), 1))

    def _draws(self, trainer: Trainer) -> bool:
        return self.enabled and trainer.is_global_zero and not is_dev_run(trainer)


def _with_views(trainer: Trainer, method: "Method", batch: Batch, draw: int) -> tuple[Tensor, list[Tensor]]:
    """A few training images and their views. A batch of photos holds only crops, so those are read again."""
    if batch.images is not None:
        return batch.images[:_IMAGES], method.views(batch.images[:_IMAGES], [crop[:_IMAGES] for crop in batch.crops])
    assert trainer.train_dataloader is not None
    few = trainer.train_dataloader.split.sample(_IMAGES)
    views = [View(size=method.image_size, crop_scale=None), *method.views]
    framing = method.backbone.framing._replace(crop_share=1.0)
    (crops,) = PhotoCrops(few.store, torch.arange(len(few)), _IMAGES, views, seed=0, epoch=draw, framing=framing)
    whole, *cut = (view.to(method.device) for view in crops.views)
    return whole, method.views(None, cut)


def _of_patches(method: "Method", images: Tensor) -> dict[str, Sequence[Tensor]]:
    encoder, images = method.encoder, images.to(method.dtype)
    with seeded(0, device=method.device):
        drawn = dict(method.own_pictures(images))
    if is_plain_vit(encoder.net):
        components = pictures.patch_components(encoder.forward_tokens(images))
        drawn |= {"attention": pictures.attention(encoder, images), "patches": [components]}
    return drawn
