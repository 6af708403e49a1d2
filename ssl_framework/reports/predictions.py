"""The result of `predict`: as a .csv file, and as a summary."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ssl_framework.evaluation.familiar import FALSE_ALARMS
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
        unfamiliar: From a model of `learn`: (N,) booleans for the images that are unlike all it was fitted on.
    """

    paths: list[str]
    classes: list[str]
    confidences: np.ndarray
    probabilities: dict[str, np.ndarray] | None = None
    unfamiliar: np.ndarray | None = None

    def save(self, out: Place) -> None:
        """Write a .csv file."""
        each = self.probabilities or {}
        marks = {} if self.unfamiliar is None else {"unfamiliar": self.unfamiliar.astype(int)}
        rows = (
            [
                as_text(path),
                as_text(name),
                share,
                *(f"{p[n]:.4f}" for p in each.values()),
                *(m[n] for m in marks.values()),
            ]
            for n, (path, name, share) in enumerate(self._rows())
        )
        header = ["path", "class", "confidence", *(f"p({name})" for name in each), *marks]
        write_csv(writable_file(out, [".csv"]), header, rows, chain(self.paths, self.classes, each))

    def _rows(self, count: int | None = None) -> Iterator[tuple[str, str, str]]:
        shares = (f"{share:.4f}" for share in self.confidences[:count])
        return zip(self.paths[:count], self.classes[:count], shares, strict=True)

    def _counts(self) -> list[list[str]]:
        counts = {name: int((column > 0.5).sum()) for name, column in (self.probabilities or {}).items()}
        return [[name, f"{count:,}"] for name, count in Counter(counts or self.classes).most_common(2 * _SHOWN)]

    def _warnings(self) -> list[str]:
        if self.unfamiliar is None or not (count := int(self.unfamiliar.sum())):
            return []
        return [
            f"Marked as unfamiliar: {count:,} of {len(self.paths):,} images, which are unlike all that the model was "
            f"fitted on. Don't trust their classes. About {FALSE_ALARMS:.0%} of usual images are marked by chance."
        ]

    def _text(self) -> str:
        table = formats.text_table(["Commonest classes", "Images"], self._counts())
        return "\n".join(filter(None, [table, formats.paragraphs(self._warnings())]))

    def _html(self) -> Iterator[str]:
        yield from formats.findings(self._warnings())
        yield formats.table([f"The first of {len(self.paths):,} images", "Class", "Confidence"], self._rows(_SHOWN))
        yield formats.table(["Commonest classes", "Images"], self._counts())
