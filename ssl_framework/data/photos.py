"""The workers' share of a batch of photos: decode each once, and cut every view's crop at full resolution."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from ssl_framework.augment import View
from ssl_framework.augment.boxes import center_box, random_boxes
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.pixels import Picture, to_tensor
from ssl_framework.data.stores import Store
from ssl_framework.errors import InputError
from ssl_framework.seeding import seeded
from ssl_framework.types import PADDING


class Crops(NamedTuple):
    """One uint8 (B, C, S, S) tensor per view, of the readable photos `indices`.

    Where a batch has none, it is of the next readable one, whose index is `stand_in`.
    """

    views: list[Tensor]
    indices: Tensor
    unreadable: list[UnreadableImage]
    stand_in: int | None


@dataclass
class PhotoCrops(IterableDataset[Crops | InputError]):
    """The batches of `order`, of which each worker makes every n-th."""

    store: Store
    order: Tensor
    batch_size: int
    views: Sequence[View]
    seed: int
    epoch: int

    def __iter__(self) -> Iterator[Crops | InputError]:
        worker = get_worker_info()
        batches = (
            self.order.split(self.batch_size)[worker.id :: worker.num_workers]
            if worker
            else self.order.split(self.batch_size)
        )
        read = self.store.reader(torch.cat(batches))
        try:
            for batch in batches:
                yield self._batch([index for index in batch.tolist() if index != PADDING], read)
        except InputError as error:
            yield error  # raised in a worker, its message would arrive inside a traceback

    def _batch(self, indices: list[int], read: Callable[[int], Picture | UnreadableImage]) -> Crops:
        crops: dict[int, list[Picture]] = {}
        unreadable = []

        def add(index: int) -> bool:
            if isinstance(photo := read(index), UnreadableImage):
                unreadable.append(photo)
                return False
            with seeded(self.seed, self.epoch, index):  # the same crops whichever worker or rank cuts them
                crops[index] = [_cut(photo, view) for view in self.views]
            return True

        good, stand_in, count = [index for index in indices if add(index)], None, len(self.store)
        if not good:
            start = max(indices, default=-1) + 1
            stand_in = next((index % count for index in range(start, start + count) if add(index % count)), None)
            if stand_in is None:
                raise InputError(f"No image can be read any more. One is {unreadable[0].name}: {unreadable[0].reason}.")
        views = [to_tensor(view) for view in zip(*crops.values(), strict=True)]
        return Crops(views, torch.tensor(good, dtype=torch.long), unreadable, stand_in)


def _cut(photo: Picture, view: View) -> Picture:
    assert view.size is not None
    if view.crop_scale is None:
        top, left, height, width = center_box(photo[0].height, photo[0].width, view.size)
    else:
        box = random_boxes(1, photo[0].height, photo[0].width, view.crop_scale, view.crop_ratio)
        top, left, height, width = box[0].int().tolist()
    size, resampling = (view.size, view.size), Image.Resampling[view.interpolation.upper()]
    return [plane.crop((left, top, left + width, top + height)).resize(size, resampling) for plane in photo]
