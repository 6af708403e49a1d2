"""What a loader's workers do: decode each photo once, and cut every view's crop from it."""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset, get_worker_info

from ssl_framework.augment import View
from ssl_framework.augment.spatial import center_box, random_box, resized_crop, to_float
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.pixels import Picture, to_tensor
from ssl_framework.data.stores import Store
from ssl_framework.errors import InputError
from ssl_framework.seeding import derive_seed
from ssl_framework.types import PADDING


class Crops(NamedTuple):
    """One (B, C, S, S) tensor per view, of the readable photos `indices`.

    If no image of the batch is readable, the crops come from the next readable image. `stand_in` is its index.
    """

    views: list[Tensor]
    indices: Tensor
    unreadable: list[UnreadableImage]
    stand_in: int | None


@dataclass
class Piped:
    """`Crops` with arrays in place of tensors, which reach the main process without shared memory."""

    arrays: Crops

    @classmethod
    def of(cls, crops: Crops) -> "Piped":
        return cls(tree_map_only(Tensor, Tensor.numpy, crops))

    def crops(self) -> Crops:
        return tree_map_only(np.ndarray, torch.from_numpy, self.arrays)


@dataclass
class PhotoCrops(IterableDataset[Crops | Piped | InputError]):
    """Yields the crops for the batches of `order`. Each of n workers makes every n-th batch."""

    store: Store
    order: Tensor
    batch_size: int
    views: Sequence[View]
    seed: int
    epoch: int
    crop_share: float | None = None

    def __iter__(self) -> Iterator[Crops | Piped | InputError]:
        worker = get_worker_info()
        batches = self.order.split(self.batch_size)
        if worker:
            batches = batches[worker.id :: worker.num_workers]
        read = self.store.shrinkable_to(_side_needed(self.views)).reader(torch.cat(batches))
        has_room = True
        try:
            for batch in batches:
                crops = self._batch([index for index in batch.tolist() if index != PADDING], read)
                has_room = has_room and (worker is None or _share(crops))
                yield crops if has_room else Piped.of(crops)
        except InputError as error:
            yield error  # if a worker raised it, the message would arrive inside a traceback

    def _batch(self, indices: list[int], read: Callable[[int], Picture | UnreadableImage]) -> Crops:
        crops: dict[int, list[Tensor]] = {}
        unreadable = []

        def add(index: int) -> bool:
            if isinstance(photo := read(index), UnreadableImage):
                unreadable.append(photo)
                return False
            draws = Random(derive_seed(self.seed, self.epoch, index))  # the same whichever worker or rank cuts them
            crops[index] = list(_cut(photo, self.views, draws, self.crop_share))
            return True

        good, stand_in, count = [index for index in indices if add(index)], None, len(self.store)
        if not good:
            start = max(indices, default=-1) + 1
            stand_in = next((index % count for index in range(start, start + count) if add(index % count)), None)
            if stand_in is None:
                raise InputError(f"No image can be read any more. One is {unreadable[0].name}: {unreadable[0].reason}.")
        views = [_joined(view) for view in zip(*crops.values(), strict=True)]
        return Crops(views, torch.tensor(good, dtype=torch.long), unreadable, stand_in)


def _joined(crops: Sequence[Tensor]) -> Tensor:
    """A batch is uint8, unless one of its images is deeper."""
    if any(crop.is_floating_point() for crop in crops):
        return torch.cat(list(map(to_float, crops))).clamp_(0, 1)  # bicubic resizing overshoots
    return torch.cat(list(crops))


def _share(crops: Crops) -> bool:
    """Move the crops to shared memory, if they fit. The loader would do it in a thread, whose failure hangs the run."""
    try:
        tree_map_only(Tensor, Tensor.share_memory_, crops)
    except RuntimeError:
        return False
    return True


def _side_needed(views: Sequence[View]) -> int | None:
    """The smallest photo side at which no crop is enlarged. None, for a centre crop, asks for full resolution."""
    sides = []
    for view in views:
        if view.crop_scale is None or view.size is None:
            return None
        narrowest = min(1, view.crop_ratio[0], 1 / view.crop_ratio[1])
        sides.append(view.size / math.sqrt(view.crop_scale[0] * narrowest))
    return math.ceil(max(sides))


def _cut(photo: Picture, views: Sequence[View], draws: Random, crop_share: float | None) -> Iterator[Tensor]:
    """A (1, C, S, S) crop for each view."""
    pixels, (width, height) = None, photo[0].size
    for view in views:
        assert view.size is not None
        if view.crop_scale is None:  # resize with Pillow, to match an export's instructions
            top, left, h, w = center_box(height, width, view.size, crop_share)
            size, resampling = (view.size, view.size), Image.Resampling[view.interpolation.upper()]
            yield to_tensor([[plane.crop((left, top, left + w, top + h)).resize(size, resampling) for plane in photo]])
        else:  # resize with torch, which is several times faster
            if pixels is None:
                pixels = torch.from_numpy(np.dstack([np.asarray(plane) for plane in photo]))[None].permute(0, 3, 1, 2)
            box = random_box(draws, height, width, view.crop_scale, view.crop_ratio)
            yield resized_crop(pixels, box, view.size, view.interpolation).contiguous()


def leave_signals_to_the_parent(_: int = 0) -> None:
    """Make a worker ignore a scheduler's signals, so that the main process can finish its step and save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signals = {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        threading.Thread(target=_exit_when_the_parent_asks, args=[signals], daemon=True).start()


def _exit_when_the_parent_asks(signals: set[int]) -> None:
    while signal.sigwaitinfo(signals).si_pid != os.getppid():
        pass
    os._exit(0)
