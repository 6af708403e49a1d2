"""Recognises images: whether a split is the one seen before, and which of its images are exact copies of others."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from ssl_framework.console import announce, progress
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.stores import Array, Files, Joined, Store

MAX_DECODED = 50_000
_FILES_AT_ONCE, _READERS = 256, 8
NO_DIGEST = 0
_LOOKING, _RECOGNISING = "Looking for copies", "Recognising the images"


def fingerprint(images: Tensor | Store) -> str:
    """A digest that changes when the content of any image, their order or their decoding does."""
    store = Array.of(images) if isinstance(images, Tensor) else images
    return hashlib.sha256(repr(decodings(store)).encode() + content_digests(store).numpy().tobytes()).hexdigest()


def decodings(store: Store) -> list[Decoding]:
    """Each way in which the store's images are decoded."""
    if isinstance(store, Joined):
        return list(dict.fromkeys([*decodings(store.first), *decodings(store.second)]))
    return [store.decoding]


def content_digests(store: Store) -> Tensor:
    """A number for each image that depends on all of its stored content, and not on its name or on how it is decoded.

    It is `NO_DIGEST` for a file that is missing or empty.
    """
    return torch.tensor(list(each_content_digest(store)), dtype=torch.long, device="cpu")


def each_content_digest(store: Store) -> Iterator[int]:
    """The `content_digests`, for which the images are read only as they are asked for."""
    content = store.contents(torch.arange(len(store), device="cpu"))

    def digest(position: int) -> int:
        return digest_of(each) if (each := content(position)) else NO_DIGEST

    positions = iter(progress(range(len(store)), _RECOGNISING))
    if not are_files(store):
        yield from map(digest, positions)
    while some := list(islice(positions, _FILES_AT_ONCE)):
        with ThreadPoolExecutor(_READERS) as pool:  # a network disk is slow to answer, and quick to answer many
            digests = list(pool.map(digest, some))
        yield from digests


def digest_of(content: bytes | str) -> int:
    """A positive number of 63 bits."""
    content = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> 1 or 1


def are_copies(images: Tensor | Store, others: Tensor | Store) -> Tensor:
    """Which `images` are among the `others`. Sources of one kind are compared by their bytes, others by pixels."""
    if not (isinstance(images, Tensor) or isinstance(others, Tensor)) and are_files(images) and are_files(others):
        sizes, other_sizes = (list(map(_size, store.all_names())) for store in (images, others))
        shared = set(sizes) & set(other_sizes)  # only files of these sizes are worth reading
        ours, theirs = _file_digests(images, sizes, shared), _file_digests(others, other_sizes, shared)
    elif isinstance(images, Tensor) or (can_be_read_twice(images) and not getattr(others, "is_remote", False)):
        if isinstance(images, Store) and type(images) is type(others):  # which spares decoding them
            assert isinstance(others, Store)
            return torch.isin(digests := content_digests(images), content_digests(others)) & (digests != NO_DIGEST)
        ours, theirs = pixel_digests(images), pixel_digests(others)
    else:
        announce("Not looking for copies of the scored images in training, as that would read the whole source.")
        return torch.zeros(len(images), dtype=torch.bool)
    known = set(theirs) - {None}
    return torch.tensor([digest in known for digest in ours], dtype=torch.bool)


def can_be_read_twice(store: Store) -> bool:
    """Whether one more pass over the images is quick beside training on them."""
    return isinstance(store, Array) or (len(store) <= MAX_DECODED and not store.is_remote)


def pixel_digests(images: Tensor | Store) -> list[str | None]:
    """A digest of each image's pixels, or None if it can't be read."""
    pixels = images if isinstance(images, Tensor) else images.read_all(_LOOKING)
    return [hashlib.sha256(each.numpy().tobytes()).hexdigest() if isinstance(each, Tensor) else None for each in pixels]


def are_files(store: Store) -> bool:
    return consists_of(store, Files)


def consists_of(store: Store, *kinds: type[Store]) -> bool:
    if isinstance(store, Joined):
        parts = (store.first, store.rows < len(store.first)), (store.second, store.rows >= len(store.first))
        return all(consists_of(part, *kinds) for part, is_used in parts if is_used.any())
    return isinstance(store, kinds)


def _status(name: str) -> os.stat_result | None:
    with suppress(OSError, ValueError):
        return Path(name).stat()
    return None


def _size(name: str) -> int | None:
    return status.st_size if (status := _status(name)) else None


def _file_digests(store: Store, sizes: list[int | None], wanted: set[int | None]) -> list[str | None]:
    files = zip(store.all_names(), progress(sizes, _LOOKING), strict=True)
    return [_file_digest(name) if size in wanted else None for name, size in files]


def _file_digest(name: str) -> str | None:
    with suppress(OSError):  # an unreadable file is reported when it is needed
        return hashlib.sha256(Path(name).read_bytes()).hexdigest()
    return None
