"""A teacher's features of the training images, computed once and kept on disk.

They are in ROOT/teachers/KEY, where ROOT is the data's `root` and KEY is a digest of the teacher and the images. Each
file there is written atomically and holds some images' `indices` and `features`, so a kill loses a few seconds' work.
All ranks share the encoding, and only the first reads and writes the files.
"""

import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ssl_framework.backbones import Backbone
from ssl_framework.callbacks.pace import Pace, in_words
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule, Split
from ssl_framework.data.datamodule import image_data
from ssl_framework.data.loader import loader_for
from ssl_framework.distributed import copy_from_first_rank, from_all_ranks
from ssl_framework.errors import setting
from ssl_framework.evaluation.features import Features, encoded_batches, features_key
from ssl_framework.lightning.internals import find_callback, is_dev_run
from ssl_framework.storage.atomic import write_atomically

if TYPE_CHECKING:
    from ssl_framework.methods import Method

TIME_SHARE = 0.45
"""The teacher's share of the time that is left, in a run that is sized by `minutes`."""

_SAVE_SECONDS = 10.0
_TIMED_IMAGES = 256


class FeatureCache:
    """The (N, dim) `features` of N images, of which those marked `known` have been computed."""

    def __init__(self, folder: Path | None, count: int, dim: int, device: torch.device) -> None:
        self.folder = folder
        self.features = torch.zeros(count, dim, device=device)
        known = torch.zeros(count, dtype=torch.uint8, device=device)
        for file in sorted(folder.glob("[!.]*.safetensors")) if folder else ():
            try:
                part = safetensors.torch.load_file(file, str(device))
                self.features[part["indices"]], known[part["indices"]] = part["features"], 1
            except (SafetensorError, OSError, KeyError, IndexError, RuntimeError):
                announce(f"{file} is damaged, so its images are encoded again. You can delete it.")
        copy_from_first_rank([self.features, known])
        self.known = known.bool().cpu()

    def fill(self, indices: Tensor, batches: Iterable[tuple[Features, Tensor]]) -> None:
        """Take the `batches` of the images `indices`. An image that can't be read keeps zeros, and counts as known."""
        saved_at = time.monotonic()
        unsaved: list[Tensor] = []
        for features, positions in batches:
            if unsaved and time.monotonic() - saved_at > _SAVE_SECONDS:
                self._save(torch.cat(unsaved))
                unsaved, saved_at = [], time.monotonic()
            self.features[indices[positions]] = features.values.to(self.features)
            unsaved.append(indices[positions])
        self._save(indices[~self.known[indices]])

    def _save(self, indices: Tensor) -> None:
        self.known[indices] = True
        if self.folder:
            part = {"indices": indices, "features": self.features[indices].cpu()}
            write_atomically(self.folder / f"{uuid4().hex}.safetensors", safetensors.torch.save(part))


def cached_features(method: "Method", teacher: Backbone) -> tuple[Tensor | None, int | None]:
    """The teacher's features of the images that `method` will train on, by their indices.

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
    root = Path(data.root).expanduser() / "teachers"
    folder = root / features_key(teacher, images, trainer.precision) if trainer.is_global_zero else None
    cache = FeatureCache(folder, len(images), teacher.dim, method.device)
    wanted = images.sample_order()[: data.max_images]
    if len(missing := wanted[~cache.known[wanted]]):
        announce(f"The teacher has {len(missing):,} images to encode, once. Their features are kept in {folder}.")
        _encode_in_time(method, teacher, data, images, cache, wanted)
    else:
        announce(f"Using the teacher's features in {folder}.")
    usable = wanted[: int(cache.known[wanted].cumprod(0).sum())]
    if is_cut := len(usable) < len(wanted):
        more = f"Raise {setting('minutes')} to use more."
        announce(f"The teacher had time for {len(usable):,} of {len(wanted):,} images, so the run uses those. {more}")
    return cache.features[usable.sort().values].to(method.dtype), len(usable) if is_cut else None


def _encode_in_time(
    method: "Method", teacher: Backbone, data: ImageDataModule, images: Split, cache: FeatureCache, wanted: Tensor
) -> None:
    """Encode the `wanted` images from the first on: a few to learn the speed, then as many as there is time for."""
    trainer, missing, pace = method.trainer, wanted[~cache.known[wanted]], find_callback(method.trainer, Pace)
    share = TIME_SHARE * pace.seconds_left() if pace else math.inf
    deadline, count = time.monotonic() + share, max(_TIMED_IMAGES, data.batch_size * trainer.world_size)
    while count:
        started, indices, missing = time.monotonic(), missing[:count].sort().values, missing[count:]
        workers = {"num_workers": data.workers(trainer), "workers": data.shared_workers(trainer)}
        loader = loader_for(teacher, images.subset(indices), **workers)
        with trainer.precision_plugin.forward_context():
            cache.fill(indices, encoded_batches(teacher, loader))
        speed, left = len(indices) / (time.monotonic() - started), deadline - time.monotonic()
        affordable = len(missing) if left * speed >= len(missing) else int(left * speed) if left > 0.05 * share else 0
        if (count := from_all_ranks(max(0, affordable))[0]) and count / speed > _SAVE_SECONDS:
            announce(f"It encodes {speed:,.0f} images a second, so the next {count:,} take {in_words(count / speed)}.")
