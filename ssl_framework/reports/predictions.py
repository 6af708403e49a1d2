"""The result of `predict`: as a .csv file, and as a summary."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ssl_framework.reports import formats
from ssl_framework.reports.result import Result, writable_file
from ssl_framework.storage.locations import Place
from ssl_framework.storage.plain_files import as_text, write_csv

_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Predictions(Result):
    """The result of `predict`, with a row for each image.

    Attributes:
        paths: Each image's absolute path, or its position if it has no file of its own.
        classes: The name of the class that each is given. A multi-label classifier's are joined by "|".
        confidences: (N,) probabilities that those are right.
        probabilities: From a multi-label classifier: each class's (N,) probabilities, by its name.
    """

    paths: list[str]
    classes: list[str]
    confidences: np.ndarray
    probabilities: dict[str, np.ndarray] | None = None

    def save(self, out: Place) -> None:
        """Write a .csv file."""
        each = self.probabilities or {}
        rows = (
            [as_text(path), as_text(name), share, *(f"{column[n]:.4f}" for column in each.values())]
            for n, (path, name, share) in enumerate(self._rows())
        )
        header = ["path", "class", "confidence", *(f"p({name})" for name in each)]
        write_csv(writable_file(out, [".csv"]), header, rows, chain(self.paths, self.classes, each))

    def _rows(self, count: int | None = None) -> Iterator[tuple[str, str, str]]:
        shares = (f"{share:.4f}" for share in self.confidences[:count])
        return zip(self.paths[:count], self.classes[:count], shares, strict=True)

    def _counts(self) -> list[list[str]]:
        counts = {name: int((column > 0.5).sum()) for name, column in (self.probabilities or {}).items()}
        return [[name, f"{count:,}"] for name, count in Counter(counts or self.classes).most_common(2 * _SHOWN)]

    def _text(self) -> str:
        return formats.text_table(["Commonest classes", "Images"], self._counts())

    def _html(self) -> Iterator[str]:
        yield formats.table([f"The first of {len(self.paths):,} images", "Class", "Confidence"], self._rows(_SHOWN))
        yield formats.table(["Commonest classes", "Images"], self._counts())
