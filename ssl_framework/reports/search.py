"""The result of `search`: as a .csv file, as a page of pictures, and as a summary."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ssl_framework.errors import setting
from ssl_framework.evaluation.search import Collection, Found
from ssl_framework.reports import formats
from ssl_framework.reports.pictures import printable, thumbnail_of
from ssl_framework.reports.result import Document, writable_folder
from ssl_framework.storage.locations import Place
from ssl_framework.storage.plain_files import as_text, write_csv

_PICTURED_QUERIES, _PICTURED_OF_EACH, _PRINTED = 30, 11, 10
_LISTS = {"queries", "query_classes", "paths", "classes", "similarities"}


class Neighbours(Document):
    """The result of `search`, with a row for each query that could be read. The scores are None without labels.

    Attributes:
        queries: Each query's absolute path, or its position if it has no file of its own.
        query_classes: The name of each query's class, or "".
        paths: For each query, the paths of the `k` nearest images, nearest first.
        classes: The names of their classes, or "".
        similarities: (queries, k) cosine similarities.
        k: As asked for, or the number of `images` if that is less.
        images: How many were searched.
        scored: How many queries have a match, which is another image of their class, outside their group.
        recall_at_1: The share of those whose nearest image is a match.
        recall: The share of those with a match among the nearest `k`.
        precision: The share of matches among the nearest `k`.
        mean_average_precision: mAP, over the ranking of all labelled images.
        baseline: The `recall_at_1` and `precision` of a random order.
        cautions: What to know before trusting the result.
    """

    def __init__(self, collection: Collection, queries: Collection, found: Found) -> None:
        everyone = np.arange(len(queries))
        self.queries, self.query_classes = queries.paths_at(everyone), queries.classes_at(everyone)
        self.paths = list(map(collection.paths_at, found.positions))
        self.classes = list(map(collection.classes_at, found.positions))
        self.similarities = found.similarities
        self.k, self.images, self.scored = found.positions.shape[1], len(collection), len(found.scores)
        means: list[float | None] = np.mean(found.scores, 0).tolist() if self.scored else [None] * 5
        self.recall_at_1, self.recall, self.precision, self.mean_average_precision, self.baseline = means
        self.cautions = list(dict.fromkeys(self._cautions(collection, queries)))
        self._is_own = found.is_own
        # Spread out, as queries often come class by class. The images are read only if they are shown.
        self._shown = np.linspace(0, len(queries) - 1, min(len(queries), _PICTURED_QUERIES)).round().astype(int)
        self._asked = queries.images_at(self._shown)
        self._found = collection.images_at(found.positions[self._shown, :_PICTURED_OF_EACH].ravel())

    def save(self, out: Place) -> None:
        """Write neighbours.csv, search.html and search.json."""
        folder = writable_folder(out)
        rows = (
            [as_text(query), rank, as_text(path), f"{similarity:.6f}", as_text(own), as_text(name)]
            for query, rank, path, similarity, own, name in self._rows()
        )
        header = ["query", "rank", "path", "similarity", "query_class", "class"]
        names = chain(self.queries, self.query_classes, *self.paths, *self.classes)
        write_csv(folder / "neighbours.csv", header, rows, names)
        self._write(folder, "search", "Nearest images")

    def _content(self) -> dict[str, Any]:
        return {name: value for name, value in super()._content().items() if name not in _LISTS}

    def _rows(self) -> Iterator[tuple[str, int, str, float, str, str]]:
        for n, (query, own) in enumerate(zip(self.queries, self.query_classes, strict=True)):
            for rank, similarity in enumerate(self.similarities[n].tolist()):
                yield query, rank + 1, self.paths[n][rank], similarity, own, self.classes[n][rank]

    def _cautions(self, collection: Collection, queries: Collection) -> Iterator[str]:
        if collection.classes and (left := sum(map(bool, self.query_classes)) - self.scored):
            yield (
                f"Not scored: {_count(left, 'labelled query', 'labelled queries')}. The data has no image with the "
                "same class name, other than the query and its group."
            )
        if len({side.decoding.ends for side in (collection, queries)} - {None}) > 1:
            yield (
                "The data and the queries were embedded with different values as black and white, which can change the "
                f"neighbours. Embed both with one {setting('value_range')}, or give the queries as images."
            )
        for side in (collection, queries):
            if side.images is None and side.signature is None and collection is not queries:
                yield f"{side.name} doesn't record its encoder, so only its width was checked. Embed it again."

    def _summary(self) -> str:
        among, queries = _count(self.images, "image", "images"), _count(len(self.queries), "query", "queries")
        found = f"Ranked all {among}" if self.k == self.images else f"Found the nearest {self.k:,} of {among}"
        return f"{found} for {queries}."

    def _scores(self) -> tuple[list[str], list[list[str]]]:
        scores = {"Recall@1": self.recall_at_1, f"Recall@{self.k}": self.recall, f"Precision@{self.k}": self.precision}
        scores |= {"mAP": self.mean_average_precision}
        return ["Scored queries", *scores], [[f"{self.scored:,}", *(f"{score:.1%}" for score in scores.values())]]

    def _meaning(self) -> str:
        return (
            "Recall@k is the share of queries with an image of their class among the nearest k. A random order would "
            f"have a recall@1 of {self.baseline:.1%}. The query itself, its group and unlabelled images don't count."
        )

    def _text(self) -> str:
        first = islice(self._rows(), min(self.k, _PRINTED))
        rows = [[_short(path), printable(name), f"{similarity:.3f}"] for _, _, path, similarity, _, name in first]
        title = "Nearest to the first query" if len(self.queries) > 1 else "Nearest"
        parts = [self._summary(), formats.text_table([title, "Class" * any(self.classes[0]), "Similarity"], rows, 2)]
        if self.scored:
            parts += [formats.text_table(*self._scores()), formats.paragraphs([self._meaning()])]
        return "\n".join(filter(None, [*parts, formats.paragraphs(self.cautions)]))

    def _html(self) -> Iterator[str]:
        yield formats.text("p", self._summary())
        yield from formats.findings(self.cautions)
        if self.scored:
            yield formats.table(*self._scores()) + formats.note(self._meaning())
            if self._is_own[self._shown].any():
                yield formats.note("Below, (own) marks the query itself and the images of its group.")
        each = min(self.k, _PICTURED_OF_EACH)
        if len(self._shown) < len(self.queries) or each < self.k:
            queries = _count(len(self._shown), "query", "queries")
            yield formats.note(f"Shown here: the nearest {each} for {queries}. neighbours.csv lists all.")
        for place, n in enumerate(self._shown.tolist()):
            pictures = [(thumbnail_of(self._asked, place), ["Query", self.query_classes[n], _short(self.queries[n])])]
            pictures += [
                (thumbnail_of(self._found, place * each + rank), self._caption(n, rank)) for rank in range(each)
            ]
            yield formats.text("h2", f"Query {n + 1:,}") + formats.gallery(pictures)

    def _caption(self, n: int, rank: int) -> list[str]:
        own, name = self.query_classes[n], self.classes[n][rank]
        mark = "" if not (own and name) else "(own)" if self._is_own[n, rank] else "✓" if own == name else "✗"
        return [f"{self.similarities[n, rank]:.3f}", f"{name} {mark}", _short(self.paths[n][rank])]


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _short(path: str) -> str:
    return printable(Path(path).name)
