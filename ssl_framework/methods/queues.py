"""What the methods share that score against a queue of a momentum encoder's keys."""

import math

from pytorch_lightning import LightningModule

from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.methods.sync_norm import take_over_request
from ssl_framework.nn import Queue, split_batch_norms


def share_out_batch_norm_groups(method: LightningModule, groups: int) -> None:
    if method.sync_batchnorm or take_over_request(method.trainer):
        raise InputError("Synchronised batch norm would undo MoCo's shuffling. Set sync_batchnorm to false.")
    split_batch_norms(method, math.ceil(groups / method.trainer.world_size))


def announce_long_queues(method: LightningModule) -> None:
    images = getattr(method.trainer.train_dataloader, "split", None)
    longest = max((len(module.vectors) for module in method.modules() if isinstance(module, Queue)), default=0)
    if images is not None and longest > len(images):
        announce(
            f"The queue ({longest:,}) is longer than the data ({len(images):,} images), so each image is among its "
            "own negatives. Lower queue_size."
        )
