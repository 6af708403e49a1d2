"""Batches whose order is a function of the seed and the epoch."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning.utilities import suggested_max_num_workers
from torch import Tensor
from torch.utils.data import DataLoader

from ssl_framework.augment import View
from ssl_framework.data.photos import PhotoCrops
from ssl_framework.data.splits import Split
from ssl_framework.distributed import own_rows, world_size
from ssl_framework.errors import InputError
from ssl_framework.seeding import seeded_permutation
from ssl_framework.signals import leave_signals_to_the_parent
from ssl_framework.types import PADDING, UNLABELLED, Batch


def default_workers(devices: int) -> int:
    """Each device's share of the CPUs, up to 16."""
    return min(suggested_max_num_workers(devices), 16)


@dataclass(eq=False, repr=False)
class Loader:
    """This rank's batches of a split. All ranks get equally many, of equal sizes.

    Attributes:
        batch_size: Images on each rank.
        image_size: The side of the unaugmented images cut from photos, outside training.
        views: The views for which workers cut crops from photos.
        training: Drop the last short batch. Otherwise every image comes once, and the last batch is evened out
            across ranks with repeats marked `PADDING`.
        shuffle: Whether the order is drawn from the seed and the epoch.
        position: Gives the epoch and the number of its batches already done. It is asked at the first batch.
    """

    split: Split
    batch_size: int
    image_size: int
    views: Sequence[View] = ()
    training: bool = False
    shuffle: bool = False
    seed: int = 0
    num_workers: int = 0
    pin_memory: bool = False
    position: Callable[[], tuple[int, int]] = lambda: (0, 0)

    def __len__(self) -> int:
        batches = len(self.split) / (self.batch_size * world_size())
        return math.floor(batches) if self.training else math.ceil(batches)

    def __iter__(self) -> Iterator[Batch]:
        epoch, done = self.position()
        plan = self._plan(epoch)[done:]
        for indices, (images, crops) in zip(plan, self._pixels(plan, epoch), strict=True):
            labels = self.split.labels[indices].masked_fill(indices == PADDING, UNLABELLED)
            yield Batch(images, labels, indices, crops)

    # Lightning takes a loader with these two to be resumable. `position` does the work.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def _plan(self, epoch: int) -> list[Tensor]:
        count = len(self.split)
        order = seeded_permutation(count, self.seed, epoch) if self.shuffle else torch.arange(count)
        order = torch.cat([order, torch.full((-count % world_size(),), PADDING)])  # as an index, the last image
        return [own_rows(batch) for batch in order.split(self.batch_size * world_size())[: len(self)]]

    def _pixels(self, plan: list[Tensor], epoch: int) -> Iterator[tuple[Tensor | None, Sequence[Tensor]]]:
        images = self.split.images
        if isinstance(images, Tensor):
            yield from ((images[indices], ()) for indices in plan)
            return
        whole = [] if self.training and self.views else [View(size=self.image_size, crop_scale=None)]
        workers: DataLoader[Any] = DataLoader(
            PhotoCrops(images, [*whole, *self.views], self.seed),
            batch_size=None,
            sampler=[((indices % len(images)).tolist(), epoch) for indices in plan],
            num_workers=min(self.num_workers, len(plan)),
            pin_memory=self.pin_memory,
            worker_init_fn=leave_signals_to_the_parent,
            generator=torch.Generator(),  # or starting the workers would draw from the global one
        )
        for crops in workers:
            if isinstance(crops, InputError):
                raise crops
            yield (crops[0], crops[1:]) if whole else (None, crops)
