"""What a run shows while it trains: its progress bar and its speed."""

import math
import sys
from time import perf_counter
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm, convert_inf
from torch import Tensor

from ssl_framework.callbacks.pace import UNSIZED
from ssl_framework.lightning.internals import bars_of, will_log_this_step
from ssl_framework.lightning.position import steps_per_epoch
from ssl_framework.reports.run import on_screen
from ssl_framework.types import StepOutputs

_LABELS = {"probe_top1": "probe", "val/probe_top1": "val probe"}


class ProgressBar(TQDMProgressBar):
    """One line with the loss and the probe's accuracy. In a log file it is redrawn every 50 steps."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=1 if sys.stdout.isatty() or "ipykernel" in sys.modules else 50)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = trainer.progress_bar_metrics
        shown = (name for name in metrics if name != "val/probe_top5")
        return {_LABELS.get(name, name): on_screen(name, metrics[name]) for name in shown}

    def init_validation_tqdm(self) -> Tqdm:
        # A second line needs cursor movements, which a log file can't follow.
        return Tqdm(position=1, leave=False, file=sys.stdout, dynamic_ncols=True, disable=self.is_disabled or None)

    def on_train_epoch_start(self, trainer: Trainer, *_: object) -> None:
        steps = trainer.max_steps if 0 < trainer.max_steps < UNSIZED else 0
        limits = [trainer.max_epochs or 0, math.ceil(steps / steps_per_epoch(trainer))]
        of = f"/{min(limits)}" if (limits := [epochs for epochs in limits if epochs > 0]) else ""
        self.train_progress_bar.set_description(f"Epoch {trainer.current_epoch + 1}{of}", refresh=False)
        self.train_progress_bar.reset(convert_inf(self.total_train_batches))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.get_metrics(trainer, pl_module)  # this may reduce them across ranks, so every rank must take part
        super().on_train_epoch_end(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if self.train_progress_bar.total is None and self.total_train_batches != float("inf"):
            self.on_train_epoch_start(trainer, pl_module)  # Lightning skips it when resuming within an epoch

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Lightning leaves its bars to the garbage collector, which would print them at any later moment.

        With W&B imported, printing sets a context variable. Before Python 3.12, that can corrupt one that is being set.
        """
        for bar in bars_of(self):
            bar.close()


def show_in_bar(method: LightningModule, name: str, value: Tensor) -> None:
    """Put a step's value in the progress bar. Reading it waits for the device, so only logging steps do."""
    if method.global_step == 0 or will_log_this_step(method.trainer):
        method.log(name, value.detach().cpu(), prog_bar=True, logger=False)


class Throughput(Callback):
    """Logs `train/images_per_second` of all ranks together, over the steps since it was last logged.

    An image counts once, however many views it has. Loading counts as time, and validation doesn't.
    """

    def __init__(self) -> None:
        self._since, self._images, self._paused = 0.0, 0, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since, self._images = perf_counter(), 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_train_start(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._paused = perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since += perf_counter() - self._paused

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: StepOutputs, *_: object
    ) -> None:
        self._images += len(outputs["labels"]) * trainer.world_size
        if will_log_this_step(trainer):
            outputs["loss"].item()  # a GPU may be steps behind
            pl_module.log("train/images_per_second", torch.tensor(self._images / (perf_counter() - self._since)))
            self.on_train_start(trainer, pl_module)
