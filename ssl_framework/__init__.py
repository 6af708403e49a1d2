"""Self-supervised pretraining of image encoders on PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssl_framework.agents import R2D2
    from ssl_framework.augment import View
    from ssl_framework.backbones import register_backbone
    from ssl_framework.data import ImageDataModule
    from ssl_framework.encoders import export_encoder, load_encoder
    from ssl_framework.errors import InputError
    from ssl_framework.methods import (
        AMDIM,
        BYOL,
        CMC,
        CPC,
        CURL,
        PIRL,
        BigBiGAN,
        FineTune,
        InfoMin,
        InsDis,
        LinearEval,
        Method,
        MoCo,
        MoCoV3,
        ReLIC,
        RotNet,
        SimCLR,
        Supervised,
    )
    from ssl_framework.types import Batch, Output

__version__ = "0.1.0"

__all__ = [
    "AMDIM",
    "BYOL",
    "CMC",
    "CPC",
    "CURL",
    "PIRL",
    "R2D2",
    "Batch",
    "BigBiGAN",
    "FineTune",
    "ImageDataModule",
    "InfoMin",
    "InputError",
    "InsDis",
    "LinearEval",
    "Method",
    "MoCo",
    "MoCoV3",
    "Output",
    "ReLIC",
    "RotNet",
    "SimCLR",
    "Supervised",
    "View",
    "export_encoder",
    "load_encoder",
    "register_backbone",
]

_HOMES = {
    "Batch": "types",
    "ImageDataModule": "data",
    "InputError": "errors",
    "Output": "types",
    "R2D2": "agents",
    "View": "augment",
    "export_encoder": "encoders",
    "load_encoder": "encoders",
    "register_backbone": "backbones",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ssl-framework --help` doesn't wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'methods')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
