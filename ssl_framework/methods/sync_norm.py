"""Where Lightning's `sync_batchnorm` would silently change a method."""

from pytorch_lightning import Trainer
from torch import nn

from ssl_framework.errors import InputError


def synchronises_batch_norm(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def require_convertible_norms(module: nn.Module) -> None:
    """torch's conversion would drop the activation that timm keeps inside its norm layers."""
    if any(isinstance(layer, nn.BatchNorm2d) and hasattr(layer, "act") for layer in module.modules()):
        raise InputError(
            "Synchronising this backbone's batch norm would remove its activations. Set --trainer.sync_batchnorm false."
        )
