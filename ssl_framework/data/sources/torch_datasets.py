"""Any torch `Dataset` whose items are an image, (image, label), or a dict with "image" and optionally "label"."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset

from ssl_framework.console import announce, progress
from ssl_framework.data.catalog import WHOLE, Catalog
from ssl_framework.data.files import Decoded
from ssl_framework.data.inspection import MAX_CACHED_BYTES
from ssl_framework.data.labels import numbered
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources.columns import like_labels, listed
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import SourceError, Store
from ssl_framework.errors import InputError, first_line

_LABEL_KEYS = ("label", "labels", "target")


@dataclass(frozen=True, eq=False, kw_only=True)
class Items(Store):
    dataset: Any
    title: str

    def name_of(self, row: int) -> str:
        return f"{self.title}[{row}]"

    def decode(self, row: int) -> Decoded:
        try:
            image = _parts(self.dataset[row])[0]
            if isinstance(image, Image.Image):
                image.load()
                return image
        except OSError as error:  # Pillow's error for a damaged file. Other errors are bugs in the dataset's code
            raise InputError(f"{first_line(error)}. Replace or remove it") from error
        return self._values(image)

    def _values(self, image: object) -> np.ndarray:
        if not isinstance(image, torch.Tensor | np.ndarray) or image.ndim not in (2, 3):
            found = tuple(image.shape) if hasattr(image, "shape") else type(image).__name__
            raise SourceError(f"{self.title} must give a PIL image, an array or a (C, H, W) tensor, not {found}.")
        values = np.asarray(image)
        if values.ndim == 3 and (isinstance(image, torch.Tensor) or values.shape[0] < min(values.shape[1:]) > 4):
            values = np.moveaxis(values, 0, 2) if values.shape[0] <= values.shape[2] else values
        if values.dtype.kind == "f" and not self.decoding.takes_negatives and values.min() < -0.1:
            raise SourceError(
                f"{self.title} gives values down to {values.min():.3g}. Remove any Normalize, or set value_range."
            )
        return values


def open_torch_dataset(
    dataset: Any, labels: bool | None, decoding: Decoding, minus_one_is_class: bool | None
) -> Catalog:
    title, own_names = type(dataset).__name__, _class_names(dataset)
    if hasattr(dataset, "to_csv") and hasattr(dataset, "columns"):
        raise InputError("A table of images is read from a file. Save it with to_csv, and give that path.")
    if isinstance(dataset, IterableDataset):
        dataset = _read_once(dataset)
    if isinstance(dataset, DataLoader) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"Data is a name, a path, arrays or a Dataset, not a {title}. For a loader, give its dataset.")
    if not len(dataset):
        raise InputError(f"The {title} is empty. Check how it was made.")
    if own_names and minus_one_is_class is None:  # its labels index its names
        minus_one_is_class = False
    given = [None] * len(dataset) if labels is False else _labels(dataset)
    numbers, classes, label_sets = numbered(given, title, minus_one_is_class)
    if own_names:
        titles = {str(number): str(name) for number, name in enumerate(own_names)}
        classes = [titles[name] for name in classes] if set(classes) <= titles.keys() else classes
    store = Items(dataset=dataset, title=title, rows=torch.arange(len(dataset)), decoding=decoding)
    return Catalog({WHOLE: Split(store, numbers)}, classes, label_sets)


def _class_names(dataset: object) -> list[Any]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return [] if getattr(dataset, "target_transform", None) else list(getattr(dataset, "classes", ()))


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        label = next((item[key] for key in _LABEL_KEYS if key in item), None)
        return item.get("image", item.get("img", item)), label
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, list | tuple) else (item, None)


def _labels(dataset: Any) -> list[Any]:
    targets = getattr(dataset, "targets", None)  # torchvision's datasets have this, which saves reading every image
    if targets is not None and len(targets) == len(dataset) and not getattr(dataset, "target_transform", None):
        return [_plain(label) for label in targets]
    labels = []
    for index in progress(range(len(dataset)), "Reading labels"):
        try:
            item = dataset[index]
        except OSError:  # the image is reported as skipped when it is read
            item = (None, None)
        if not isinstance(item, list | tuple | Mapping) or len(item) < 2:
            return [None] * len(dataset)
        labels.append(_plain(_parts(item)[1]))
    if isinstance(item, Mapping) and not item.keys() & _LABEL_KEYS and (keys := like_labels(map(str, item))):
        announce(f"The dataset's items have no key 'label', so it is unlabelled. Rename one of {listed(keys)}.")
    return labels


def _plain(label: object) -> object:
    if isinstance(label, torch.Tensor | np.ndarray) and np.size(np.asarray(label)) == 1:
        return label.item()
    if isinstance(label, torch.Tensor | np.ndarray) and label.ndim == 1:
        return label.tolist()
    if label is not None and not np.isscalar(label) and not isinstance(label, list | tuple):
        raise InputError("A label must be one number or name, or a list of them. Pass labels=False.")
    return label


def _read_once(dataset: IterableDataset[Any]) -> list[Any]:
    items, size = [], 0
    for item in progress(dataset, "Reading"):
        items.append(item)
        if (size := size + np.asarray(_parts(item)[0]).nbytes) > MAX_CACHED_BYTES:
            raise InputError("An IterableDataset is held in memory, and this one is over 2 GiB. Use tar shards.")
    return items
