import io
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import TorchCheckpointIO

from ssl_framework.atomic import write_atomically
from ssl_framework.checkpoint import read_checkpoint


class SafeCheckpoints(Callback):
    """Has the trainer write local checkpoints atomically, and read them as plain data only. Every method has one.

    Lightning stages a checkpoint in the system's temporary folder. From another disk, it then copies over the old one.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # a user's own plugin stays
            trainer.strategy.checkpoint_io = _SafeIO()


class _SafeIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if _is_remote(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        content = io.BytesIO()  # torch would report a full disk as a failed assertion
        torch.save(checkpoint, content)
        write_atomically(path, content.getbuffer())

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> dict[str, Any]:
        if _is_remote(path) or weights_only is False:
            return super().load_checkpoint(path, map_location, weights_only is not False)
        return read_checkpoint(path)


def _is_remote(path: Any) -> bool:
    return "://" in str(path)
