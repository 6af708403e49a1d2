"""A teacher's features of the training images, computed once and kept on disk.

They are in ROOT/teachers/KEY, where ROOT is the data's `root` and KEY is a digest of the teacher and of how images are
decoded. There, each image's features are under a digest of its content, whatever its name and its source.
All ranks share the encoding, and only the first reads and writes the files.
"""

import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ssl_framework import clock
from ssl_framework.backbones import Backbone
from ssl_framework.callbacks.measuring import loader_in_run
from ssl_framework.callbacks.pace import FEWEST_TAUGHT, Pace
from ssl_framework.console import announce
from ssl_framework.data import Split
from ssl_framework.data.datamodule import image_data
from ssl_framework.data.identity import NO_DIGEST, decodings, each_content_digest
from ssl_framework.distributed import copy_from_first_rank, from_all_ranks, waiting_patiently
from ssl_framework.errors import setting
from ssl_framework.evaluation.features import Features, encoded_batches, encoder_key
from ssl_framework.lightning.internals import find_callback, is_dev_run
from ssl_framework.storage.feature_cache import FeatureCache

if TYPE_CHECKING:
    from ssl_framework.methods import Method

TIME_SHARE = 0.45
"""The teacher's share of the time that is left, in a run that is sized by `minutes`."""

_SAVE_SECONDS = 10.0

_Batches = Generator[tuple[Features, Tensor], None, None]


class _Collection:
    """The features of the `wanted` images, from the cache or the teacher. An image is read only when its turn comes.

    Attributes:
        keys: The digest of each image that has been read.
        rows: The features by key. They are None for an image that the teacher couldn't read.
        missing: For each key that awaits the teacher, the index of its first image.
    """

    def __init__(self, cache: FeatureCache, images: Split, wanted: Tensor) -> None:
        self.cache, self.images, self.wanted = cache, images, wanted
        self.keys: list[int] = []
        self.rows: dict[int, np.ndarray | None] = {}
        self.missing: dict[int, int] = {}
        self._digests = each_content_digest(images.store.subset(wanted))

    @property
    def unread(self) -> int:
        return len(self.wanted) - len(self.keys)

    def look_up(self, has_time: Callable[[], bool]) -> None:
        while has_time() and (digest := next(self._digests, None)) is not None:
            index = int(self.wanted[len(self.keys)])
            self.keys.append(key := -1 - index if digest == NO_DIGEST else digest)  # a negative key is never saved
            if key not in self.rows and key not in self.missing:
                if (row := self.cache.get(key)) is None:
                    self.missing[key] = index
                else:
                    self.rows[key] = row

    def take(self, count: int) -> dict[int, int]:
        """The keys of the next missing images, by index. They count as unreadable until `fill` has their features."""
        keys = list(islice(self.missing, count))
        self.rows |= dict.fromkeys(keys)
        return dict(sorted((self.missing.pop(key), key) for key in keys))

    def can_read_any(self, indices: Iterable[int]) -> bool:
        return any(map(torch.is_tensor, self.images.store.subset(torch.tensor(list(indices))).read_all("Reading")))

    def fill(self, keys: list[int], batches: _Batches) -> None:
        """Keep the features of the images `keys`. They are saved every few seconds, so that a kill loses little."""
        saved_at, unsaved = clock.now(), dict[int, np.ndarray]()
        for features, positions in batches:
            rows = {keys[n]: row for n, row in zip(positions.tolist(), features.values.numpy(), strict=True)}
            self.rows |= rows
            unsaved |= {key: row for key, row in rows.items() if key > 0}
            if clock.now() - saved_at >= _SAVE_SECONDS:
                self.cache.add(unsaved)
                saved_at, unsaved = clock.now(), {}
        self.cache.add(unsaved)

    def features(self, dim: int) -> Tensor:
        """Those of the images before the first missing one, by index. An image that has none gets zeros."""
        rows, zeros = [self.rows[key] for key in takewhile(self.rows.__contains__, self.keys)], np.zeros(dim, "f4")
        if unreadable := sum(row is None for row in rows):
            announce(f"The teacher couldn't read {unreadable:,} images, so this job doesn't learn from them.")
        in_order = (rows[n] for n in self.wanted[: len(rows)].argsort().tolist())
        return torch.from_numpy(np.stack([zeros if row is None else row for row in in_order]))


