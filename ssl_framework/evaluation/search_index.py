"""Finds the rows with the highest cosine similarity to a query: a quick scan of all, then exact figures for the best.

A large collection is scanned in 8 bits. Every row within the rounding's margin of the best is looked at again, so
recall doesn't depend on how the features are spread. A graph or an inverted file needs them to have clusters.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numkong
import numpy as np
import torch

from ssl_framework.errors import InputError
from ssl_framework.evaluation.chunks import row_chunks

MAX_PLAIN = 2**25
"""Up to this many numbers, a scan in floats is quick enough."""

_FEW_QUERIES = 8  # more share one pass over the floats, which is then quicker
_QUERIES_AT_ONCE, _SCORES_AT_ONCE, _ROWS_AT_ONCE, _EXACT_AT_ONCE = 256, 2**26, 2**16, 1024
_MEAN_OF = 4096
_FLOAT_ERROR = 1e-5
_DEVIATIONS = 6  # a sum of independent rounding errors passes this many standard deviations about twice in 10^9 times


class Scan(NamedTuple):
    """A query of length 1, and its similarity to each row, give or take `margin`."""

    query: np.ndarray
    similarities: np.ndarray
    margin: float


class Codes(NamedTuple):
    """Rows of length 1 as `mean + steps * codes`. Features often share a large mean, which would use up the 8 bits.

    Attributes:
        offsets: The product of each row and the mean.
        worst: The largest step, and the largest distance from the mean.
    """

    codes: np.ndarray
    steps: np.ndarray
    offsets: np.ndarray
    mean: np.ndarray
    worst: np.ndarray

    def scan(self, query: np.ndarray) -> Scan:
        centred = query - self.mean
        (code,), (step,) = _rounded(centred[None])
        similarities, shared = np.empty_like(self.steps), np.float32(centred @ self.mean)

        def fill(start: int) -> None:
            rows = slice(start, start + _ROWS_AT_ONCE)
            products = np.asarray(numkong.dot(self.codes[rows], code)).astype(np.float32)
            similarities[rows] = products * np.float32(step) * self.steps[rows] + self.offsets[rows] + shared

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, range(0, len(similarities), _ROWS_AT_ONCE)))
        deviation = np.linalg.norm(self.worst * [np.linalg.norm(centred), step]) / 12**0.5  # of uniform errors
        return Scan(query, similarities, _FLOAT_ERROR + _DEVIATIONS * float(deviation))


@dataclass(frozen=True, eq=False)
class Index:
    """Some `rows` of the `features`, with their `lengths`. It finds positions in `rows`."""

    features: np.ndarray
    rows: np.ndarray
    lengths: np.ndarray
    codes: Codes | None = None

    @classmethod
    def of(cls, name: str, features: np.ndarray, rows: np.ndarray, with_codes: bool) -> "Index":
        count, width = len(rows), features.shape[1]
        lengths, steps, offsets, distances = np.empty((4, count), np.float32)
        codes = np.empty((count * with_codes, width), np.int8)
        mean = unit(name, features[rows[:: 1 + count // _MEAN_OF]]).mean(0, np.float32)
        for some in row_chunks(count, 8 * width, "Indexing"):
            values = features[rows[some]].astype(np.float32, copy=False)
            lengths[some] = _lengths(name, values)
            if with_codes:
                values /= lengths[some, None]
                offsets[some] = values @ mean
                values -= mean
                distances[some], (codes[some], steps[some]) = _lengths(name, values), _rounded(values)
        if not with_codes:
            return cls(features, rows, lengths)
        return cls(features, rows, lengths, Codes(codes, steps, offsets, mean, np.r_[steps.max(), distances.max()]))

    def scans(self, queries: np.ndarray) -> Iterator[Scan]:
        """The `Scan` of each of some `unit` rows. The next may overwrite it."""
        if self.codes and len(queries) <= _FEW_QUERIES:
            yield from map(self.codes.scan, queries)
            return
        count = max(1, min(len(queries), _QUERIES_AT_ONCE, _SCORES_AT_ONCE // len(self.rows)))
        similarities = np.empty((count, len(self.rows)), np.float32)
        for batch in np.split(queries, range(count, len(queries), count)):
            floats = batch.astype(np.float32)
            for some in row_chunks(len(self.rows), 8 * queries.shape[1], "Comparing"):
                values = self.features[self.rows[some]].astype(np.float32, copy=False)
                similarities[: len(batch), some] = floats @ values.T / self.lengths[some]
            yield from (Scan(query, row, _FLOAT_ERROR) for query, row in zip(batch, similarities, strict=False))

    def best(self, scan: Scan, k: int) -> tuple[np.ndarray, np.ndarray]:
        """All positions that could be among the first `k`, and their exact similarities, highest first."""
        least = np.partition(scan.similarities, -k)[-k] - 2 * scan.margin
        found = np.flatnonzero(scan.similarities > least)  # never those at minus infinity
        chunks = np.split(self.rows[found], range(_EXACT_AT_ONCE, len(found), _EXACT_AT_ONCE))
        values = (self.features[rows].astype(np.float64) for rows in chunks)
        exact = np.concatenate([np.einsum("ij,j->i", each, scan.query) / _lengths("", each) for each in values])
        order = (-exact).argsort(kind="stable")
        return found[order], exact[order]


def unit(name: str, features: np.ndarray) -> np.ndarray:
    """Rows of length 1, in float64. A row of zeros stays so."""
    values = features.astype(np.float64)
    return values / _lengths(name, values)[:, None]


def _lengths(name: str, values: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values))
    if not np.isfinite(lengths).all():
        raise InputError(f"{name} has NaN or infinite features. Use an earlier checkpoint, or another encoder.")
    return np.where(lengths > 0, lengths, 1)


def _rounded(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row as multiples of its own step, and those steps."""
    steps = np.abs(values).max(1).clip(1e-20) / 127
    return np.rint(values / steps[:, None]).astype(np.int8), steps
