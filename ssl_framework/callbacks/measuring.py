"""What the measuring callbacks share: the labelled images, their features, and logging outside a step."""

from collections.abc import Mapping
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch
from pytorch_lightning import Trainer

from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule, Split
from ssl_framework.data.datamodule import image_data
from ssl_framework.data.loader import Loader, loader_for
from ssl_framework.distributed import copy_from_first_rank, gather, rank, world_size
from ssl_framework.errors import setting
from ssl_framework.evaluation import Features
from ssl_framework.evaluation.features import encode_split
from ssl_framework.evaluation.knn import capped, knn_predict

if TYPE_CHECKING:
    from ssl_framework.methods import Method

_TOLD: WeakSet[Trainer] = WeakSet()


def labelled_data(trainer: Trainer, needed_by: str) -> ImageDataModule | None:
    """The trainer's data if it has labels. Otherwise None, after a note that `needed_by` is off."""
    if (data := image_data(trainer)) is None:
        announce(f"{needed_by} is off: it needs an ImageDataModule.")
    elif not data.classes:
        if trainer not in _TOLD:
            fix = f"{setting('data.labelled', 'FOLDER')} adds some."
            lack = "classes." if data.splits.targets else f"labels. {fix}"
            announce(f"The probe, kNN and RRM are off, as the data has no {lack}")
        _TOLD.add(trainer)
    else:
        return data
    return None


def loader_in_run(trainer: Trainer, encoder: Backbone, images: Split) -> Loader:
    data = image_data(trainer)
    assert data is not None
    return loader_for(encoder, images, num_workers=data.workers(trainer), workers=data.shared_workers(trainer))


def encode_in_run(trainer: Trainer, encoder: Backbone, images: Split) -> tuple[Features, Split]:
    """The unaugmented features of `images` in the trainer's precision, and the images that could be read."""
    copy_from_first_rank(encoder.buffers())  # unsynchronised norms drift apart
    batches = loader_in_run(trainer, encoder, images)
    with trainer.precision_plugin.forward_context():
        return encode_split(encoder, images, batches)


def encode_labelled(method: "Method", images: Split, limit: int | None = None) -> Features:
    """The features that the method's encoder gives for at most `limit` of the labelled `images`."""
    return encode_in_run(method.trainer, method.encoder, images.sample(limit, labelled=True))[0]


def shared_knn(bank: Features, val: Features, device: torch.device, k: int = 200, temperature: float = 0.1) -> float:
    """`knn_accuracy`, with each rank classifying its share of `val`."""
    own = val.rows(torch.arange(len(val.labels)) % world_size() == rank()).to(device)
    hits = knn_predict(bank, own.values, capped(k, bank), temperature) == own.labels
    return (gather(hits.sum()[None]).sum() / len(val.labels)).item()


def log_now(trainer: Trainer, section: str, scores: Mapping[str, float | None]) -> None:
    """Log the scores that aren't None as `section/NAME`. Unlike a module's `log`, it works in every hook."""
    named = {f"{section}/{name}": score for name, score in scores.items() if score is not None}
    for logger in trainer.loggers:
        logger.log_metrics(named, trainer.global_step)
