"""A method's memory banks have a slot for each training image, so their size and their start come from the data."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.data import ImageDataModule
from ssl_framework.errors import InputError
from ssl_framework.nn import MemoryBank
from ssl_framework.seeding import seeded


def banks_of(method: LightningModule) -> dict[str, MemoryBank]:
    return {f"{name}.vectors": module for name, module in method.named_modules() if isinstance(module, MemoryBank)}


def size_by_data(method: Any, seed: int) -> None:
    banks, data = banks_of(method), method.trainer.datamodule
    if not banks or method.trainer.state.fn == "predict":
        return
    method._ddp_params_and_buffers_to_ignore = list(banks)  # or DDP would send them again at every step
    if not isinstance(data, ImageDataModule):
        if not all(len(bank.vectors) for bank in banks.values()):
            raise InputError(
                "A memory bank needs an ImageDataModule, or bank_size and a loader of (images, labels, indices)."
            )
        return
    count = len(method.training_images(data.splits))
    with seeded(seed):
        for bank in banks.values():
            if not len(bank.vectors):
                bank.resize(count)
            elif method.trainer.state.fn == "fit" and len(bank.vectors) < count:
                raise InputError(f"The bank has {len(bank.vectors):,} slots for {count:,} images. Leave out bank_size.")


@torch.no_grad()
def fill_if_empty(method: Any) -> None:
    """Run the objective once over the training images, learning nothing, so that it writes their slots."""
    if all(bank.vectors.any() for bank in banks_of(method).values()):
        return
    trainer = method.trainer
    if not isinstance(trainer.datamodule, ImageDataModule):
        raise InputError("Filling a memory bank needs an ImageDataModule. Leave out warm_bank.")
    loader = trainer.datamodule.train_dataloader()
    for number, batch in zip(progress(range(trainer.num_training_batches), "Filling the bank"), loader, strict=False):
        with trainer.precision_plugin.train_step_context():
            method._run_objective(trainer.strategy.batch_to_device(batch), 0, 0, number)


def size_by_checkpoint(method: LightningModule, state: Mapping[str, Tensor]) -> None:
    for key, bank in banks_of(method).items():
        if key in state:
            bank.resize(len(state[key]))