def cached_features(method: "Method", teacher: Backbone, limit_gb: float) -> tuple[Tensor | None, int | None]:
    """The teacher's features of the images that `method` will train on, by their indices. Zeros stand for none.

    If the run is sized by `minutes` and the teacher can't encode all images in its share, the second value is the
    number of images that it had time for. The features are those of a `sample` of that size.
    """
    trainer = method.trainer
    if (data := image_data(trainer)) is None or is_dev_run(trainer):
        announce("The teacher runs at every step: its cache needs an ImageDataModule and a full run.")
        return None, None
    images = method.training_images(data.splits)
    if left_out := len(data.splits.train) - len(images):
        announce(f"Leaving {left_out:,} copies of labelled images out of training, so that scores are on new images.")
    wanted, features = images.sample_order()[: data.max_images], torch.empty(0)

    def encoded(indices: Iterable[int]) -> _Batches:
        loader = loader_in_run(trainer, teacher, images.subset(torch.tensor(list(indices))))
        with trainer.precision_plugin.forward_context():
            yield from encoded_batches(teacher, loader)

    if trainer.is_global_zero:
        key = encoder_key(teacher, trainer.precision, decodings(images.store))
        collection = _Collection(FeatureCache(Path(data.root).expanduser() / "teachers" / key), images, wanted)
        share = TIME_SHARE * pace.budget.left if (pace := find_callback(trainer, Pace)) else math.inf
        _collect_in_time(collection, encoded, share, max(FEWEST_TAUGHT, data.batch_size * trainer.world_size))
        features = collection.features(teacher.dim)
        collection.cache.evict(limit_gb * 1e9)
    else:
        while indices := _agreed_on(dict):
            for _ in encoded(indices):
                pass
    count = from_all_ranks(len(features))[0]
    features = (features if trainer.is_global_zero else torch.empty(count, teacher.dim)).to(method.device)
    copy_from_first_rank([features])
    if is_cut := count < len(wanted):
        more = f"Raise {setting('minutes')} to use more."
        announce(f"The teacher had time for {count:,} of {len(wanted):,} images, so the run uses those. {more}")
    return features.to(method.dtype), count if is_cut else None


def _collect_in_time(
    collection: _Collection, encoded: Callable[[Iterable[int]], _Batches], seconds: float, timed: int
) -> None:
    """Encode `timed` of the missing images to learn the speed, and then as many as there is time for."""
    deadline, speed, folder = clock.now() + seconds, 0.0, collection.cache.folder

    def affordable() -> int:
        left, rest = deadline - clock.now(), len(collection.missing) + collection.unread
        return timed if not speed else rest if left * speed >= rest else int(left * speed) * (left > 0.05 * seconds)

    def has_time() -> bool:
        is_late = len(collection.keys) >= timed and clock.now() > deadline
        return math.isinf(seconds) or (len(collection.missing) < affordable() and not is_late)

    def choose() -> dict[int, int]:
        while True:
            collection.look_up(has_time)
            rest = f"{'up to ' * bool(collection.unread)}{len(collection.missing) + collection.unread:,}"
            taken = collection.take(max(0, affordable()))
            if not taken or collection.can_read_any(taken):  # a loader refuses images that are all unreadable
                break
        if taken and not speed:
            announce(f"The teacher has {rest} images to encode, once. Their features are kept in {folder}.")
        return taken

    while taken := _agreed_on(choose):
        if speed and (duration := len(taken) / speed) > _SAVE_SECONDS:
            announce(
                f"It encodes {speed:,.0f} images a second, so the next {len(taken):,} take {clock.in_words(duration)}."
            )
        started = clock.now()
        with closing(encoded(taken)) as batches:  # or an error in saving would leave mixed precision on
            collection.fill(list(taken.values()), batches)
        speed = len(taken) / max(clock.now() - started, 1e-6)
    if not speed:
        announce(f"Using the teacher's features in {folder}.")


def _agreed_on(choose: Callable[[], dict[int, int]]) -> dict[int, int]:
    """The first rank's choice of images, for which it may have to read them all. Every rank must call this."""
    with waiting_patiently():
        chosen = choose()
    return from_all_ranks(chosen)[0]
