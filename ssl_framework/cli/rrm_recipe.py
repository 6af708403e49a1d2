"""`rrm --recipe`: a recipe as a procedure that the audit trains again and again."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from ssl_framework.cli.arguments import arrange
from ssl_framework.cli.encoding import decoding_for
from ssl_framework.cli.parsing import RecipeCLI
from ssl_framework.cli.progress import ProgressBar
from ssl_framework.cli.quiet import quiet_console
from ssl_framework.cli.substance import TRAINING
from ssl_framework.console import progress
from ssl_framework.data import Decoding, ImageDataModule, Split, Splits
from ssl_framework.data.loader import default_workers
from ssl_framework.evaluation.rrm.learners import Procedure
from ssl_framework.methods.procedure import require_retrainable, retraining
from ssl_framework.types import PADDING


class _WithoutTrainer(RecipeCLI):
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        return None  # type: ignore[return-value]  # each training gets its own


def recipe_procedure(
    recipe: str, options: argparse.Namespace, splits_by: Callable[[Decoding], Splits], seed: int, device: torch.device
) -> tuple[Procedure, Splits]:
    """The recipe gives the method, the batch size and how long to train. The command gives the images and device."""
    flags = [f"--config={recipe}", *(f"--import={module}" for module in options.modules), *options.recipe_flags]
    arguments = arrange(flags)
    if not arguments.for_agent:
        arguments.for_lightning.append(f"--config={json.dumps({'data': {'source': options.data}})}")
    with quiet_console():
        cli = _WithoutTrainer("rrm", arguments)
    method = require_retrainable(cli.model)
    given = cli.config.data
    decoding = decoding_for(method.backbone, options)
    workers = default_workers(devices=1) if given.num_workers is None else given.num_workers
    data = ImageDataModule(options.data, given.batch_size, num_workers=workers, seed=seed)
    splits = splits_by(decoding)
    data.decoding = decoding
    data.splits = Splits(_readable(splits.train, data), _readable(splits.val, data), splits.classes)
    data.training_images(method, devices=1)
    trainer_args = {name: cli.config.trainer[name] for name in TRAINING} | {"accelerator": device.type}
    trainer_args["devices"] = 1 if device.index is None else [device.index]

    build = partial(type(method), **cli.config.model.init_args.as_dict())

    def procedure(labels: Tensor) -> tuple[Tensor, Tensor]:
        with quiet_console():
            train = retraining(build, data, seed, callbacks=[ProgressBar()], **trainer_args)
            return train(labels)

    return procedure, data.splits


def _readable(split: Split, data: ImageDataModule) -> Split:
    """Every label needs its prediction, so damaged photos are found before the first training."""
    if isinstance(split.images, Tensor):
        return split
    indices = torch.cat([batch.indices for batch in progress(data.plain_loader(split, 8), "Checking")])
    return split.subset(indices[indices != PADDING].sort().values)
