"""`rrm --recipe`: a recipe as a procedure that the audit trains again and again."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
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
from ssl_framework.data import Decoding, ImageDataModule, Splits
from ssl_framework.evaluation.rrm.learners import Procedure
from ssl_framework.methods.retraining import require_retrainable, retraining


class _WithoutTrainer(RecipeCLI):
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        return None  # type: ignore[return-value]  # each training gets its own


def recipe_procedure(
    recipe: str, options: argparse.Namespace, splits_by: Callable[[Decoding], Splits], seed: int, device: torch.device
) -> tuple[Procedure, Splits]:
    """The recipe gives the method, the batch size and how long to train. The command gives the images and device."""
    flags = [f"--config={recipe}", *(f"--import={module}" for module in options.modules)]
    arguments = arrange(flags)
    if not arguments.for_agent:
        arguments.for_lightning.append(f"--config={json.dumps({'data': {'source': options.data}})}")
    with quiet_console():
        cli = _WithoutTrainer("rrm", arguments)
    method = require_retrainable(cli.model)
    given = cli.config.data
    decoding = decoding_for(method.backbone, options)
    data = ImageDataModule(options.data, given.batch_size, num_workers=given.num_workers, seed=seed)
    data.decoding, data.splits = decoding, replace(splits_by(decoding), labelled=None)
    data.training_images(method, devices=1)
    trainer_args = {name: cli.config.trainer[name] for name in TRAINING} | {"accelerator": device.type}
    trainer_args["devices"] = 1 if device.index is None else [device.index]

    build = partial(type(method), **cli.config.model.init_args.as_dict())

    def procedure(labels: Tensor) -> tuple[Tensor, Tensor]:
        with quiet_console():
            train = retraining(build, data, seed, callbacks=[ProgressBar()], **trainer_args)
            return train(labels)

    return procedure, data.splits
