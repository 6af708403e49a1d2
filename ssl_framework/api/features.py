"""The one way to open features: from an encoder and images, from what `embed` gave, or from four arrays."""

import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ssl_framework.api.inputs import Encoder, Images, OpenEncoder, choose_device, open_encoder
from ssl_framework.api.options import EncoderOptions, FeatureOptions, LabelOptions
from ssl_framework.backbones import Backbone
from ssl_framework.backbones.libraries import antialiased
from ssl_framework.console import announce
from ssl_framework.data import Decoding, Split, Splits
from ssl_framework.data.catalog import WHOLE, by_part
from ssl_framework.data.groups import named_groups
from ssl_framework.data.inspection import has_pixels
from ssl_framework.data.loader import loader_for
from ssl_framework.data.seen import marked
from ssl_framework.data.sources.arrays import read_arrays
from ssl_framework.data.stores import Files
from ssl_framework.data.targets import ANOMALY, SEGMENT, with_targets
from ssl_framework.data.train_val import train_and_test
from ssl_framework.errors import InputError, first_line, setting
from ssl_framework.evaluation.arrays import ARRAYS, Arrays, as_tensor, read_features_file, require_features_file
from ssl_framework.evaluation.diagnosis import Part
from ssl_framework.evaluation.diagnosis.inventory import Parts, require_size
from ssl_framework.evaluation.features import Features, Labelled, encode_split, require_finite
from ssl_framework.options import given
from ssl_framework.reports.embeddings import Embeddings
from ssl_framework.storage.locations import Place, Table
from ssl_framework.types import NO_GROUP, Size, in_pixels

Stored = Place | Embeddings | Mapping[str, ArrayLike]
"""Features that were computed earlier: what `embed` gave, or the four `ARRAYS` in a file or a dict."""

_EMBEDDED = ("features", "labels", "paths", "classes")


class OfImages(ABC):
    """Features whose rows are the images of a source.

    Attributes:
        name: The title of the encoder, or of the features.
        data: The title of the images.
    """

    name: str
    data: str
    images: Images

    @property
    @abstractmethod
    def splits(self) -> Splits:
        """The labelled images to train on and to test on."""

    @abstractmethod
    def features_of(self, split: Split) -> tuple[Features, Split]:
        """The features of one of the `splits`, and the images of their rows. An unreadable image has no row."""

    @abstractmethod
    def parts(self) -> Parts:
        """The features of every image, labelled or not."""

    def encoded(self, splits: Splits, are_training_images: bool = True) -> tuple[Features, Features, Splits]:
        """The features of both sides, and the images of their rows, which are marked if the encoder has `seen` them.

        `are_training_images` says whether `splits.train` is from the source's training split.
        """
        (train, of_train), (test, of_test) = map(self.features_of, (splits.train, splits.val))
        require_finite(self.name, train, test)
        return train, test, replace(splits, train=of_train, val=of_test)

    def labelled(self) -> Labelled:
        return Labelled.of(*self.encoded(self.splits), choose_device(self.images.options.get("device")))


