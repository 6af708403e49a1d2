"""Callbacks that look after a method's parts: its `Target`s, `Queue`s and `MemoryBank`s, and its normalisation."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from ssl_framework.augment import center_view
from ssl_framework.backbones import Backbone
from ssl_framework.callbacks.guards import SkippedSteps
from ssl_framework.console import announce, progress
from ssl_framework.data import ImageDataModule
from ssl_framework.data.datamodule import image_data
from ssl_framework.distributed import copy_from_first_rank, gather
from ssl_framework.errors import InputError
from ssl_framework.lightning.internals import attached_trainer, callbacks_of, keep_out_of_ddp
from ssl_framework.nn import MemoryBank, Queue, Snapshot, Target
from ssl_framework.nn.memory import banks_of, memories_of
from ssl_framework.optim.schedules import cosine, decay_ends
from ssl_framework.seeding import seeded
from ssl_framework.types import PADDING

_IMAGES = 1024


class EMAUpdate(Callback):
    """Moves every `Target` of the method towards its online modules, once after each optimiser step.

    A step that the loss scaler skipped moves nothing.

    Args:
        decay: A constant, or [start, end] along a cosine. By default each target follows its own.
    """

    def __init__(self, decay: float | Sequence[float] | None = None) -> None:
        self.decay = None if decay is None else decay_ends(decay)
        self._targets: list[Target] = []
        self._skips, self._step = SkippedSteps(), 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        updaters = [callback for callback in callbacks_of(trainer) if isinstance(callback, EMAUpdate)]
        in_charge = updaters[-1] is self  # Lightning would run a subclass as well as the class
        self._targets = [module for module in pl_module.modules() if isinstance(module, Target) and in_charge]
        self._skips, self._step = SkippedSteps(trainer), trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:  # still accumulating gradients
            return
        elapsed, self._step = self._step / trainer.estimated_stepping_batches, trainer.global_step
        if self._skips.just_skipped():
            return
        for target in self._targets:
            is_average = not isinstance(target, Snapshot)
            decay = cosine(elapsed, *self.decay) if self.decay and is_average else target.decay_at(elapsed)
            target.update(decay)
            if is_average:
                pl_module.log("train/ema_decay", torch.tensor(decay))  # a float would be copied to the device


def size_banks(method: Any, seed: int) -> None:
    """Give each `MemoryBank` a slot for every training image. No callback hook comes between `setup` and resuming."""
    banks, data, stage = banks_of(method), image_data(method.trainer), method.trainer.state.fn
    keep_out_of_ddp(method, memories_of(method))  # every rank makes the same updates
    if not banks or stage == "predict":
        return
    count = len(method.training_images(data.splits).sample(data.max_images)) if data else 0
    with seeded(seed):
        for bank in banks.values():
            if not (slots := len(bank.vectors)) and data is None:
                raise InputError("A memory bank needs an ImageDataModule, or bank_size and (images, labels, indices).")
            if not slots:
                bank.resize(count)
            elif stage == "fit" and slots < count:
                raise InputError(f"The bank has {slots:,} slots for {count:,} images. Leave out bank_size.")


class MemoryUpkeep(Callback):
    """Makes each `MemoryBank` and `Queue` equal on all ranks, fills empty banks, and warns of too long a queue."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        banks, images = banks_of(pl_module).values(), getattr(trainer.train_dataloader, "split", None)
        copy_from_first_rank(memory.vectors for memory in memories_of(pl_module).values())
        if not all(bank.vectors.any() for bank in banks):
            _fill_banks(trainer, pl_module)
        longest = max((len(part.vectors) for part in pl_module.modules() if isinstance(part, Queue)), default=0)
        if images is not None and longest > len(images):
            announce(
                f"The queue ({longest:,}) is longer than the data ({len(images):,} images), so each image is among "
                "its own negatives. Lower queue_size."
            )


@torch.no_grad()
def _fill_banks(trainer: Trainer, method: Any) -> None:
    """Run the objective over the training images without learning, so that it writes their slots."""
    if (data := image_data(trainer)) is None:
        raise InputError("Filling a memory bank needs an ImageDataModule. Leave out warm_bank.")
    numbers = progress(range(int(trainer.num_training_batches)), "Filling the bank")
    for number, batch in zip(numbers, data.train_dataloader(), strict=False):
        with trainer.precision_plugin.train_step_context():
            method._run_objective(trainer.strategy.batch_to_device(batch), 0, 0, number)


def upkeep_of(module: LightningModule) -> list[type[Callback]]:
    """The callbacks that the parts of `module` need."""
    needs = {Target: EMAUpdate, Queue: MemoryUpkeep, MemoryBank: MemoryUpkeep}
    return list({kind: None for part, kind in needs.items() if any(isinstance(m, part) for m in module.modules())})


def missing_callbacks(module: LightningModule, kinds: Iterable[type[Callback]]) -> list[Callback]:
    """A new callback of each of those kinds that the module's trainer lacks."""
    present = callbacks_of(trainer) if (trainer := attached_trainer(module)) else []
    return [kind() for kind in kinds if not any(isinstance(callback, kind) for callback in present)]


def put_back(method: LightningModule, kinds: Iterable[type[Callback]], hook: str, *args: Any) -> None:
    """Add callbacks to a running trainer that lacks them, and call the `hook` that they have missed."""
    for callback in missing_callbacks(method, kinds):
        callbacks_of(method.trainer).append(callback)
        getattr(callback, hook)(method.trainer, method, *args)


class ValueRange(Callback):
    """Notes on the backbone which values the data reads as black and white, for checkpoints and exports."""

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if data := image_data(trainer):
            for backbone in (pl_module.backbone, pl_module.encoder):
                backbone.value_range = list(data.decoding.value_range or ()) or None


class DataStatistics(Callback):
    """Sets a backbone's normalisation to each channel's mean and deviation in the training images, if it has none."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        backbones = [
            module for module in pl_module.modules() if isinstance(module, Backbone)
        ]  # including a target's copy
        data, first = trainer.datamodule, backbones[0]  # type: ignore[attr-defined]
        if trainer.ckpt_path or first.mean.any() or (first.std != 1).any():
            return
        if not isinstance(data, ImageDataModule):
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
