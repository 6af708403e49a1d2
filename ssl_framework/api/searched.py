"""Opens what `search` looks in and looks for. Stored features stay open, so that the next search starts at once."""

import os
import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache, reduce
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ssl_framework.api.features import Embedded, Encoding
from ssl_framework.api.inputs import Images, OpenEncoder
from ssl_framework.data import Decoding, Split
from ssl_framework.data.inspection import looked_over
from ssl_framework.data.sources.arrays import read_arrays
from ssl_framework.evaluation import search_index
from ssl_framework.evaluation.search import Collection, path_digests
from ssl_framework.evaluation.search_index import Codes, Index
from ssl_framework.reports.embeddings import Embeddings
from ssl_framework.storage import search_cache
from ssl_framework.storage.locations import Place

_STORED = ("features", "paths", "classes", "signature", "value_range", "chosen_range")
_WATCHED = 512
_in_memory: WeakKeyDictionary[Embeddings, dict[str | None, tuple[object, Collection]]] = WeakKeyDictionary()


class Listed:
    """A source that is still to be encoded. A folder with a `known` name is a class, however few images it has."""

    def __init__(self, encoder: OpenEncoder, images: Images, known: Sequence[str] = ()) -> None:
        catalog = images.catalog(images.decoding(encoder.network), known)
        self.parts, self.classes = looked_over(catalog.select(images.split)), catalog.classes
        images.describe(catalog, self.parts)
        self.source = Encoding(encoder, images)
        self.source.reading_alike(encoder.network)  # deep queries need the collection's range of values

    def encoded(self) -> Collection:
        """The images that can be read."""
        source = self.source
        features, splits = zip(*map(source.features_of, self.parts.values()), strict=True)
        paths = [each.namer(name)(n) for name, each in zip(self.parts, splits, strict=True) for n in range(len(each))]
        values, images = torch.cat([each.values for each in features]).numpy(), reduce(Split.followed_by, splits)
        index = Index.of(source.name, values, np.arange(len(values)), with_codes=False)
        columns = images.labels.numpy(), images.column("groups").numpy(), path_digests(paths)
        return Collection(source.data, index, *columns, paths, self.classes, images=images)


def stored(source: Place | Embeddings, split: str | None) -> Collection:
    """What `embed` gave, or only its part `split`."""
    if not isinstance(source, Embeddings):
        file = Path(source).expanduser().resolve()
        return _of_file(os.fspath(source), file, split, search_cache.stamp_of(file))
    stamp, by_split = _stamp_of(source), _in_memory.setdefault(source, {})
    if split not in by_split or by_split[split][0] != stamp:
        by_split[split] = stamp, _collection("features", vars(source), _indexed(source, split))
    return by_split[split][1]


@lru_cache(maxsize=4)
def _of_file(name: str, file: Path, split: str | None, stamp: str) -> Collection:
    key = f"{file}:{split}"
    if (indexed := search_cache.load(key, stamp)) is None:
        indexed = _indexed(name, split)
        if "codes" in indexed:
            search_cache.save(key, stamp, indexed)
    return _collection(name, read_arrays(file, _STORED, is_checked=True), indexed)


def _stamp_of(source: Embeddings) -> object:
    """A sample of the rows, by which to notice a change in place. Reading all would take longer than a search."""
    some = slice(None, None, 1 + len(source.paths) // _WATCHED)
    arrays = (each for each in (source.features, source.labels, source.groups) if each is not None)
    return [zlib.crc32(np.asarray(each[some]).tobytes()) for each in arrays]


def _indexed(source: Place | Embeddings, split: str | None) -> dict[str, np.ndarray]:
    """All that takes a pass over the rows, which also checks them."""
    embedded = Embedded(source, Images(None, {}))
    parts = embedded.catalog.select(split).values()
    rows, order = torch.cat([part.store.rows for part in parts]).sort()
    labels, groups = (torch.cat([part.column(name) for part in parts])[order].numpy() for name in ("labels", "groups"))
    is_large = len(rows) * embedded.values.shape[1] > search_index.MAX_PLAIN
    index = Index.of(embedded.name, embedded.values.numpy(), rows.numpy(), with_codes=is_large)
    digests = path_digests([path for part in parts for path in part.store.all_names()])[order.numpy()]
    columns = {"labels": labels.astype(np.int32), "groups": groups, "digests": digests}
    return columns | {"rows": index.rows, "lengths": index.lengths} | (index.codes._asdict() if index.codes else {})


def _collection(name: str, arrays: Mapping[str, Any], indexed: Mapping[str, np.ndarray]) -> Collection:
    codes = Codes(*(indexed[field] for field in Codes._fields)) if "codes" in indexed else None
    index = Index(np.asarray(arrays["features"]), indexed["rows"], indexed["lengths"], codes)
    labels, groups, digests = (indexed[column] for column in ("labels", "groups", "digests"))
    paths, classes = arrays["paths"], list(map(str, arrays["classes"]))
    decoding = Decoding(value_range=arrays.get("value_range"), chosen_range=arrays.get("chosen_range"))
    return Collection(name, index, labels, groups, digests, paths, classes, arrays.get("signature"), decoding)
