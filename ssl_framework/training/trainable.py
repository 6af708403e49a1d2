"""What a method and an agent share: plain-data arguments, an encoder, our checkpoint header, and some callbacks."""

import inspect
from collections.abc import Iterable
from typing import Any, Self

from pytorch_lightning import Callback, LightningModule

from ssl_framework.backbones import Backbone
from ssl_framework.callbacks import DivergenceGuard, EMAUpdate, MemoryReuse, OverflowRepair, SafeCheckpoints
from ssl_framework.errors import InputError
from ssl_framework.lightning.internals import attached_trainer, find_callback
from ssl_framework.nn.target import targets_of
from ssl_framework.storage.checkpoint import as_plain, read_header, require_fit, write_header
from ssl_framework.training.renamed import follow_renaming


class Trainable(LightningModule):
    """A subclass sets `backbone`, and `_seed`, which seeds every random draw.

    Its constructor calls `_save_arguments` before it uses `hparams`.
    """

    backbone: Backbone
    _seed: int
    _keywords: list[str]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        (module := super().__new__(cls))._keywords = list(kwargs)
        return module

    def _save_arguments(self) -> None:
        """`hparams` gets the arguments of every constructor. Only the caller's, in `_arguments`, rebuild the object."""
        self.save_hyperparameters()
        self.hparams.update(as_plain(dict(self.hparams)))
        names = *inspect.signature(type(self).__init__).parameters, *self._keywords
        self._arguments = as_plain({name: self.hparams[name] for name in names if name in self.hparams})

    @property
    def encoder(self) -> Backbone:
        """What is probed and exported. To choose another than `backbone`, override this or assign a `Backbone`."""
        return self._modules.get("encoder", self.backbone)  # type: ignore[return-value]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "encoder" and not _can_stand_for(self.backbone, value):
            raise InputError(
                "self.encoder is what is probed and exported, so it must be a Backbone with the features, channels "
                f"and image size of self.backbone. Give your {type(value).__name__} another name."
            )
        super().__setattr__(name, value)

    def configure_callbacks(self) -> list[Callback]:
        trainer = attached_trainer(self)
        return [kind() for kind in self._usual_callbacks() if not (trainer and find_callback(trainer, kind))]

    def _usual_callbacks(self) -> Iterable[type[Callback]]:
        yield from (DivergenceGuard, MemoryReuse, OverflowRepair, SafeCheckpoints)
        if targets_of(self):
            yield EMAUpdate

    def on_fit_start(self) -> None:
        if not self.training:  # Lightning would leave it in evaluation mode, with batch norm and queues frozen
            self.train()

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Self:
        """Load with `weights_only=True`, so that a downloaded checkpoint can't run code."""
        kwargs.setdefault("weights_only", True)
        return super().load_from_checkpoint(*args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        module = next(name for name, part in self.named_modules() if part is self.encoder)
        write_header(checkpoint, type(self), self._arguments, self._seed, self.encoder, module)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header = read_header(checkpoint)
        follow_renaming(self, checkpoint)
        if self.strict_loading:
            require_fit(self, checkpoint["state_dict"], "Use the method and sizes that it was trained with.")
        self._seed = header["seed"]
        self.backbone.value_range = self.encoder.value_range = self.backbone.value_range or header["value_range"]
        self.backbone.chosen_range = self.encoder.chosen_range = header["chosen_range"] or self.backbone.chosen_range
        self.backbone.trained_on = self.encoder.trained_on = header.get("trained_on", self.encoder.trained_on).cpu()


def _can_stand_for(backbone: Backbone, other: object) -> bool:
    sizes = ("dim", "channels", "shape")
    return isinstance(other, Backbone) and all(getattr(other, size) == getattr(backbone, size) for size in sizes)
