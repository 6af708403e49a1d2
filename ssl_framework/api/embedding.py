"""`embed`: the features of any number of images."""

import math
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssl_framework.api.inputs import Encoder, Images, choose_device, open_encoder
from ssl_framework.api.results import Place, Result, writable_file
from ssl_framework.atomic import replacing, writing
from ssl_framework.console import announce, progress
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source, base_of
from ssl_framework.data.sources.columns import Column, Table
from ssl_framework.evaluation import Features, formats, pictures
from ssl_framework.evaluation.features import encoded_batches
from ssl_framework.seeding import seeded_permutation

_ROWS_AT_ONCE = 64
_DRAWN = 2000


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
    """

    features: np.ndarray
    labels: np.ndarray
    paths: list[str]
    splits: list[str]
    classes: list[str]
    skipped: int
    patches: np.ndarray | None = None
    base: str | None = None

    def save(self, out: Place) -> None:
        """Write a .npz or .csv file."""
        file = writable_file(out, _suffixes(self.patches is not None))
        with replacing(file) as partial:
            (self._write_csv if file.suffix.lower() == ".csv" else self._write_npz)(partial)

    def _write_npz(self, file: Path) -> None:
        """A few rows at a time. `np.savez` would first copy all the paths into one array."""
        with zipfile.ZipFile(file, "w") as archive:
            for name in ("features", "labels", "paths", "splits", "classes", "patches", "base"):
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
        names = [*map(formats.as_text, self.classes), ""]  # the last is that of the label -1
        lines = (
            [formats.as_text(path), label, names[label], *features.astype(str)]
            for path, label, features in zip(self.paths, self.labels.tolist(), self.features, strict=True)
        )
        header = ["path", "label", "class", *(f"f{number}" for number in range(self.features.shape[1]))]
        formats.write_csv(file, header, progress(lines, "Writing"), chain(self.paths, self.classes))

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


def embed(
    encoder: Encoder,
    data: Source,
    *,
    out: Place | None = None,
    split: str | None = None,
    patches: bool = False,
    image_size: int | None = None,
    backbone: str | None = None,
    backbone_args: dict[str, Any] | None = None,
    crop_share: float | None = None,
    labels: bool | None = None,
    value_range: tuple[float, float] | None = None,
    path_column: Column | None = None,
    label_column: Column | None = None,
    split_column: Column | None = None,
    image_folder: Place | None = None,
    data_root: Place | None = None,
    device: str | None = None,
) -> Embeddings:
    """Compute the features of every image, with its label and path.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: A dataset's name, a folder, a manifest, an array file or tar shards.
        out: A .npz or .csv file to write.
        split: Only this part of the data, such as train or test. By default all parts.
        patches: Also compute the features of each patch, or of each cell of the last feature map.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        backbone_args: Arguments of the network, such as {num_heads: 12}. mean and std replace its normalisation.
        crop_share: The share of an image's shorter side to keep, up to 1. By default the encoder's own.
        labels: Whether a folder's subfolders are classes. By default its layout decides.
        value_range: The values that become black and white in deep images. By default the encoder's own.
        path_column: A table's column of images, by title or number. By default its content decides.
        label_column: A table's column of labels. By default the one called label, class, category or target.
        split_column: A table's column that says train, val or test.
        image_folder: The folder that has a table's images. By default the table's own.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.
    """
    file = None if out is None else writable_file(out, _suffixes(patches), data)
    network = open_encoder(encoder, image_size, backbone, backbone_args, crop_share).to(choose_device(device))
    table = Table(path_column, label_column, split_column, image_folder)
    source = Images(data, labels, value_range, data_root, split, table=table).split_as_for(encoder)
    parts, classes = source.parts(network)
    grid = network.patch_shape() if patches else (0, 0, 0)
    width = network.dim + math.prod(grid)  # an image's patches follow its pooled features in one row
    if patches:
        size = 4 * width * sum(map(len, parts.values()))
        announce(f"With {grid[0]} x {grid[1]} patches of {grid[2]:,}, the features take {size / 1e6:,.0f} MB.")
    arrived: list[tuple[int, int, int]] = []  # (part, index, label)

    def chunks() -> Iterator[np.ndarray]:
        for part, images in enumerate(parts.values()):
            for features, indices in encoded_batches(network, loader_for(network, images), patches=patches):
                arrived.extend((part, *pair) for pair in zip(indices.tolist(), features.labels.tolist(), strict=True))
                yield features.values.numpy()

    features = _joined(chunks(), width, file)
    if arrived != (rows := sorted(arrived)):  # shards are read interleaved
        order = sorted(range(len(rows)), key=arrived.__getitem__)
        features = _joined((features[row : row + 1] for row in order), width, file)
    titles, namers = list(parts), [images.namer(title) for title, images in parts.items()]
    paths, splits = [namers[part](index) for part, index, _ in rows], [titles[part] for part, *_ in rows]
    numbers = np.array([label for *_, label in rows], np.int64)
    pooled, cells = features[:, : network.dim], features[:, network.dim :].reshape(-1, *grid) if patches else None
    skipped, base = sum(map(len, parts.values())) - len(rows), base_of(data, table) if source.by_name else None
    result = Embeddings(pooled, numbers, paths, splits, list(classes), skipped, cells, base)
    if file is not None:
        result.save(file)
    return result


def _suffixes(with_patches: bool) -> list[str]:
    return [".npz"] if with_patches else [".npz", ".csv"]


def _joined(chunks: Iterable[np.ndarray], width: int, out: Path | None) -> np.ndarray:
    """The rows as one array. If there is an `out`, they are kept in a temporary file beside it and not in memory."""
    if out is None:
        return np.concatenate(list(chunks))
    with writing(out), tempfile.TemporaryFile(dir=out.parent) as spool:
        spool.writelines(chunk.tobytes() for chunk in chunks)
        spool.flush()
        return np.asarray(np.memmap(spool, np.float32, "c")).reshape(-1, width)
