from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from ssl_framework.evaluation import Features


class FeatureMonitor(Callback):
    """Collects the validation features of all ranks, and logs what a subclass's `measure` makes of them."""

    def __init__(self) -> None:
        self._parts: list[Features] = []

    def is_due(self, trainer: Trainer) -> bool:
        return not trainer.sanity_checking

    def measure(self, method: LightningModule, val: Features) -> dict[str, float]:
        raise NotImplementedError

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._parts = []

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        if self.is_due(trainer):
            self._parts.append(Features.from_all_ranks(outputs["features"], outputs["labels"], outputs["indices"]))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        parts, self._parts = self._parts, []
        if parts:
            pl_module.log_dict(self.measure(pl_module, Features.join(parts)), sync_dist=True)