class Encoding(OfImages):
    """An encoder and the images that it is to encode."""

    def __init__(self, encoder: OpenEncoder, images: Images) -> None:
        self.encoder, self.network, self.images = encoder, encoder.network, images
        self.name, self.data, self.device = encoder.name, images.title, choose_device(images.options.get("device"))

    @contextmanager
    def on_device(self) -> Iterator[Backbone]:
        """The network leaves the device afterwards, to make room for the next one and for fitting heads."""
        yield self.network.to(self.device)
        self.network.cpu()

    @property
    def splits(self) -> Splits:
        return self.images.labelled(self.images.decoding(self.network))

    def encoded(self, splits: Splits, are_training_images: bool = True) -> tuple[Features, Features, Splits]:
        train, test, splits = super().encoded(splits)
        return train, test, self.marked(splits, are_training_images)

    def marked(self, splits: Splits, are_training_images: bool = True) -> Splits:
        """With the images that the encoder has `seen`."""
        record = self.network.trained_on
        groups = self.images.groups_in(record, self.images.decoding(self.network))
        of_train, of_test = (marked(side, record).seen_with(groups) for side in (splits.train, splits.val))
        # An early checkpoint has no record of its images, but names their source.
        if are_training_images and self.images.is_same(self.encoder.trained_on):
            of_train = replace(of_train, seen=torch.ones(len(of_train), dtype=torch.bool))
        return replace(splits, train=of_train, val=of_test)

    def reopened(self, encoder: Encoder, size: Size) -> Backbone:
        """`encoder` is what this one was opened from. Resizing its positions a second time would blur them."""
        options = self.images.options
        args = antialiased(self.network) | (options.get("backbone_args") or {})
        return self.reading_alike(
            open_encoder(encoder, options | FeatureOptions(image_size=size, backbone_args=args)).network
        )

    def reading_alike(self, network: Backbone) -> Backbone:
        """Give a network the range of values that these images were read with, so that it goes on reading them so."""
        decoding = self.images.decoding(self.network)
        network.value_range, network.chosen_range = list(decoding.value_range or ()) or None, decoding.chosen_range
        return network

    def features_of(self, split: Split) -> tuple[Features, Split]:
        with self.on_device() as network:
            return encode_split(network, split, loader_for(network, split))

    def parts(self) -> Parts:
        splits, classes = self.images.parts(self.network)
        require_size((split.labels for split in splits.values()), classes)
        announce(f"Encoding {sum(map(len, splits.values())):,} images at {in_pixels(self.network.size)}.")
        encoded = {name: self.features_of(split) for name, split in splits.items()}
        names = {name: _names(split, name) for name, (_, split) in encoded.items()}
        return Parts({name: Part(*each) for name, each in encoded.items()}, names, list(classes))


