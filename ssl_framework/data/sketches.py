"""Small versions of whole images, by which copies and repeated shots are found without an encoder."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce
from itertools import groupby
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.console import progress
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.identity import are_files, consists_of
from ssl_framework.data.pixels import Picture
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Array, Files, Joined, Store
from ssl_framework.data.workers import can_fork, forked_map
from ssl_framework.threads import cores, one_thread

SIDE, DECODED_SIDE = 16, 256
_LUMA = 0.299, 0.587, 0.114
LUMA = torch.tensor(_LUMA)
_RANGE_FROM, _CHUNK, _AT_ONCE = 20, 4096, 64
_FOR_A_PROCESS, _MOST_PROCESSES = 1000, 8  # with fewer images, starting it takes longer than it saves
_SMALL = 2**16  # numbers in an image
_COLUMNS = ("pixels", "finer", "sides", "digests", "blank")
_BLANK = 2  # the range of each channel of an image that shows nothing, in grey levels

Pictures = Callable[[int], Picture | None]
"""From a row to its picture in shades from 0 to 255, or to None if it can't be read."""


@dataclass(frozen=True)
class Sketches:
    """Small versions of whole images.

    Attributes:
        pixels: (N, 3, SIDE, SIDE) float16 from 0 to 255.
        finer: (N, 2 * SIDE, 2 * SIDE) uint8 in grey, so that half of an image has the detail of a sketch.
        sides: Each image's shorter side as it was decoded, or 0 if it can't be read.
        digests: A number that is equal for images of equal pixels.
        blank: Which images are one flat colour at full size.
        store: The images.
        shades: The values that count as black and white in images of more than 8 bits.
    """

    pixels: Tensor
    finer: Tensor
    sides: Tensor
    digests: Tensor
    blank: Tensor
    store: Store
    shades: tuple[float, float]

    @classmethod
    def of(cls, splits: Sequence[Split]) -> "Sketches":
        store, shades = reduce(_joined, (split.store for split in splits)), _deep_range(splits[0])
        read = _reader(store.shrinkable_to(DECODED_SIDE), torch.arange(len(store)), shades)
        columns = _empty_columns(len(store))
        # Decoders change the warning filters, and threads would restore them in the wrong order.
        with warnings.catch_warnings(action="ignore"), one_thread():
            for some, chunk in _in_chunks(read, store):
                for column, values in zip(columns, chunk, strict=True):
                    column[some.start : some.stop] = values
        pixels, finer, sides, digests, blank = map(torch.from_numpy, columns)
        # A large JPEG was decoded at a fraction of its size, which hides a fine pattern.
        doubtful = (blank & (sides >= DECODED_SIDE)).nonzero()[:, 0]
        read = _reader(store.shrinkable_to(None), doubtful, shades)
        for row in doubtful.tolist():
            blank[row] = (picture := read(row)) is not None and bool(_is_flat(bands_of(picture)))
        return cls(pixels, finer, sides, digests, blank, store, shades)

    def subset(self, rows: Tensor) -> "Sketches":
        columns: dict[str, Any] = {name: getattr(self, name)[rows] for name in _COLUMNS}
        return replace(self, store=self.store.subset(rows), **columns)

    def at_full_size(self, rows: Tensor) -> Pictures:
        """Decodes any of `rows` again."""
        return _reader(self.store.shrinkable_to(None), rows, self.shades)

    def grey(self, rows: Tensor | slice) -> Tensor:
        return grey_of(self.pixels[rows].float())

    def outlines(self) -> Tensor:
        """For each, 80 numbers that no turn or flip changes: the sorted values at each set of places that they swap."""
        rows, columns = torch.triu_indices(SIDE // 4, SIDE // 4)
        chunks = (F.avg_pool2d(grey_of(chunk.float()), 2) for chunk in self.pixels.split(_CHUNK))
        return torch.cat([orientations(grey)[..., rows, columns].sort(1).values.flatten(1) for grey in chunks])

    @cached_property
    def is_grey(self) -> Tensor:
        return torch.cat([chunk.float().diff(dim=1).abs().mean((1, 2, 3)) < 1 for chunk in self.pixels.split(_CHUNK)])


def bands_of(picture: Picture) -> np.ndarray:
    """(C, H, W) floats, since rounding a shrunk image to 8 bits would add as much as compression does."""
    return _as_bands([np.asarray(plane) for plane in picture])


def _as_bands(planes: Sequence[np.ndarray]) -> np.ndarray:
    return np.dstack(planes).transpose(2, 0, 1).astype(np.float32, "C")


def grey_of(bands: Tensor) -> Tensor:
    """(..., C, H, W) to (..., H, W)."""
    if bands.shape[-3] != 3:
        return bands.mean(-3)
    red, green, blue = bands.unbind(-3)
    return (red * _LUMA[0]).add_(green, alpha=_LUMA[1]).add_(blue, alpha=_LUMA[2])


def orientations(grey: Tensor) -> Tensor:
    """(..., 8, H, W): the images turned and flipped in every way."""
    return torch.stack([side.rot90(turns, (-2, -1)) for side in (grey, grey.mT) for turns in range(4)], -3)


def slope_of(grey: Tensor) -> Tensor:
    """The root mean square of the step between neighbouring pixels."""
    return (grey.diff(dim=-1).square().mean((-2, -1)) + grey.diff(dim=-2).square().mean((-2, -1))).sqrt()


def shrinking(spans: Tensor, length: int, side: int) -> Tensor:
    """The (..., side, length) weights of a triangular filter, which shrinks the (..., 2) spans of [0, 1] to `side`."""
    start, end = (spans * length)[..., None, None].unbind(-3)
    step, edges = (end - start) / side, torch.arange(length, device=spans.device)
    offsets = edges + 0.5 - start - (torch.arange(side, device=spans.device)[:, None] + 0.5) * step
    inside = (end - edges).clamp(0, 1) - (start - edges).clamp(0, 1)
    weights = (1 - offsets.abs() / step.clamp(min=1)).clamp(min=0) * inside
    return weights / weights.sum(-1, keepdim=True)


def _empty_columns(count: int) -> list[np.ndarray]:
    """The `_COLUMNS` of images that can't be read."""
    pixels, finer = np.zeros((count, 3, SIDE, SIDE), np.float16), np.zeros((count, 2 * SIDE, 2 * SIDE), np.uint8)
    return [pixels, finer, np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(count, bool)]


def _in_chunks(read: Pictures, store: Store) -> Iterator[tuple[range, list[np.ndarray]]]:
    """All rows with their `_COLUMNS`, side by side if the store allows it."""
    sketch, rows = partial(_sketched, read), range(len(store))
    yield rows[:1], (first := sketch(rows[:1]))
    # Threads pay only if decoding takes most of the time. The rest holds Python's lock.
    threads = cores() if are_files(store) and first[_COLUMNS.index("sides")][0] >= DECODED_SIDE else 1
    processes, size = min(cores(), _MOST_PROCESSES, len(rows) // _FOR_A_PROCESS), max(1, _AT_ONCE // threads)
    chunks = [rows[start : start + size] for start in rows[1::size]]
    pool = ThreadPoolExecutor(threads)
    try:
        if threads == 1 and processes > 1 and consists_of(store, Files, Array) and can_fork():
            sketched = forked_map(sketch, chunks, processes)
        else:
            sketched = pool.map(sketch, chunks) if threads > 1 else map(sketch, chunks)
        yield from zip(progress(chunks, "Looking for copies"), sketched, strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def _sketched(read: Pictures, rows: range) -> list[np.ndarray]:
    """The `_COLUMNS` of some rows. Neighbours of one small size are shrunk together."""
    columns = pixels, finer, sides, digests, blank = _empty_columns(len(rows))

    def readable() -> Iterator[tuple[int, np.ndarray]]:
        for place, row in enumerate(rows):
            if picture := read(row):
                planes = [np.asarray(plane) for plane in picture]
                digest = hashlib.sha1(b"".join(plane.tobytes() for plane in planes), usedforsecurity=False)
                sides[place], digests[place] = min(picture[0].size), int.from_bytes(digest.digest()[:7])
                yield place, _as_bands(planes)

    for _, alike in groupby(readable(), lambda each: each[1].shape if each[1].size <= _SMALL else each[0]):
        places, images = zip(*alike, strict=True)
        batch, at = torch.from_numpy(np.stack(images) if len(images) > 1 else images[0][None]), list(places)
        small = _shrunk(batch, SIDE).clamp(-1e4, 1e4)
        pixels[at] = (small if small.shape[1] == 3 else small.mean(1, keepdim=True)).half().numpy()
        finer[at] = grey_of(_shrunk(batch, 2 * SIDE)).round().clamp(0, 255).byte().numpy()
        blank[at] = [
            is_flat and _is_flat(bands) for is_flat, bands in zip(_is_flat(small.numpy()), images, strict=True)
        ]
    return columns


def _joined(first: Store, second: Store) -> Store:
    return Joined(first=first, second=second, rows=torch.arange(len(first) + len(second)))


def _reader(store: Store, rows: Tensor, shades: tuple[float, float]) -> Pictures:
    read, (black, white) = store.reader(rows), shades

    def picture_of(row: int) -> Picture | None:
        if isinstance(picture := read(row), UnreadableImage):
            return None
        if picture[0].mode != "F":
            return picture
        return [Image.fromarray(band) for band in (bands_of(picture) - black) * np.float32(255 / (white - black))]

    return picture_of


def _deep_range(split: Split) -> tuple[float, float]:
    """The shades that a sample's deep images use. Ten bits in a 16-bit file would otherwise look blank."""
    sample = split.sample(_RANGE_FROM).store
    pictures = map(sample.reader(torch.arange(len(sample))), range(len(sample)))
    deep = (p for p in pictures if not isinstance(p, UnreadableImage) and p[0].mode == "F")
    ends = np.array([plane.getextrema() for picture in deep for plane in picture] or [(0, 1)])
    return (float(ends.min()), float(ends.max())) if ends.min() < ends.max() else (0, 1)


def _is_flat(bands: np.ndarray) -> np.ndarray:
    """For each (C, H, W) image."""
    return np.ptp(bands, (-2, -1)).max(-1) <= _BLANK


def _shrunk(bands: Tensor, side: int) -> Tensor:
    return _whole(bands.shape[-2], side) @ (bands @ _whole(bands.shape[-1], side).T)


@lru_cache(1024)
def _whole(length: int, side: int) -> Tensor:
    return shrinking(torch.tensor([0.0, 1.0]), length, side)
