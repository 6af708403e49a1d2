"""Each query's nearest images in a collection, and how often those are of its class."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ssl_framework.console import progress
from ssl_framework.data import Decoding, Split
from ssl_framework.data.identity import digest_of
from ssl_framework.data.stores import Files
from ssl_framework.evaluation.arrays import as_tensor
from ssl_framework.evaluation.search_index import Index, Scan, unit
from ssl_framework.types import NO_GROUP, UNLABELLED

_IDENTICAL = 1 - 1e-8  # the features of one image differ by rounding from batch to batch
_UNCHANGED = 1 - 1e-4  # and by more from device to device


@dataclass(frozen=True, eq=False)
class Collection:
    """Images that can be searched, or searched for.

    Attributes:
        labels: For each of the index's rows, as are `groups` and the `digests` of the paths.
        paths: For each row of the index's features.
        signature: Of stored features: that of their encoder, if they record it.
        decoding: Of stored features: it has the range that deep images were read with.
        images: They are None if only the paths are known.
    """

    name: str
    index: Index
    labels: np.ndarray
    groups: np.ndarray
    digests: np.ndarray
    paths: Sequence[str]
    classes: Sequence[str]
    signature: np.ndarray | None = None
    decoding: Decoding = field(default_factory=Decoding)
    images: Split | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def label_of(self) -> dict[str, int]:
        """The label of each class's name. With a class for each product, listing them takes longer than a search."""
        return {name: label for label, name in enumerate(self.classes)}

    def paths_at(self, positions: np.ndarray) -> list[str]:
        return [str(self.paths[row]) for row in self.index.rows[positions].tolist()]

    def classes_at(self, positions: np.ndarray) -> list[str]:
        return ["" if label < 0 else str(self.classes[label]) for label in self.labels[positions].tolist()]

    def images_at(self, positions: np.ndarray) -> Split:
        if self.images is not None:
            return self.images.subset(as_tensor(positions))
        return Split(Files.of(self.paths_at(positions), self.decoding), as_tensor(self.labels[positions]))


class Retrieval(NamedTuple):
    """One query's scores, or their means. A match is an image of the query's class.

    Attributes:
        first: Whether the nearest image is a match.
        recall: Whether any of the nearest k is.
        precision: The share of those that are.
        average_precision: The mean, over all matches, of the share of matches among the images that are as near.
        chance: The share of matches among all images.
    """

    first: float
    recall: float
    precision: float
    average_precision: float
    chance: float

    @classmethod
    def of(cls, similarities: np.ndarray, is_match: np.ndarray, k: int) -> "Retrieval":
        """Images at minus infinity don't count. In a tie, the matches come last."""
        # The last bit carries the match through one plain sort, which is several times quicker than `argsort`.
        keys = (similarities.clip(-1.5) * -(2**29)).astype(np.int32)
        keys <<= 1
        keys |= is_match
        keys.sort()
        ranks, total = 1 + np.flatnonzero((keys & 1).astype(bool)), np.count_nonzero(similarities > -np.inf)
        lasts = np.flatnonzero(np.r_[np.diff(keys[ranks - 1]) != 0, True])  # tied matches share the last's precision
        average = np.average((lasts + 1) / ranks[lasts], weights=np.diff(lasts, prepend=-1))
        return cls(ranks[0] == 1, ranks[0] <= k, (ranks[:k] <= k).sum() / min(k, total), average, len(ranks) / total)


class Found(NamedTuple):
    """(queries, k) positions in the collection and their similarities, and the scores of the queries that have any.

    Attributes:
        is_own: Which of those images are the query itself or of its group.
    """

    positions: np.ndarray
    similarities: np.ndarray
    is_own: np.ndarray
    scores: list[Retrieval]


def path_digests(paths: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(digest_of, progress(paths, "Listing")), np.int64)


def find(collection: Collection, queries: Collection, k: int) -> Found:
    index, shape, everyone = collection.index, (len(queries), k), np.arange(len(queries))
    found = Found(np.empty(shape, np.int64), np.empty(shape, np.float32), np.empty(shape, bool), [])
    labels = [collection.label_of.get(name, UNLABELLED) for name in queries.classes_at(everyone)]
    scans = index.scans(unit(queries.name, queries.index.features[queries.index.rows]))
    for number, path, scan in zip(progress(everyone, "Searching"), queries.paths_at(everyone), scans, strict=True):
        positions, similarities = index.best(scan, k)
        itself = _itself(collection, path, identical=positions[similarities > _IDENTICAL])
        is_first = np.isin(positions, itself) & (similarities > _UNCHANGED)  # even among copies
        order = (~is_first).argsort(kind="stable")[:k]
        own = _with_groups(collection, itself, queries.groups[number])
        found.positions[number], found.is_own[number] = positions[order], np.isin(positions[order], own)
        found.similarities[number] = np.where(is_first, 1, similarities)[order]
        scan.similarities[positions] = similarities
        if labels[number] != UNLABELLED and (scores := _scored(collection, scan, positions, labels[number], own, k)):
            found.scores.append(scores)
    return found


def _itself(collection: Collection, path: str, identical: np.ndarray) -> np.ndarray:
    """Where a query is in the collection: under its path, or else as the first image with the same features."""
    named = np.flatnonzero(collection.digests == digest_of(path))
    if path.endswith("]"):  # a position, as in arrays[3], could be that of any other source
        named = np.intersect1d(named, identical)
    return named if len(named) else identical[:1]


def _with_groups(collection: Collection, itself: np.ndarray, group: int) -> np.ndarray:
    groups = {group, *collection.groups[itself]} - {NO_GROUP}
    return np.concatenate([itself, *(np.flatnonzero(collection.groups == each) for each in groups)])


def _scored(
    collection: Collection, scan: Scan, best: np.ndarray, label: int, own: np.ndarray, k: int
) -> Retrieval | None:
    """Rank the labelled images other than the query's `own`. It is None if none of them is a match."""
    similarities, is_match = scan.similarities, collection.labels == label
    is_match[own] = False
    if not is_match.any():
        return None
    similarities[own] = similarities[collection.labels == UNLABELLED] = -np.inf
    if np.isinf(similarities[best]).any():  # others move up among the first k, and need exact similarities too
        best, exact = collection.index.best(scan, k)
        similarities[best] = exact
    return Retrieval.of(similarities, is_match, k)
