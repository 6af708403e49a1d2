"""Has the training images on the device before a step asks for them."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ssl_framework.augment.spatial import to_float
from ssl_framework.console import announce, progress
from ssl_framework.data.inspection import MAX_CACHED_BYTES
from ssl_framework.data.photos import Crops
from ssl_framework.data.splits import Split
from ssl_framework.types import Batch

LARGEST_SIDE = 512
"""Beyond this, cutting views from whole images would cost more than the step."""

_GPU_SHARE = 0.25


class Preloaded(NamedTuple):
    """A split on the device. `stand_ins` has each image's own index, or for an unreadable one that of another."""

    images: Tensor
    labels: Tensor
    stand_ins: Tensor

    @classmethod
    def of_small_images(cls, split: Split, device: torch.device) -> "Preloaded | None":
        rows, images = torch.arange(len(split)), split.images
        if not _fits(len(split) * images[rows[:1]].nbytes, device):  # type: ignore[index]
            return None
        whole = images if isinstance(images, Tensor) else images[rows]  # type: ignore[index]
        return cls(whole.to(device), split.labels.to(device), rows.to(device))

    @classmethod
    def of_photos(cls, split: Split, batches: Iterator[Crops], device: torch.device) -> "Preloaded | None":
        """The `batches` have one view of each photo."""
        images, is_read = None, torch.zeros(len(split), dtype=torch.bool)
        for crops in progress(batches, "Decoding the images once"):
            split.skipped.add(crops.unreadable)
            pixels = crops.views[0][: len(crops.indices)].to(device)
            if images is None or images.element_size() < pixels.element_size():  # one deep image makes all floats
                if not _fits(len(split) * crops.views[0][0].nbytes, device):
                    return None
                images = pixels.new_zeros(len(split), *pixels.shape[1:]) if images is None else to_float(images)
            images[crops.indices.to(device)] = to_float(pixels) if images.is_floating_point() else pixels
            is_read[crops.indices] = True
        assert images is not None
        stand_ins = is_read.nonzero()[:, 0][(is_read.cumsum(0) - 1).clamp(min=0)]
        return cls(images, split.labels.to(device), stand_ins.to(device))

    def batches(self, order: Tensor, size: int) -> Iterator[Batch]:
        for indices in self.stand_ins[order.to(self.images.device)].split(size):
            yield Batch(self.images[indices], self.labels[indices], indices)


def _fits(size: int, device: torch.device) -> bool:
    on_a_gpu = device.type == "cuda"
    room = _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory if on_a_gpu else MAX_CACHED_BYTES
    if size > room:
        announce(f"The images aren't preloaded: they take {size / 1e9:,.1f} GB, and the limit is {room / 1e9:,.1f}.")
    return size <= room


def copied_ahead(batch: Batch, device: torch.device) -> Batch:
    """Copy a pinned batch on a stream of its own, while the GPU still works on the last step."""
    main = torch.cuda.current_stream(device)
    with torch.cuda.stream(stream := _stream_of(device)):
        batch = tree_map_only(Tensor, lambda x: x.to(device, non_blocking=True), batch)
    main.wait_stream(stream)
    tree_map_only(Tensor, lambda x: x.record_stream(main), batch)
    return batch


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
