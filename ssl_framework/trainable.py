"""What a method and an agent share: plain-data arguments, our checkpoint header, and the callbacks that guard a run."""

import os
import sys
from collections.abc import Iterable
from typing import Any, Self

from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.utilities.parsing import collect_init_args

from ssl_framework.backbones import Backbone
from ssl_framework.callbacks import DivergenceGuard, EMAUpdate, MemoryReuse, OverflowRepair, SafeCheckpoints
from ssl_framework.checkpoint import FORMAT, HEADER, as_plain, read_header, require_fit
from ssl_framework.nn import Target


class Trainable(LightningModule):
    """A subclass sets `backbone`, which `load_encoder` returns, and `_seed`, from which all its chance derives."""

    backbone: Backbone
    _seed: int

    def __init__(self) -> None:
        super().__init__()
        self.save_hyperparameters()  # every subclass's arguments
        self.hparams.update(as_plain(dict(self.hparams)))
        # What rebuilds this object. `hparams` wouldn't: it also has what a subclass passes up to its parent.
        self._arguments = as_plain(collect_init_args(sys._getframe(), [], classes=(Trainable,))[-1])

    def configure_callbacks(self) -> list[Callback]:
        present = self.trainer.callbacks if self._trainer else []  # type: ignore[attr-defined]
        return [kind() for kind in self._needed_callbacks() if not any(isinstance(c, kind) for c in present)]

    def _needed_callbacks(self) -> Iterable[type[Callback]]:
        yield from (DivergenceGuard, MemoryReuse, OverflowRepair, SafeCheckpoints)
        if any(isinstance(module, Target) for module in self.modules()):
            yield EMAUpdate

    def on_fit_start(self) -> None:
        if not self.training:  # Lightning would train it like that, with batch norm and queues frozen
            self.train()

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Lightning's, which would unpickle anything that comes from a URL."""
        kwargs.setdefault("weights_only", True)
        return super().load_from_checkpoint(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = self._arguments
        checkpoint[HEADER] = {
            "format": FORMAT,
            "method": f"{type(self).__module__}.{type(self).__qualname__}",
            "seed": self._seed,
            "global_seed": os.environ.get("PL_GLOBAL_SEED"),
            "encoder": self.backbone.spec,
            "value_range": self.backbone.value_range,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = read_header(checkpoint)
        if self.strict_loading:
            require_fit(self, checkpoint["state_dict"], "Use the method and sizes that it was trained with.")
        self._seed = header["seed"]
        self.backbone.value_range = self.backbone.value_range or header.get("value_range")
