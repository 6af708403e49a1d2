"""A classifier's whole training, as a procedure that the RRM audit can repeat with other labels."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from ssl_framework.backbones import Backbone
from ssl_framework.callbacks.checkpoints import usual_interruptions
from ssl_framework.callbacks.progress import ProgressBar
from ssl_framework.console import announce, progress
from ssl_framework.data import Decoding, ImageDataModule, Split, Splits
from ssl_framework.data.workers import default_workers
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation import encode
from ssl_framework.evaluation.features import features_key
from ssl_framework.evaluation.rrm.trials import Procedure
from ssl_framework.methods.classifier import Classifier
from ssl_framework.methods.linear_eval import LinearEval
from ssl_framework.runs.config import Config
from ssl_framework.runs.job import quiet_console
from ssl_framework.runs.request import Overrides, arrange, in_order
from ssl_framework.runs.resuming import TRAINING
from ssl_framework.seeding import seeded
from ssl_framework.types import PADDING

_EDITABLE = ("data.batch_size", "data.num_workers", *(f"trainer.{name}" for name in TRAINING))
_TRAINER: dict[str, Any] = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "limit_val_batches": 0,
}


def retraining(build: Callable[[], Classifier], data: ImageDataModule, seed: int = 0, **trainer_args: Any) -> Procedure:
    """Each call trains a new `build()` on the training images of `data` with the given labels. It writes no files.

    Every training starts from the same weights and sees the same views in the same order, so only the labels differ.

    Args:
        build: Makes a `Supervised` or a `FineTune`.
        data: Every one of its training images must have a label.
        seed: Decides the first weights and the views.
        trainer_args: For Lightning's `Trainer`, such as `max_epochs`. It runs on one device.
    """

    def train(labels: Tensor) -> tuple[Tensor, Tensor]:
        with seeded(seed):
            method = require_retrainable(build())
        data.read_for(method.input_spec)
        splits = data.splits
        if len(labels) != len(splits.train):
            raise InputError(f"There are {len(labels):,} labels for {len(splits.train):,} images. Give one for each.")
        data.splits = replace(splits, train=replace(splits.train, labels=labels), labelled=None)
        try:
            trainer = Trainer(**_TRAINER | trainer_args)
            if trainer.world_size > 1:
                raise InputError("The audit trains on one device. Leave out devices and num_nodes.")
            with usual_interruptions():
                trainer.fit(method, data)
        finally:
            data.splits = splits
        method.to(trainer.strategy.root_device)
        return _predict(method, data, splits.train), _predict(method, data, splits.val)

    return train


def recipe_procedure(
    recipe: str,
    overrides: Overrides,
    decoding_for: Callable[[Backbone], Decoding],
    splits_by: Callable[[Decoding], Splits],
    seed: int,
    device: torch.device,
) -> tuple[Procedure, Splits, Callable[[], str]]:
    """A recipe as a procedure, its images, and a function for a digest of all but the labels that decides its result.

    The recipe gives the method, the batch size and the length, but not the data.
    """
    edits = in_order({}, overrides, {})
    with quiet_console():
        config = Config(arrange([recipe], edits))
    for name in (name for name, _ in edits if not name.startswith("model") and name not in _EDITABLE):
        announce(f"Ignoring {setting(name)}: the audit takes only a recipe's method, batch, length and optimisation.")
    method, given = require_retrainable(config.model), config.settings
    workers = default_workers(devices=1) if given.data.num_workers is None else given.data.num_workers
    data = ImageDataModule("the data", given.data.batch_size, num_workers=workers, seed=seed)
    data.decoding = decoding_for(method.backbone)
    splits = splits_by(data.decoding)
    data.splits = Splits(_readable(splits.train, data), _readable(splits.val, data), splits.classes)
    data.training_images(method, devices=1)
    trainer_args = {name: given.trainer[name] for name in TRAINING} | {"accelerator": device.type}
    trainer_args["devices"] = 1 if device.index is None else [device.index]
    build = partial(type(method), **given.model.init_args.as_dict())

    def procedure(labels: Tensor) -> tuple[Tensor, Tensor]:
        with quiet_console():
            return retraining(build, data, seed, callbacks=[ProgressBar()], **trainer_args)(labels)

    def digest() -> str:
        with quiet_console(), seeded(seed):
            start = build().backbone
        images = [features_key(start, split, "") for split in (data.splits.train, data.splits.val)]
        settings = [given.model.as_dict(), given.data.batch_size, trainer_args, seed, images]
        return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:16]

    return procedure, data.splits, digest


def _readable(split: Split, data: ImageDataModule) -> Split:
    """Leave out damaged photos before the first training, because every label needs a prediction."""
    if isinstance(split.images, Tensor):
        return split
    indices = torch.cat([batch.indices for batch in progress(data.plain_loader(split, 8), "Checking")])
    return split.subset(indices[indices != PADDING].sort().values)


def require_retrainable(method: object) -> Classifier:
    if not isinstance(method, Classifier) or isinstance(method, LinearEval):
        raise InputError(
            f"{type(method).__name__} doesn't train a network on labels. Use a supervised or finetune recipe, or "
            f"audit its encoder with {setting('encoder')}."
        )
    if method.label_share != 1:
        raise InputError("The audit trains on every label that it is given. Set label_share to 1, and use max_samples.")
    return method


@torch.no_grad()
def _predict(method: Classifier, data: ImageDataModule, split: Split) -> Tensor:
    features = encode(method.backbone, data.plain_loader(split, method.image_size)).values
    if len(features) != len(split):
        raise InputError("Some images can't be read, so predictions and labels wouldn't line up. Remove those files.")
    return torch.cat([method.logits(rows.to(method.device))[0].argmax(1).cpu() for rows in features.split(4096)])