class Embedded(OfImages):
    """The result of `embed`, or its .npz file. Its rows are split as their images would be."""

    def __init__(self, source: Place | Embeddings, images: Images) -> None:
        self.images = images
        self.name = self.data = _title(source)
        try:
            arrays = self._read(source)
            self.values, labels = as_tensor(arrays["features"]).float(), torch.tensor(arrays["labels"]).long()
            paths, classes, parts = (arrays[name].tolist() for name in ("paths", "classes", "splits"))
            groups = _groups_in(arrays["groups"]) if "groups" in arrays else None
            seen = torch.tensor(arrays["trained_on"]).bool() if "trained_on" in arrays else None
            lengths = {len(each) for each in (self.values, labels, parts, paths, groups, seen) if each is not None}
            if self.values.ndim != 2 or len(lengths) > 1 or labels.max() >= len(classes):
                raise ValueError("its arrays don't match one another")
        except InputError:
            raise
        except (ValueError, TypeError, RuntimeError, OSError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{self.name} is damaged: {first_line(error)}. Embed again.") from error
        self.base = str(arrays["base"].item()) if "base" in arrays else None
        # A part's `store.rows` are its rows of the features.
        rows = Split(Files.of(paths, Decoding()), labels, groups=groups, seen=seen)
        self.catalog = by_part(rows, ["" if name == WHOLE else name for name in parts], classes)

    def _read(self, source: Place | Embeddings) -> dict[str, np.ndarray]:
        names = (*_EMBEDDED, "splits", "base", "groups", "trained_on")
        if isinstance(source, Embeddings):
            return {name: np.asarray(value) for name in names if (value := getattr(source, name)) is not None}
        arrays = read_arrays(Path(source).expanduser(), names)
        if "splits" not in arrays:  # the first format
            fix = "Embed again to keep them apart."
            announce(f"{self.name} doesn't record its images' splits, so they count as one set. {fix}")
            arrays["splits"] = np.full(len(arrays["paths"]), WHOLE)
        return arrays

    @cached_property
    def splits(self) -> Splits:
        catalog, asked = self.catalog, self.images.asked
        if asked and (asked.task in (SEGMENT, ANOMALY) or asked.normal is not None):
            raise InputError(f"{self.name} has no patches, which that task needs. Give an encoder and the images.")
        catalog = with_targets(catalog, None, Table(), asked._replace(needs_labels=False)) if asked else catalog
        return self.images.sampled(train_and_test(catalog, self.name, self.images.split, self.base), self.name)

    def features_of(self, split: Split) -> tuple[Features, Split]:
        return Features(self.values[split.store.rows], split.labels), split

    def parts(self) -> Parts:
        splits, classes = self.catalog.parts, self.catalog.classes
        require_size((split.labels for split in splits.values()), classes)
        are_here, parts = all(map(has_pixels, splits.values())), {}
        for name, split in splits.items():
            rows = split.store.rows
            is_stretch = int(rows[-1] - rows[0]) + 1 == len(rows)  # as `embed` writes them, which saves a copy
            values = self.values[int(rows[0]) : int(rows[-1]) + 1] if is_stretch else self.values[rows]
            parts[name] = Part(Features(values, split.labels), split if are_here else None, groups=split.groups)
        return Parts(parts, {name: _names(split, name) for name, split in splits.items()}, list(classes))


class FourArrays:
    """A file or a dict of the four `ARRAYS`, which have no images. A file is checked at once, and read when needed."""

    def __init__(self, source: Stored) -> None:
        self.source, self.name, self.data = source, _title(source), _title(source)
        if isinstance(source, str | os.PathLike):
            require_features_file(source)
        elif not isinstance(source, Mapping) or set(ARRAYS) - source.keys():
            raise InputError(f"Features in memory are a dict with the keys {', '.join(ARRAYS)}.")

    def arrays(self) -> dict[str, Any]:
        arrays = read_features_file(self.source) if isinstance(self.source, str | os.PathLike) else self.source
        return {name: cast(Mapping[str, ArrayLike], arrays)[name] for name in ARRAYS}

    def parts(self) -> Parts:
        arrays = Arrays.of(**self.arrays())
        parts, classes = {"train": Part(arrays.train), "test": Part(arrays.test)}, list(map(str, arrays.classes))
        if len(classes) in arrays.test.labels:
            classes.append("(not in training)")
        require_size([arrays.train.labels], classes)
        names = {name: [f"{name}[{row}]" for row in range(len(part))] for name, part in parts.items()}
        return Parts(parts, names, classes)


def open_encodings(encoders: Sequence[Encoder], images: Images) -> list[Encoding]:
    """Each encoder with the same `images`, split in the same way."""
    opened = [open_encoder(encoder, images.options) for encoder in encoders]
    shared = images.split_as_for(opened)
    return [Encoding(encoder, shared) for encoder in opened]


def open_features(encoders: Sequence[Any], features: Sequence[Stored], images: Images) -> list[OfImages | FourArrays]:
    """Open a job's inputs, in order. What `embed` gave may also stand among the `encoders`."""
    encodings = iter(open_encodings([each for each in encoders if not is_embedded(each)], images))
    opened = [Embedded(each, images) if is_embedded(each) else next(encodings) for each in encoders]
    return [*opened, *(Embedded(each, images) if is_embedded(each) else FourArrays(each) for each in features)]


def open_one(encoder: Encoder | Embeddings | None, features: Stored | None, images: Images) -> OfImages | FourArrays:
    """The input of a job that takes either an encoder with images, or features."""
    if is_embedded(encoder) and features is None:
        encoder, features = None, encoder
    if features is None and (encoder is None or images.data is None):
        raise InputError(f"Give {setting('encoder')} and {setting('data')}, or {setting('features', 'F.npz')}.")
    idle = given(images.options, EncoderOptions) or given(images.options, LabelOptions)
    if features is not None and (encoder is not None or images.data is not None or idle):
        raise InputError("Features are encoded already and have their labels. Leave out the encoder and the data.")
    return (open_features([encoder], [], images) if features is None else open_features([], [features], images))[0]


def is_embedded(source: object) -> TypeGuard[Place | Embeddings]:
    """Whether `source` is the result of `embed`, or its .npz file."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Embeddings)
    if (file := Path(source).expanduser()).suffix.lower() != ".npz" or not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return {f"{name}.npy" for name in _EMBEDDED} <= set(archive.namelist())


def require_embedded(*features: object) -> None:
    """Refuse the four arrays, for a job that needs to know each row's image."""
    for source in features:
        if source is not None and not is_embedded(source):
            fix = "Write one with `embed`, or give an encoder."
            raise InputError(f"{_title(source)} isn't an .npz file that `embed` wrote. {fix}")


def _groups_in(array: np.ndarray) -> Tensor | None:
    """`embed` writes digests of the groups' names. A file that someone has made may have names or numbers from 0."""
    are_digests = array.dtype == np.int64 and bool(((array == NO_GROUP) | (array > 2**32)).all())
    return torch.tensor(array) if are_digests else named_groups(array.tolist())


def _title(source: object) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "features"


def _names(split: Split, part: str) -> list[str]:
    return list(map(split.namer(part), range(len(split))))
