"""How callbacks that need labels find them."""

from weakref import WeakSet

from pytorch_lightning import LightningModule, Trainer

from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule, Split
from ssl_framework.distributed import copy_from_first_rank
from ssl_framework.evaluation import Features, encode

_TOLD: WeakSet[Trainer] = WeakSet()


def labelled_data(trainer: Trainer, needed_by: str) -> ImageDataModule | None:
    """The trainer's data if it has labels. If not, says that `needed_by` steps aside."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, ImageDataModule):
        announce(f"{needed_by} is off: it needs an ImageDataModule.")
    elif not data.classes:
        if trainer not in _TOLD:
            announce("The probe, kNN and RRM are off, as the data has no labels. --data.labelled FOLDER adds some.")
        _TOLD.add(trainer)
    else:
        return data
    return None


def encode_labelled(method: LightningModule, data: ImageDataModule, split: Split, limit: int | None) -> Features:
    """The unaugmented features of at most `limit` labelled images of `split`, in the trainer's precision."""
    loader = data.plain_loader(split.sample(limit, labelled=True))
    copy_from_first_rank(method.backbone.buffers())  # type: ignore[union-attr]  # unsynchronised norms drift apart
    with method.trainer.precision_plugin.forward_context():
        return encode(method.backbone, loader)  # type: ignore[arg-type]
