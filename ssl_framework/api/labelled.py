"""Labelled features to train and to test on: from an encoder and images, or from what `embed` gave."""

import os
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssl_framework.api.embedding import Embeddings
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import Decoding, Split, Splits, summary
from ssl_framework.data.catalog import WHOLE, Catalog, by_part
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources.arrays import read_arrays
from ssl_framework.data.splits import MIN_COUNT
from ssl_framework.data.stores import Files
from ssl_framework.data.train_val import train_and_test
from ssl_framework.errors import InputError, first_line
from ssl_framework.evaluation.features import Features, encode_split
from ssl_framework.evaluation.task import ARRAYS, read_features_file, require_features_file

_ARRAYS = ("features", "labels", "paths", "classes")


@dataclass(frozen=True)
class Labelled:
    """Features whose labels index `classes`.

    Attributes:
        test_part: The name of the part that `test` comes from.
        images: The images of the rows of `train`, and then of `test`. A features file only has their paths.
    """

    train: Features
    test: Features
    classes: Sequence[str]
    test_part: str
    images: tuple[Split, Split]

    def readable_images(self) -> tuple[Split, Split] | None:
        return self.images if all(map(has_pixels, self.images)) else None


def has_pixels(images: Split) -> bool:
    """Whether a sample's images can be read. Those that a features file names may be elsewhere, or may be no files."""
    sample = images.sample(MIN_COUNT).store
    pictures = map(sample.reader(torch.arange(len(sample))), range(len(sample)))
    return not all(isinstance(picture, UnreadableImage) for picture in pictures)


def from_images(encoder: Backbone, splits: Splits) -> Labelled:
    (train, trained_on), (test, tested_on) = (
        encode_split(encoder, split, loader_for(encoder, split)) for split in (splits.train, splits.val)
    )
    return Labelled(train, test, splits.classes, splits.val_part, (trained_on, tested_on))


def is_embedded(source: object) -> bool:
    """Whether `source` is the result of `embed`, or its .npz file."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Embeddings)
    if (file := Path(source).expanduser()).suffix.lower() != ".npz" or not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return {f"{name}.npy" for name in _ARRAYS} <= set(archive.namelist())


def title_of_features(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "features"


def arrays_reader(source: Any) -> Callable[[], Mapping[str, Any]]:
    """Check a file or dict of the four `ARRAYS`, and return a function that reads them."""
    if isinstance(source, str | os.PathLike):
        require_features_file(source)
        return partial(read_features_file, source)
    if not isinstance(source, Mapping) or set(ARRAYS) - source.keys():
        raise InputError(f"Features in memory are a dict with the keys {', '.join(ARRAYS)}.")
    return lambda: {name: source[name] for name in ARRAYS}


def from_embeddings(
    source: Any, part: str | None = None, max_samples: int | None = None, pooled: bool = False
) -> Labelled:
    """Split the rows as their images would be split. `part` is the one to test on."""
    values, catalog = embedded_catalog(source)
    splits = train_and_test(catalog, title_of_features(source), part, _base(source))
    announce(summary.of_splits(title_of_features(source), splits, pooled))
    train, test = (split.sample(max_samples, labelled=True) for split in (splits.train, splits.val))
    of_train, of_test = (Features(values[split.store.rows], split.labels) for split in (train, test))
    return Labelled(of_train, of_test, catalog.classes, splits.val_part, (train, test))


def embedded_catalog(source: Any) -> tuple[Tensor, Catalog]:
    """The features, and their images by part. A part's `store.rows` are its rows of the features."""
    values, labels, paths, classes, parts = _read(source)
    rows = Split(Files.of(paths, Decoding()), labels)
    return values, by_part(rows, ["" if name == WHOLE else name for name in parts], classes)


def _read(source: Any) -> tuple[Tensor, Tensor, list[str], list[str], list[str]]:
    if not is_embedded(source):
        raise InputError(f"{source} isn't an .npz file that `embed` wrote. Write one with `embed`, or give an encoder.")
    try:
        if isinstance(source, Embeddings):
            arrays = {name: np.asarray(getattr(source, name)) for name in (*_ARRAYS, "splits")}
        else:
            arrays = read_arrays(Path(source).expanduser(), (*_ARRAYS, "splits"))
        with warnings.catch_warnings(action="ignore"):  # torch warns of a read-only memory map, which we only read
            values = torch.as_tensor(arrays["features"], dtype=torch.float32)
        labels = torch.tensor(arrays["labels"]).long()
        paths, classes = arrays["paths"].tolist(), arrays["classes"].tolist()
        parts = arrays["splits"].tolist() if "splits" in arrays else _one_part(paths, title_of_features(source))
        if values.ndim != 2 or {len(values), len(labels), len(parts)} != {len(paths)} or labels.max() >= len(classes):
            raise ValueError("its arrays don't match one another")
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{title_of_features(source)} is damaged: {first_line(error)}. Embed again.") from error
    return values, labels, paths, classes, parts


def _base(source: Any) -> str | None:
    if isinstance(source, Embeddings):
        return source.base
    return next(
        (str(base[0]) for base in read_arrays(Path(source).expanduser(), ["base"], is_checked=True).values()), None
    )


def _one_part(paths: list[str], title: str) -> list[str]:
    announce(f"{title} doesn't record its images' splits, so they count as one set. Embed again to keep them apart.")
    return [WHOLE] * len(paths)
