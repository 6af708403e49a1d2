"""What a loader's workers do: decode each photo once, and cut every view's crop from it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from ssl_framework.augment import View
from ssl_framework.augment.spatial import Box, random_box, resized_crop, to_float
from ssl_framework.data.files import ENCODED, UnreadableImage
from ssl_framework.data.pixels import Picture, center_crop, to_tensor
from ssl_framework.data.stores import Reader, Store
from ssl_framework.errors import InputError
from ssl_framework.seeding import derive_seed
from ssl_framework.types import PADDING, USUAL_FRAMING, Framing


@dataclass
class Uncut:
    """A JPEG that is left for the training device to decode, with a box for each view."""

    index: int
    name: str
    content: bytearray
    boxes: list[Box]


class Crops(NamedTuple):
    """One (B, C, S, S) tensor per view, of the readable photos `indices`. The `uncut` photos are in neither.

    If no image of the batch is readable, the crops come from the next readable image. `stand_in` is its index.
    """

    views: list[Tensor]
    indices: Tensor
    unreadable: list[UnreadableImage]
    stand_in: int | None
    uncut: Sequence[Uncut] = ()


@dataclass
class PhotoCrops:
    """Yields the crops for the batches of `order`. Each of n workers makes every n-th batch."""

    store: Store
    order: Tensor
    batch_size: int
    views: Sequence[View]
    seed: int
    epoch: int
    framing: Framing = USUAL_FRAMING
    keeps_jpegs: bool = False

    def without_images(self) -> Callable[[Store, Tensor], "PhotoCrops"]:
        settings = {name: value for name, value in vars(self).items() if name not in ("store", "order")}
        return partial(PhotoCrops, **settings)

    def __iter__(self) -> Iterator[Crops]:
        worker = get_worker_info()
        batches = self.order.split(self.batch_size)
        if worker:
            batches = batches[worker.id :: worker.num_workers]
        read = self.store.shrinkable_to(side_needed(self.views, self.framing), self.keeps_jpegs).reader(
            torch.cat(batches)
        )
        for batch in batches:
            yield self._batch([index for index in batch.tolist() if index != PADDING], read)

    def _batch(self, indices: list[int], read: Reader) -> Crops:
        views, cut, unreadable, uncut = _Batches(max(1, len(indices))), [], [], []

        def add(index: int) -> bool:
            if isinstance(photo := read(index), UnreadableImage):
                unreadable.append(photo)
                return False
            draws = Random(derive_seed(self.seed, self.epoch, index))  # the same whichever worker or rank cuts them
            if content := photo[0].info.get(ENCODED):
                boxes = [_box(view, photo[0].size, draws, self.framing) for view in self.views]
                uncut.append(Uncut(index, self.store.name(index), content, boxes))
            else:
                views.add(list(_cut(photo, self.views, draws, self.framing)))
                cut.append(index)
            return True

        good, stand_in, count = [index for index in indices if add(index)], None, len(self.store)
        if not good:
            start = max(indices, default=-1) + 1
            stand_in = next((index % count for index in range(start, start + count) if add(index % count)), None)
            if stand_in is None:
                raise InputError(f"No image can be read any more. One is {unreadable[0].name}: {unreadable[0].reason}.")
        return Crops(views.filled(), torch.tensor(cut if good else [], dtype=torch.long), unreadable, stand_in, uncut)


class _Batches:
    """A batch for each view, filled while the crops are in the cache. It is uint8 unless an image is deeper."""

    def __init__(self, size: int) -> None:
        self.size, self.count = size, 0
        self.views: list[Tensor] = []

    def add(self, crops: Sequence[Tensor]) -> None:
        self.views = self.views or [crop.new_empty(self.size, *crop.shape[1:]) for crop in crops]
        if crops[0].dtype != self.views[0].dtype:
            self.views, crops = list(map(to_float, self.views)), list(map(to_float, crops))
        for view, crop in zip(self.views, crops, strict=True):
            view[self.count] = crop[0].clamp(0, 1) if crop.is_floating_point() else crop[0]  # bicubic overshoots
        self.count += 1

    def filled(self) -> list[Tensor]:
        return [view[: self.count] for view in self.views]


def side_needed(views: Sequence[View], framing: Framing) -> int | None:
    """The smallest photo side at which no crop is enlarged. None, for a centre crop, asks for full resolution."""
    sides = []
    for view in views:
        if view.crop_scale is None or view.size is None:
            return None
        narrowest = min(1, view.crop_ratio[0], 1 / view.crop_ratio[1])
        sides.append(max(framing.shape(view.size)) / math.sqrt(view.crop_scale[0] * narrowest))
    return math.ceil(max(sides))


def _cut(photo: Picture, views: Sequence[View], draws: Random, framing: Framing) -> Iterator[Tensor]:
    """A (1, C, S, S) crop for each view."""
    pixels = None
    for view in views:
        assert view.size is not None
        if view.crop_scale is None:
            yield to_tensor(center_crop(photo, view.size, framing._replace(interpolation=view.interpolation)))
        else:  # resize with torch, which is several times faster than Pillow
            pixels = to_tensor(photo) if pixels is None else pixels
            box = _box(view, photo[0].size, draws, framing)
            yield resized_crop(pixels, box, framing.shape(view.size), view.interpolation)


def _box(view: View, size: tuple[int, int], draws: Random, framing: Framing) -> Box:
    assert view.crop_scale is not None
    assert view.size is not None
    width, height = size
    return random_box(draws, height, width, view.crop_scale, framing.ratios(view.crop_ratio, height, width, view.size))
