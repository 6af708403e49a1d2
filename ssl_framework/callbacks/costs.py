"""What the parts of a run cost, before any of them has been timed in full."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from pytorch_lightning import Trainer

from ssl_framework import clock
from ssl_framework.backbones import Backbone
from ssl_framework.callbacks.before_after import BeforeAfter
from ssl_framework.callbacks.monitors import KNNMonitor
from ssl_framework.callbacks.rrm import RRMGaps
from ssl_framework.data.datamodule import image_data
from ssl_framework.data.loader import batch_size_for
from ssl_framework.lightning.internals import find_callback
from ssl_framework.nn import Frozen, Target
from ssl_framework.types import UNLABELLED

if TYPE_CHECKING:
    from ssl_framework.methods import Method

BACKWARD = 2  # a backward pass costs two forward ones
_LARGEST_BANK = 50_000


class Costs(NamedTuple):
    """Seconds on one rank.

    Attributes:
        image: To encode an image.
        taught: For the teacher to encode an image.
        step: For a training step.
        validated: To validate a batch.
        bank: To encode the labelled images, as often as the last validation does.
    """

    image: float
    taught: float
    step: float
    validated: float
    bank: float

    @classmethod
    def of(cls, trainer: Trainer, method: "Method") -> "Costs":
        data, parts = image_data(trainer), list(method.modules())
        assert data is not None
        with trainer.precision_plugin.forward_context():
            image = _seconds_per_image(method.encoder)
            taught = sum(_seconds_per_image(part.encoder) for part in parts if isinstance(part, Frozen))
        views = image * sum(((view.size or 0) / method.image_size) ** 2 for view in method.views)
        is_cached, followers = getattr(method, "cache", False), sum(isinstance(part, Target) for part in parts)
        objective = views * (1 + bool(followers)) + taught * (not is_cached)
        weights = [(each.numel(), each.requires_grad) for each in method.backbone.parameters()]
        learning = sum(count for count, learns in weights if learns) / max(1, sum(count for count, _ in weights))
        step = data.batch_size * trainer.accumulate_grad_batches * (objective + BACKWARD * learning * views)
        users = (data.splits.labelled, *(find_callback(trainer, kind) for kind in (KNNMonitor, RRMGaps, BeforeAfter)))
        bank = image * _labelled_images(trainer) * sum(each is not None for each in users) / trainer.world_size
        return cls(image, taught, step, data.batch_size * (image + objective * (not is_cached)), bank)


@torch.no_grad()
def _seconds_per_image(encoder: Backbone) -> float:
    images = encoder.mean.new_zeros(min(32, batch_size_for(encoder)), encoder.channels, *encoder.shape)
    with encoder.evaluating():
        encoder(images).cpu()  # the first pass is slower
        began = clock.now()
        encoder(images).cpu()
        seconds = clock.now() - began
    return seconds / len(images)


def _labelled_images(trainer: Trainer) -> int:
    data = image_data(trainer)
    return min(int((data.splits.for_classifiers.labels != UNLABELLED).sum()), _LARGEST_BANK) if data else 0


def validation_cost(trainer: Trainer) -> float:
    """One validation's time over one epoch's. It counts passes through the backbone, so every run gets the same."""
    if (data := image_data(trainer)) is None or not trainer.enable_validation:
        return 0.0
    splits, views = data.splits, len(trainer.lightning_module.views)  # type: ignore[arg-type]
    bank = _labelled_images(trainer) if splits.labelled is not None or find_callback(trainer, KNNMonitor) else 0
    trained = trainer.num_training_batches * data.batch_size * trainer.world_size
    return ((views + 1) * len(splits.val) + 2 * bank) / ((1 + BACKWARD) * views * trained)
