"""Writing the features of any number of images, with few of them in memory at a time."""

import csv
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np

from ssl_framework.atomic import replacing
from ssl_framework.backbones import Backbone
from ssl_framework.console import progress
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.types import UNLABELLED, Batch

Part = tuple[Iterable[Batch], Callable[[int], str]]
"""Some batches, and the name of the image at each of their indices."""

_CHUNK = 1024


def write_embeddings(out: Path, encoder: Backbone, parts: Sequence[Part], classes: Sequence[str]) -> int:
    """Write a .npz or .csv file, in the order of the parts and their indices. Returns the number of images."""
    with replacing(out) as partial, tempfile.TemporaryFile(dir=out.parent) as spool:
        rows = _spooled(encoder, parts, spool)
        (_write_csv if out.suffix.lower() == ".csv" else _write_npz)(partial, rows, classes)
    return len(rows.labels)


@dataclass
class _Rows:
    """Features in `spool` as they arrived. Everything else is in the file's order."""

    spool: IO[bytes]
    dim: int
    places: np.ndarray
    labels: np.ndarray
    indices: list[tuple[Callable[[int], str], np.ndarray]]

    def features(self) -> Iterator[bytes]:
        for place in self.places:
            self.spool.seek(int(place) * 4 * self.dim)
            yield self.spool.read(4 * self.dim)

    def names(self) -> Iterator[str]:
        return (name(int(index)) for name, indices in self.indices for index in indices)


def _spooled(encoder: Backbone, parts: Sequence[Part], spool: IO[bytes]) -> _Rows:
    places, labels, named, start = [], [], [], 0
    for batches, name in parts:
        arrived: list[int] = []
        known: list[int] = []
        for features, indices in encoded_batches(encoder, batches):
            spool.write(features.values.numpy().astype("<f4").tobytes())
            arrived += indices.tolist()
            known += features.labels.tolist()
        order = np.argsort(arrived)
        places.append(start + order)
        labels.append(np.array(known, np.int64)[order])
        named.append((name, np.array(arrived)[order]))
        start += len(order)
    return _Rows(spool, encoder.dim, np.concatenate(places), np.concatenate(labels), named)


def _write_npz(path: Path, rows: _Rows, classes: Sequence[str]) -> None:
    count, text = len(rows.labels), f"<U{max(map(len, rows.names()), default=1)}"
    names, class_names = rows.names(), np.array(classes, str)
    name_chunks = (np.array(chunk, text).tobytes() for chunk in iter(lambda: list(islice(names, _CHUNK)), []))
    arrays: dict[str, tuple[str, tuple[int, ...], Iterable[bytes]]] = {
        "features": ("<f4", (count, rows.dim), rows.features()),
        "labels": ("<i8", (count,), [rows.labels.astype("<i8").tobytes()]),
        "paths": (text, (count,), name_chunks),
        "classes": (class_names.dtype.str, class_names.shape, [class_names.tobytes()]),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, (dtype, shape, chunks) in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
                member.writelines(chunks)


def _write_csv(path: Path, rows: _Rows, classes: Sequence[str]) -> None:
    # A spreadsheet needs the byte-order mark to read anything but ASCII, and other programs trip over it.
    is_ascii = all(map(str.isascii, chain(rows.names(), classes)))
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "class", *(f"f{number}" for number in range(rows.dim))])
        lines = zip(rows.names(), rows.labels.tolist(), rows.features(), strict=True)
        for name, label, features in progress(lines, "Writing"):
            known = "" if label == UNLABELLED else classes[label]
            writer.writerow([as_text(name), label, as_text(known), *np.frombuffer(features, "<f4").astype(str)])


def as_text(name: str) -> str:
    """A name that a spreadsheet won't take for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name
