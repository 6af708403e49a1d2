"""`embed`: the features of any number of images."""

import hashlib
import math
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ssl_framework.api.inputs import Encoder, Images, choose_device, open_encoder
from ssl_framework.api.results import Place, Result, writable_file
from ssl_framework.api.spool import Spool, spool_beside
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce, progress
from ssl_framework.data import Split
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source, base_of
from ssl_framework.data.sources.columns import Column, Table
from ssl_framework.distributed import from_all_ranks, rank, waiting_patiently
from ssl_framework.evaluation import Features, formats, pictures
from ssl_framework.evaluation.features import encoded_batches, features_key
from ssl_framework.seeding import seeded_permutation
from ssl_framework.storage.atomic import replacing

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
        out: A .npz or .csv file to write. If the job is killed, the same call goes on from where it was.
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
        device: cpu, cuda, cuda:N or mps. By default a CUDA GPU if there is one.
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
    keeping: AbstractContextManager[Spool] = nullcontext(Spool(width))
    with waiting_patiently():  # for the first rank to look at each file
        if file is not None and rank() == 0:
            keys = [features_key(network, images, "32-true") for images in parts.values()]
            keeping = spool_beside(file, hashlib.sha256(repr([keys, width]).encode()).hexdigest()[:16], width)
    with keeping as spool:
        _encode_the_rest(network, parts.values(), patches, spool, keeps=file is None or rank() == 0)
        features, rows = spool.in_order(), np.sort(spool.numbers())
        paths, splits, start = list[str](), list[str](), 0
        for title, images in parts.items():
            own = rows[(start <= rows) & (rows < start + len(images))] - start
            paths += map(images.namer(title), own.tolist())
            splits, start = splits + [title] * len(own), start + len(images)
        numbers = torch.cat([images.labels for images in parts.values()]).numpy()[rows]
        pooled, cells = features[:, : network.dim], features[:, network.dim :].reshape(-1, *grid) if patches else None
        base = base_of(data, table) if source.by_name else None
        result = Embeddings(pooled, numbers, paths, splits, list(classes), start - len(rows), cells, base)
        if file is not None and rank() == 0:
            result.save(file)
    return result


def _encode_the_rest(network: Backbone, parts: Iterable[Split], patches: bool, spool: Spool, keeps: bool) -> None:
    """Add the images that the first rank's `spool` lacks, numbered through all parts. All ranks share the work."""
    done, start = torch.from_numpy(from_all_ranks(spool.numbers())[0]), 0
    if len(done):
        announce(f"Going on from the {len(done):,} images that an earlier job had encoded.")
    for images in parts:
        is_done = torch.isin(torch.arange(start, start + len(images)), done)
        # Those that are missing may all be unreadable, which a loader takes for a lost source. So one goes again.
        wanted = (~is_done).index_fill(0, is_done.nonzero()[:1, 0], True).nonzero()[:, 0]
        rest = images if len(wanted) == len(images) else images.subset(wanted)
        for features, indices in encoded_batches(network, loader_for(network, rest), patches=patches):
            if keeps:
                is_new = ~is_done[wanted[indices]]
                spool.add((start + wanted[indices][is_new]).numpy(), features.values[is_new].numpy())
        start += len(images)


def _suffixes(with_patches: bool) -> list[str]:
    return [".npz"] if with_patches else [".npz", ".csv"]
