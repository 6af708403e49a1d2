"""What the measuring callbacks share: when to measure, and the labelled images to measure with."""

from weakref import WeakSet

from pytorch_lightning import LightningModule, Trainer

from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule, Split
from ssl_framework.data.datamodule import image_data
from ssl_framework.distributed import copy_from_first_rank
from ssl_framework.errors import setting
from ssl_framework.evaluation import Features, encode
from ssl_framework.lightning_internals import is_stopping


def is_due(trainer: Trainer, every_n_epochs: int | None) -> bool:
    """Whether to make a costly measurement now: every so many epochs, at the end of `fit`, and in `validate`."""
    epochs = trainer.current_epoch + 1
    is_end = epochs == trainer.max_epochs or is_stopping(trainer)
    return trainer.state.fn != "fit" or is_end or (every_n_epochs is not None and epochs % every_n_epochs == 0)


_TOLD: WeakSet[Trainer] = WeakSet()


def labelled_data(trainer: Trainer, needed_by: str) -> ImageDataModule | None:
    """The trainer's data if it has labels. Otherwise None, after a note that `needed_by` is off."""
    if (data := image_data(trainer)) is None:
        announce(f"{needed_by} is off: it needs an ImageDataModule.")
    elif not data.classes:
        if trainer not in _TOLD:
            fix = f"{setting('data.labelled', 'FOLDER')} adds some."
            announce(f"The probe, kNN and RRM are off, as the data has no labels. {fix}")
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
