"""A first look at a split's images, before any work is spent on them."""

from dataclasses import replace

import torch
from torch import Tensor

from ssl_framework.augment.spatial import to_float
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.splits import MIN_COUNT, Skipped, Split
from ssl_framework.data.stores import MAX_SMALL_SIDE, Array
from ssl_framework.errors import InputError

MAX_CACHED_BYTES = 2 * 1024**3


def looked_over(splits: dict[str, Split]) -> dict[str, Split]:
    """Check that each split has a readable image, and give all splits one shared list of skipped images."""
    skipped = Skipped(total=sum(map(len, splits.values())))
    return {name: _checked(replace(split, skipped=skipped)) for name, split in splits.items()}


def _checked(split: Split) -> Split:
    """Refuse a split if no image in a sample of it can be read."""
    if isinstance(split.images, Tensor):
        return split
    errors = []
    for image in split.sample(MIN_COUNT).store.read_all("Reading"):
        if not isinstance(image, UnreadableImage):
            return split
        errors.append(image)
    raise InputError(f"None of {len(errors)} images tried can be read. One is {errors[0].name}: {errors[0].reason}.")


def has_pixels(images: Split) -> bool:
    """Whether a sample's images can be read. Those that a features file names may be elsewhere, or may be no files."""
    sample = images.sample(MIN_COUNT).store
    pictures = map(sample.reader(torch.arange(len(sample))), range(len(sample)))
    return not all(isinstance(picture, UnreadableImage) for picture in pictures)


def in_memory(split: Split) -> Split:
    """The readable images as one tensor, if they are small and of one size. Otherwise the split as it is."""
    store = split.images
    if isinstance(store, Tensor | Array) or split.is_streamed:
        return split
    images = None
    kept: list[int] = []
    for position, image in enumerate(store.read_all("Reading")):
        if isinstance(image, UnreadableImage):
            split.skipped.add([image])
            continue
        if max(image.shape[1:]) > MAX_SMALL_SIDE or image.nbytes * len(store) > MAX_CACHED_BYTES:
            return split
        images = image.new_empty(len(store), *image.shape) if images is None else images
        if image.shape != images.shape[1:]:
            return split
        if image.dtype != images.dtype:  # one deep image makes all of them floats
            image, images = to_float(image), to_float(images)
        images[len(kept)] = image
        kept.append(position)
    assert images is not None  # `looked_over` has found a readable image
    readable = split.subset(torch.tensor(kept))
    return replace(readable, images=images[: len(kept)], origin=readable.store)
