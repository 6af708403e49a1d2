"""Recognises images: whether a split is the one seen before, and which of its images are exact copies of others."""

import hashlib
import os
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.stores import Array, Store

_DECODED = 32


def fingerprint(images: Tensor | Store) -> str:
    """A digest that changes when the images, their order or their decoding do.

    It covers all pixels of an array, and the name, size and time of each file. Of shards and datasets, it covers the
    names and the first few images.
    """
    digest = hashlib.sha256()
    for part in _parts(Array.of(images) if isinstance(images, Tensor) else images):
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
    return digest.hexdigest()


def _parts(store: Store) -> Iterator[object]:
    yield store.decoding
    if isinstance(store, Array):
        pixels = store.load()
        yield pixels.shape[1:], pixels.dtype
        yield from (pixels[row].tobytes() for row in progress(store.rows.tolist(), "Checking the images"))
        return
    for position in progress(range(len(store)), "Checking the images"):
        yield (name := store.name(position)), (status := _status(name)) and (status.st_size, status.st_mtime_ns)
    first = torch.arange(min(_DECODED, len(store)))
    for picture in map(store.reader(first), first.tolist()):
        yield from () if isinstance(picture, UnreadableImage) else (plane.tobytes() for plane in picture)


def are_copies(images: Tensor | Store, others: Tensor | Store) -> Tensor:
    """Which `images` are among the `others`. Files are compared with files, and arrays with arrays."""
    ours, theirs = (Array.of(each) if isinstance(each, Tensor) else each for each in (images, others))
    our_sizes, their_sizes = ([_size(store, n) for n in range(len(store))] for store in (ours, theirs))
    shared = set(our_sizes) & set(their_sizes) - {None}  # only these are worth reading
    known = {_content(theirs, n) for n, size in enumerate(their_sizes) if size in shared} - {None}
    sizes = progress(our_sizes, "Looking for copies")
    return torch.tensor(
        [size in shared and _content(ours, n) in known for n, size in enumerate(sizes)], dtype=torch.bool
    )


def _status(name: str) -> os.stat_result | None:
    with suppress(OSError, ValueError):
        return Path(name).stat()
    return None


def _size(store: Store, position: int) -> Hashable:
    if isinstance(store, Array):
        return "array"
    return status.st_size if (status := _status(store.name(position))) else None


def _content(store: Store, position: int) -> bytes | None:
    with suppress(OSError):  # an unreadable file is reported when it is needed
        if isinstance(store, Array):
            return hashlib.sha256(store.decode(int(store.rows[position])).tobytes()).digest()
        return hashlib.sha256(Path(store.name(position)).read_bytes()).digest()
    return None
