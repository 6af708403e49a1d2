"""What a method and an agent share: plain-data arguments, our checkpoint header, and the callbacks that they need."""

import sys
from collections.abc import Iterable
from typing import Any, Self

from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.utilities.parsing import collect_init_args

from ssl_framework.backbones import Backbone
from ssl_framework.callbacks import DivergenceGuard, MemoryReuse, OverflowRepair, SafeCheckpoints
from ssl_framework.callbacks.upkeep import missing_callbacks, upkeep_of
from ssl_framework.storage.checkpoint import as_plain, note_encoder, read_header, require_fit, write_header


class Trainable(LightningModule):
    """A subclass sets `backbone`, which `load_encoder` returns, and `_seed`, which seeds every random draw."""

    backbone: Backbone
    _seed: int

    def __init__(self) -> None:
        super().__init__()
        self.save_hyperparameters()  # every subclass's arguments
        self.hparams.update(as_plain(dict(self.hparams)))
        # Only the outermost constructor's arguments rebuild this object. `hparams` also holds its parents'.
        self._arguments = as_plain(collect_init_args(sys._getframe(), [], classes=(Trainable,))[-1])

    @property
    def encoder(self) -> Backbone:
        return self.backbone

    def configure_callbacks(self) -> list[Callback]:
        return missing_callbacks(self, self._needed_callbacks())

    def _needed_callbacks(self) -> Iterable[type[Callback]]:
        return DivergenceGuard, MemoryReuse, OverflowRepair, SafeCheckpoints, *upkeep_of(self)

    def on_fit_start(self) -> None:
        if not self.training:  # Lightning would leave it in evaluation mode, with batch norm and queues frozen
            self.train()

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Load with `weights_only=True`, so that a downloaded checkpoint can't run code."""
        kwargs.setdefault("weights_only", True)
        return super().load_from_checkpoint(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        write_header(checkpoint, type(self), self._arguments, self._seed, self.backbone)
        if (encoder := self.encoder) is not self.backbone:
            note_encoder(checkpoint, next(name for name, module in self.named_modules() if module is encoder))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = read_header(checkpoint)
        if self.strict_loading:
            require_fit(self, checkpoint["state_dict"], "Use the method and sizes that it was trained with.")
        self._seed = header["seed"]
        self.backbone.value_range = self.encoder.value_range = self.backbone.value_range or header.get("value_range")
