"""Batches whose order is a function of the seed and the epoch."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ssl_framework.augment import View
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data.jpegs import cut_on
from ssl_framework.data.photos import Crops, PhotoCrops, side_needed
from ssl_framework.data.preloading import LARGEST_SIDE, Preloaded, copied_ahead
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import LANES, WINDOW, Array, Store, Stream
from ssl_framework.data.workers import Workers, default_workers
from ssl_framework.distributed import own_rows, world_size
from ssl_framework.seeding import seeded_permutation
from ssl_framework.types import PADDING, UNLABELLED, USUAL_FRAMING, Batch, Framing


class Resumable:
    """Lightning resumes within an epoch only if a loader has these methods. Ours ask the trainer where to resume."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass(eq=False, repr=False)
class Loader(Resumable):
    """This rank's batches of a split. All ranks get the same number of batches, with the same sizes.

    Attributes:
        batch_size: Images on each rank.
        image_size: The side of the unaugmented images cut from photos, outside training.
        views: The views for which workers cut crops from photos.
        training: Drop the last short batch. Otherwise every image comes once, and the last batch is evened out
            across ranks with repeats marked `PADDING`.
        shuffle: Whether the order is drawn from the seed and the epoch.
        position: Returns the epoch and the number of its batches already done. It is called at the first batch.
        framing: How images are cut from photos.
        workers: Processes to share with other loaders. Otherwise each pass starts `num_workers` of its own.
        jpeg_device: Where to decode JPEGs for training, in place of the workers.
        preload_to: The device that keeps all images for training, or if they don't fit, gets each batch early.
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
    framing: Framing = USUAL_FRAMING
    workers: Workers | None = None
    jpeg_device: torch.device | None = None
    preload_to: torch.device | None = None

    @property
    def dataset(self) -> Split:
        """`split`, under the name that Lightning's batch-size finder looks for."""
        return self.split

    def __len__(self) -> int:
        batches = len(self.split) / (self.batch_size * world_size())
        return math.floor(batches) if self.training else math.ceil(batches)

    def __iter__(self) -> Iterator[Batch]:
        epoch, done = self.position()
        if not len(order := self._order(epoch)[done * self.batch_size :]):
            return
        if self._preloaded:
            yield from self._preloaded.batches(order, self.batch_size)
        elif (small := self._small_images) is not None:
            yield from (self._batch(indices, small[indices], ()) for indices in order.split(self.batch_size))
        else:
            yield from self._photo_batches(self.split.store, order, epoch)

    @property
    def _small_images(self) -> Tensor | Array | None:
        images = self.split.images
        return images if isinstance(images, Tensor) or (isinstance(images, Array) and images.is_small) else None

    @cached_property
    def _preloaded(self) -> Preloaded | None:
        if self.preload_to is None:
            return None
        if self._small_images is not None:
            return Preloaded.of_small_images(self.split, self.preload_to)
        # The crops of a whole image follow its proportions, so they stay the same when it is stretched to a square.
        side, is_whole = side_needed(self.views, self.framing), self.framing.whole and self.framing.crop_share == 1
        if not (is_whole and side and side <= LARGEST_SIDE) or self.split.is_streamed:
            needs = f"files, whole_image, and crops for which {LARGEST_SIDE} px are enough"
            announce(f"The photos are decoded in every epoch. Preloading them needs {needs}.")
            return None
        view = View(size=side, crop_scale=None, interpolation=self.framing.interpolation)
        rows, framing = torch.arange(len(self.split)), self.framing._replace(oblong=None)
        job = PhotoCrops(self.split.store, rows, self.batch_size, [view], self.seed, 0, framing)
        return Preloaded.of_photos(self.split, self._cut(job), self.preload_to)

    def _cut(self, job: PhotoCrops) -> Iterator[Crops]:
        if self.workers is not None and self.workers.can_read(job.store):
            return self.workers.run(job)
        batches = math.ceil(len(job.order) / self.batch_size)
        count = min(self.num_workers, batches) if batches > 1 else 0  # a worker can't speed up a single batch
        return Workers([job.store], count, self.pin_memory).run(job)

    def _order(self, epoch: int) -> Tensor:
        """This rank's indices for the whole epoch."""
        count, ranks, images = len(self.split), world_size(), self.split.images
        if not self.shuffle:
            order = torch.arange(count)
        elif isinstance(images, Stream):
            order = shuffled_shards(images.shard_of(images.rows), self.seed, epoch)
        else:
            order = seeded_permutation(count, self.seed, epoch)
        order = torch.cat([order, torch.full((-count % ranks,), PADDING)])  # as an index, PADDING is the last image
        order = order[: len(self) * self.batch_size * ranks]
        if isinstance(images, Stream):
            return interleaved(own_rows(order), self.batch_size, (self.seed, epoch) if self.shuffle else None)
        return torch.cat([own_rows(batch) for batch in order.split(self.batch_size * ranks)])

    def _batch(self, indices: Tensor, images: Tensor | None, crops: Sequence[Tensor]) -> Batch:
        labels = self.split.labels[indices].masked_fill(indices == PADDING, UNLABELLED)
        batch = Batch(images, labels, indices, crops)
        if not self.pin_memory:
            return batch
        # Pin every tensor: any copy from unpinned memory, however small, waits for the GPU to finish its last step.
        batch = tree_map_only(Tensor, lambda x: x.pin_memory() if x.is_cpu else x, batch)
        return batch if self.preload_to is None else copied_ahead(batch, self.preload_to)

    def _photo_batches(self, store: Store, order: Tensor, epoch: int) -> Iterator[Batch]:
        self.split.skipped.share()
        plan = order.split(self.batch_size)
        centre = View(size=self.image_size, crop_scale=None, interpolation=self.framing.interpolation)
        whole = [] if self.training and self.views else [centre]
        device = None if whole or any(view.crop_scale is None for view in self.views) else self.jpeg_device
        views = [*whole, *self.views]
        job = PhotoCrops(store, order, self.batch_size, views, self.seed, epoch, self.framing, device is not None)
        for planned, crops in zip(plan, self._cut(job), strict=True):
            crops = crops if device is None else cut_on(device, crops, views, self.framing)
            self.split.skipped.add(crops.unreadable)
            indices, cut = self._filled(crops, len(planned))
            yield self._batch(indices, cut[0], cut[1:]) if whole else self._batch(indices, None, cut)

    def _filled(self, crops: Crops, planned: int) -> tuple[Tensor, Sequence[Tensor]]:
        """Drop a batch's unreadable images. If the batch must keep its size, fill it with repeats of the others."""
        good = len(crops.indices)
        size = planned if world_size() > 1 else min(planned, max(good, 2 if self.training else 1))
        if good == size:
            return crops.indices, crops.views
        repeats = torch.arange(size) % max(good, 1)
        if self.training:
            indices = crops.indices[repeats] if crops.stand_in is None else torch.full((size,), crops.stand_in)
        else:
            indices = torch.cat([crops.indices, torch.full((size - good,), PADDING)])
        return indices, [view[repeats] for view in crops.views]


