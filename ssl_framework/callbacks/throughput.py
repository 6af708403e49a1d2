from time import perf_counter
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer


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

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        self._images += len(outputs["labels"]) * trainer.world_size
        if trainer._logger_connector.should_update_logs and not trainer.fit_loop._should_accumulate():
            outputs["loss"].item()  # a GPU may be steps behind
            pl_module.log("train/images_per_second", torch.tensor(self._images / (perf_counter() - self._since)))
            self.on_train_start(trainer, pl_module)
