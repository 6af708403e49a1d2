"""The patch features of images, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ssl_framework.augment.spatial import to_float
from ssl_framework.backbones import Backbone
from ssl_framework.backbones.patch_maps import shaped_for, step_of
from ssl_framework.console import progress
from ssl_framework.data import Split, Splits
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.loader import loader_for
from ssl_framework.data.pixels import Picture, center_crop, to_tensor
from ssl_framework.errors import InputError
from ssl_framework.evaluation.features import encoded_batches, require_finite
from ssl_framework.types import Batch

KEPT_BYTES = 1.1e9
_LARGEST_HALF = 6e4

Loading = Callable[[Backbone, Split], Iterable[Batch]]


class Patches:
    """What a `patches/` network makes of some readable `images`.

    An image is encoded when it is first needed. Its features are kept while there is room, or else computed again.

    Attributes:
        shape: The (C, rows, columns) of the features of an image of the usual shape.
        capacity: The number of images whose features are kept.
    """

    def __init__(self, network: Backbone, images: Split, device: torch.device, loading: Loading = loader_for) -> None:
        self.network, self.device, self._loading = network, device, loading
        self.images = images.from_files()
        rows, columns, width = network.patch_shape()
        self.shape, self.capacity = (width, rows, columns), max(2, int(KEPT_BYTES / (2 * width * rows * columns)))
        self._kept: dict[int, Tensor] = {}

    def grids(self, rows: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Each of the `rows` with its features in half precision, in any order."""
        networks, missing = dict[tuple[int, int], Backbone](), defaultdict[tuple[int, int], list[int]](list)
        for row in sorted(row for row in rows if row not in self._kept):
            network = shaped_for(self.network, own_shape(self.picture(row))) if step_of(self.network) else self.network
            networks[network.shape] = network
            missing[network.shape].append(row)
        yield from [(row, self._kept[row]) for row in rows if row in self._kept]
        for shape, some in missing.items():
            yield from self._encoded(some, networks[shape].to(self.device))

    def _encoded(self, rows: Sequence[int], network: Backbone) -> Iterator[tuple[int, Tensor]]:
        (width, cells, _), unread = self.shape, set(rows)
        batches = self._loading(network, self.images.subset(torch.tensor(rows)))
        for features, places in encoded_batches(network, batches, patches=True):
            require_finite("The encoder", features)
            grids = features.values[:, width:].unflatten(
                1, (cells * network.shape[0] // self.network.shape[0], -1, width)
            )
            for place, grid in zip(places.tolist(), grids, strict=True):
                each = grid.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().permute(2, 0, 1)
                if len(self._kept) < self.capacity:
                    self._kept[rows[place]] = each
                unread.remove(rows[place])
                yield rows[place], each
        if unread:
            raise InputError(f"{self.name(min(unread))} can't be read any more. Restore or remove it.")

    def forget(self) -> None:
        """Free the memory and the device."""
        self._kept.clear()
        self.network.cpu()

    def pooled(self, first: int | None = None) -> Tensor:
        """(N, C) means of all images or of the `first` few, by which to find those that belong together."""
        means = torch.empty(len(self.images.labels[:first]), self.shape[0])
        for row, grid in self.grids(range(len(means))):
            means[row] = grid.float().mean((1, 2))
        return means

    def name(self, row: int) -> str:
        return self.images.store.name(row)

    def picture(self, row: int) -> Picture:
        if isinstance(picture := self.images.store.reader(torch.tensor([row]))(row), UnreadableImage):
            raise picture
        return picture


def as_input(picture: Picture, network: Backbone) -> Tensor:
    """The (1, C, H, W) floats that `network` takes, on its device."""
    network = shaped_for(network, own_shape(picture))
    resized = to_tensor(center_crop(picture, network.image_size, network.framing))
    return to_float(resized).clamp(0, 1).to(network.mean.device)


def own_shape(picture: Picture) -> tuple[int, int]:
    return picture[0].height, picture[0].width


def shapes_of(images: Split) -> dict[int, tuple[int, int]]:
    """The height and width of each image that can be read, by its position. The others are reported."""
    read, shapes = images.store.reader(torch.arange(len(images))), {}
    for position in progress(range(len(images)), "Reading"):
        if isinstance(picture := read(position), UnreadableImage):
            images.skipped.add([picture])
        else:
            shapes[position] = own_shape(picture)
    return shapes


def with_sound_masks(splits: Splits) -> Splits:
    """The images that can be read. A bad mask is refused now, before any time is spent on encoding."""
    masks, sides = splits.targets and splits.targets.masks, []
    for side in (splits.train.from_files(), splits.val.from_files()):
        for position, shape in (shapes := shapes_of(side)).items():
            if masks and (name := side.store.name(position)) in masks:
                masks.read(name, shape)
        sides.append(side.subset(torch.tensor(list(shapes), dtype=torch.long)))
    return replace(splits, train=sides[0], val=sides[1])
