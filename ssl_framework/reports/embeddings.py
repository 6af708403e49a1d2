"""The result of `embed`: as an .npz or .csv file, and as a summary with a picture."""

import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from ssl_framework.console import progress
from ssl_framework.evaluation import Features
from ssl_framework.reports import formats, pictures
from ssl_framework.reports.result import Result, writable_file
from ssl_framework.seeding import seeded_permutation
from ssl_framework.storage.locations import Place
from ssl_framework.storage.plain_files import as_text, write_csv
from ssl_framework.storage.user_files import saving

_ROWS_AT_ONCE = 64
_DRAWN = 2000
_SAVED = ("features", "labels", "paths", "splits", "classes", "patches", "base", "groups", "trained_on")
_OF_THE_ENCODER = ("signature", "value_range", "chosen_range")


@dataclass(frozen=True, eq=False, repr=False)
class Embeddings(Result):
    """The result of `embed`, with a row for each image.

    Attributes:
        features: (N, dim) float32. They are memory-mapped if `embed` was given `out`.
        labels: (N,) indices into `classes`, with -1 for no label.
        paths: Each image's absolute path, or its position if it has no file of its own.
        splits: The part of the data that each is from, such as train or test.
        classes: The names of the labels.
        skipped: How many images couldn't be read.
        patches: With `patches=True`, (N, rows, columns, width) float32 features of each image's patches.
        base: Where the source was. If images must be held out, their paths from there on decide which.
        groups: If the source has groups, (N,) numbers that the images of a group share, with 0 for none.
        trained_on: If the encoder was trained on some of the images, (N,) booleans that mark those.
        signature: The encoder's (dim,) features of a fixed pattern, by which `search` notices another encoder.
        value_range: If it was set, the (black, white) that deep images were read with. `search` reads its queries so.
        chosen_range: The same, if it was chosen from their values.
    """

    features: np.ndarray
    labels: np.ndarray
    paths: list[str]
    splits: list[str]
    classes: list[str]
    skipped: int
    patches: np.ndarray | None = None
    base: str | None = None
    groups: np.ndarray | None = None
    trained_on: np.ndarray | None = None
    signature: np.ndarray | None = None
    value_range: np.ndarray | None = None
    chosen_range: np.ndarray | None = None

    def save(self, out: Place) -> None:
        """Write a .npz or .csv file."""
        file = writable_file(out, suffixes(self.patches is not None))
        (self._write_csv if file.suffix.lower() == ".csv" else self._write_npz)(file)

    def _write_npz(self, file: Path) -> None:
        """A few rows at a time. `np.savez` would first copy all the paths into one array."""
        with saving(file) as partial, zipfile.ZipFile(partial, "w") as archive:
            for name in (*_SAVED, *_OF_THE_ENCODER):
                if (rows := getattr(self, name)) is None:
                    continue
                rows = [rows] if isinstance(rows, str) else rows
                dtype = f"<U{max(map(len, rows), default=1)}" if isinstance(rows, list) else rows.dtype.str
                header = {"descr": dtype, "fortran_order": False, "shape": getattr(rows, "shape", (len(rows),))}
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array_header_1_0(member, header)
                    for start in range(0, len(rows), _ROWS_AT_ONCE):
                        member.write(np.array(rows[start : start + _ROWS_AT_ONCE], dtype).tobytes())

    def _write_csv(self, file: Path) -> None:
        names = [*map(as_text, self.classes), ""]  # the last is that of the label -1
        lines = (
            [as_text(path), label, names[label], *features.astype(str)]
            for path, label, features in zip(self.paths, self.labels.tolist(), self.features, strict=True)
        )
        header = ["path", "label", "class", *(f"f{number}" for number in range(self.features.shape[1]))]
        write_csv(file, header, progress(lines, "Writing"), chain(self.paths, self.classes))

    def _text(self) -> str:
        skipped = f", and {self.skipped:,} images skipped" if self.skipped else ""
        patches = "" if self.patches is None else " and {} x {} patches of {:,}".format(*self.patches.shape[1:])
        return f"{self.features.shape[1]:,} features{patches} of {len(self.paths):,} images{skipped}"

    def _html(self) -> Iterator[str]:
        yield formats.text("p", self._text())
        yield formats.table(["Split", "Images"], ([name, f"{n:,}"] for name, n in Counter(self.splits).items()))
        rows = seeded_permutation(len(self.paths), 0)[:_DRAWN].sort().values.numpy()
        drawn = Features(torch.from_numpy(self.features[rows]).nan_to_num(0, 0, 0), torch.from_numpy(self.labels[rows]))
        yield formats.image(pictures.embedding(drawn, self.classes, "images"), "The first two principal components")


def suffixes(with_patches: bool) -> list[str]:
    return [".npz"] if with_patches else [".npz", ".csv"]
