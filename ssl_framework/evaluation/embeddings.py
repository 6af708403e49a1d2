"""Writing the features of any number of images, with few of them in memory at a time."""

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
from ssl_framework.evaluation.tables import as_text, write_csv
from ssl_framework.types import Batch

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
    names = [*map(as_text, classes), ""]  # the last is that of the label -1
    lines = (
        [as_text(name), label, names[label], *np.frombuffer(features, "<f4").astype(str)]
        for name, label, features in zip(rows.names(), rows.labels.tolist(), rows.features(), strict=True)
    )
    header = ["path", "label", "class", *(f"f{number}" for number in range(rows.dim))]
    write_csv(path, header, progress(lines, "Writing"), chain(rows.names(), classes))
