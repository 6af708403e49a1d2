"""A classifier's whole training, as a procedure that the RRM audit can repeat with other labels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from ssl_framework.data import ImageDataModule, Split
from ssl_framework.errors import InputError
from ssl_framework.evaluation import encode
from ssl_framework.evaluation.rrm.learners import Procedure
from ssl_framework.methods.classifier import Classifier
from ssl_framework.methods.linear_eval import LinearEval
from ssl_framework.seeding import seeded

_TRAINER: dict[str, Any] = {
    "devices": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "limit_val_batches": 0,
}


def retraining(build: Callable[[], Classifier], data: ImageDataModule, seed: int = 0, **trainer_args: Any) -> Procedure:
    """Each call trains a new `build()` on the training images of `data` with the given labels. It writes no files.

    All start from the same weights and see the same views in the same order, so that only the labels differ.

    Args:
        build: Makes a `Supervised` or a `FineTune`.
        data: Every one of its training images must have a label.
        seed: Decides the first weights and the views.
        trainer_args: For Lightning's `Trainer`, such as `max_epochs`. It runs on one device.
    """

    def train(labels: Tensor) -> tuple[Tensor, Tensor]:
        with seeded(seed):
            method = require_retrainable(build())
        data.read_for(method.backbone)
        splits = data.splits
        if len(labels) != len(splits.train):
            raise InputError(f"There are {len(labels):,} labels for {len(splits.train):,} images. Give one for each.")
        data.splits = replace(splits, train=replace(splits.train, labels=labels), labelled=None)
        try:
            trainer = Trainer(**_TRAINER | trainer_args)
            if trainer.world_size > 1:
                raise InputError("The audit trains on one device. Leave out devices and num_nodes.")
            trainer.fit(method, data)
        finally:
            data.splits = splits
        method.to(trainer.strategy.root_device)
        return _predict(method, data, splits.train), _predict(method, data, splits.val)

    return train


def require_retrainable(method: Any) -> Classifier:
    if not isinstance(method, Classifier) or isinstance(method, LinearEval):
        raise InputError(
            f"{type(method).__name__} doesn't train a network on labels. Use a supervised or finetune recipe, or "
            "audit its encoder with --encoder."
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