def loader_for(encoder: Backbone, split: Split, **options: Any) -> Loader:
    """Batches with the encoder's image size and framing."""
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if world_size() > 1 else 1  # under torchrun
    options = {"num_workers": default_workers(neighbours), "framing": encoder.framing, **options}
    return Loader(split, batch_size_for(encoder), encoder.image_size, **options)


def batch_size_for(encoder: Backbone) -> int:
    """A CPU is fastest on batches that fit its cache."""
    return 256 if encoder.mean.is_cuda else max(4, min(128, 2**18 // math.prod(encoder.shape)))


def shuffled_shards(shard_of: Tensor, *position: int) -> Tensor:
    """Order the positions shard by shard, with the shards in a random order."""
    turns = seeded_permutation(int(shard_of.max()) + 1, *position)
    return turns[shard_of].argsort(stable=True)


def interleaved(stretch: Tensor, batch_size: int, shuffle_by: tuple[int, ...] | None) -> Tensor:
    """Cut one rank's `stretch` of the stream into `LANES` contiguous runs, and take a batch from each run in turn.

    If the number of workers divides `LANES`, each worker then reads whole runs, and the order doesn't depend on that
    number. With the seed `shuffle_by`, each run is shuffled within windows of `WINDOW` rows.
    """
    whole = len(stretch) // batch_size
    batches = stretch[: whole * batch_size].view(whole, batch_size)
    order = stretch.clone()
    for lane, run in enumerate(batches.tensor_split(LANES)):
        flat = run.flatten()
        if shuffle_by is not None:
            noise = seeded_permutation(len(flat), *shuffle_by, lane)
            flat = flat[noise[(noise // WINDOW).argsort(stable=True)]]
        order[: whole * batch_size].view(whole, batch_size)[lane::LANES] = flat.view_as(run)
    return order
