from collections.abc import Sequence

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ssl_framework.callbacks.graphs import graphs_of
from ssl_framework.callbacks.guards import SkippedSteps
from ssl_framework.lightning.internals import callbacks_of
from ssl_framework.nn import Snapshot, Target
from ssl_framework.nn.target import targets_of
from ssl_framework.optim.scalars import Scalars
from ssl_framework.optim.schedules import cosine, decay_ends


class EMAUpdate(Callback):
    """Moves every `Target` of the method towards its online modules, once after each optimiser step.

    A step that the loss scaler skipped moves nothing.

    Args:
        decay: A constant, or [start, end] along a cosine. By default each target follows its own.
    """

    def __init__(self, decay: float | Sequence[float] | None = None) -> None:
        self.decay = None if decay is None else decay_ends(decay)
        self._decays: dict[Target, float] = {}
        self._on_device = Scalars()
        self._skips, self._step = SkippedSteps(), 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        updaters = [callback for callback in callbacks_of(trainer) if isinstance(callback, EMAUpdate)]
        in_charge = updaters[-1] is self  # Lightning would run a subclass as well as the class
        self._decays = dict.fromkeys(targets_of(pl_module) if in_charge else (), 1.0)
        self._skips, self._step = SkippedSteps(trainer), trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        self._write_decays(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        self._write_decays(trainer, pl_module)  # this writes nothing, unless a subclass has replaced the hook above
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if not has_stepped or self._skips.just_skipped():
            return
        averaged = [decay for target, decay in self._decays.items() if not isinstance(target, Snapshot)]
        if averaged and (graphs := graphs_of(pl_module, "The EMA update")):
            graphs(self._update, tuple(self._on_device[target] for target in self._decays))
        else:  # with plain numbers, a GPU updates many parameters in each kernel
            self._update(*self._decays.values())
        if averaged:
            pl_module.log("train/ema_decay", torch.tensor(averaged[-1]))  # a float would be copied to the device

    def _update(self, *decays: float | Tensor) -> dict[str, Tensor]:
        for target, decay in zip(self._decays, decays, strict=True):
            target.update(decay)
        return {}

    def _write_decays(self, trainer: Trainer, method: LightningModule) -> None:
        share = self._step / trainer.estimated_stepping_batches
        self._decays = {target: self._decay_of(target, share) for target in self._decays}
        self._on_device.write(self._decays, method.device)

    def _decay_of(self, target: Target, share: float) -> float:
        if self.decay is None or isinstance(target, Snapshot):
            return target.decay_at(share)
        return cosine(share, *self.decay)
