"""Whether a method's batch norm spans the ranks."""

from pytorch_lightning import Trainer
from pytorch_lightning.plugins import TorchSyncBatchNorm


def take_over_request(trainer: Trainer) -> bool:
    """Whether the trainer has `sync_batchnorm`. Its own conversion is called off: that one fails on CPUs, and drops
    the activation that timm keeps inside its norm layers."""
    requested = type(getattr(trainer.strategy, "_layer_sync", None)) is TorchSyncBatchNorm
    if requested:
        trainer.strategy._layer_sync = None  # type: ignore[attr-defined]
    return requested
