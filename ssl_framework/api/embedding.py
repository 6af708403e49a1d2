"""`embed`: the features of any number of images."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from ssl_framework.api.features import open_encodings
from ssl_framework.api.inputs import Encoder, Images
from ssl_framework.api.options import FeatureOptions
from ssl_framework.api.spool import Spool, spool_beside
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data import Decoding, Split
from ssl_framework.data.loader import loader_for
from ssl_framework.data.seen import marked
from ssl_framework.data.sources import Source, base_of
from ssl_framework.distributed import from_all_ranks, rank, waiting_patiently
from ssl_framework.errors import InputError, require_known, setting
from ssl_framework.evaluation.features import encoded_batches, features_key, signature_of
from ssl_framework.options import takes
from ssl_framework.reports.embeddings import Embeddings, suffixes
from ssl_framework.reports.result import writable_file
from ssl_framework.storage.locations import Place

_PRECISIONS = {"32-true": None, "16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
_COLUMNS = {"groups": "groups", "trained_on": "seen"}


@takes(FeatureOptions)
def embed(
    encoder: Encoder,
    data: Source,
    *,
    out: Place | None = None,
    split: str | None = None,
    patches: bool = False,
    precision: str = "32-true",
    **options: Unpack[FeatureOptions],
) -> Embeddings:
    """Compute the features of every image, with its label and path.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: A dataset's name, a folder, a manifest, an array file, tar shards, an image or a list of images.
        out: A .npz or .csv file to write. If the job is killed, the same call goes on from where it was.
        split: Only this part of the data, such as train or test. By default all parts.
        patches: Also compute the features of each patch, or of each cell of the last feature map.
        precision: 32-true, or 16-mixed or bf16-mixed, which are meant for a GPU. The features are saved as float32.
    """
    require_known("precision", precision, _PRECISIONS)
    file = None if out is None else writable_file(out, suffixes(patches), data)
    (source,) = open_encodings([encoder], Images(data, options, split))
    network, images = source.network.to(source.device), source.images
    parts, classes = images.parts(network)
    grid = network.patch_shape() if patches else (0, 0, 0)
    count, width = sum(map(len, parts.values())), network.dim + math.prod(grid)  # patches follow the pooled features
    if patches:
        megabytes = 4 * width * count / 1e6
        announce(f"With {grid[0]} x {grid[1]} patches of {grid[2]:,}, the features take {megabytes:,.0f} MB.")
    with _spool(file, network, parts.values(), width, precision) as spool:
        with torch.autocast(source.device.type, _PRECISIONS[precision], enabled=precision != "32-true"):
            _encode_the_rest(network, parts.values(), patches, spool, keeps=file is None or rank() == 0)
        values, rows = spool.in_order(), np.sort(spool.numbers())
        result = Embeddings(
            values[:, : network.dim],
            torch.cat([part.labels for part in parts.values()]).numpy()[rows],
            *_paths_and_parts(parts, rows),
            classes=list(classes),
            skipped=count - len(rows),
            patches=values[:, network.dim :].reshape(-1, *grid) if patches else None,
            base=base_of(data, images.table) if images.by_name else None,
            **_columns(parts.values(), network, rows) | _how_encoded(network, images.decoding(network)),
        )
        if file is not None and rank() == 0:
            result.save(file)
    return result


def _spool(
    file: Path | None, network: Backbone, parts: Iterable[Split], width: int, precision: str
) -> AbstractContextManager[Spool]:
    """The first rank collects the rows beside `file`, under a digest of all that decides them."""
    with waiting_patiently():  # for the first rank to look at each file
        if file is None or rank() != 0:
            return nullcontext(Spool(width))
        keys = [features_key(network, images, precision) for images in parts]
        return spool_beside(file, hashlib.sha256(repr([keys, width]).encode()).hexdigest()[:16], width)


def _encode_the_rest(network: Backbone, parts: Iterable[Split], patches: bool, spool: Spool, keeps: bool) -> None:
    """Add the images that the first rank's `spool` lacks, numbered through all parts. All ranks share the work."""
    done, start = torch.from_numpy(from_all_ranks(spool.numbers())[0]), 0
    if len(done):
        announce(f"Going on from the {len(done):,} images that an earlier job had encoded.")
    for images in parts:
        is_done = torch.isin(torch.arange(start, start + len(images)), done)
        # One finished image is encoded again: if all the others are unreadable, a loader would refuse the part.
        wanted = (~is_done).index_fill(0, is_done.nonzero()[:1, 0], True).nonzero()[:, 0]
        rest = images if len(wanted) == len(images) else images.subset(wanted)
        for features, indices in encoded_batches(network, loader_for(network, rest), patches=patches):
            if torch.is_autocast_enabled(network.mean.device.type) and not features.are_finite():
                raise InputError(f"The features overflow in 16 bits. Set {setting('precision', '32-true')}.")
            if keeps:
                is_new = ~is_done[wanted[indices]]
                spool.add((start + wanted[indices][is_new]).numpy(), features.values[is_new].numpy())
        start += len(images)


def _how_encoded(network: Backbone, decoding: Decoding) -> dict[str, Any]:
    """What `search` needs in order to encode more images in the same way."""
    ends = {"value_range" if decoding.value_range else "chosen_range": np.array(decoding.ends)} if decoding.ends else {}
    return {"signature": np.array(signature_of(network), np.float32), **ends}


def _columns(parts: Iterable[Split], network: Backbone, rows: np.ndarray) -> dict[str, Any]:
    """The groups of the `rows`, and which the network was trained on, where there are any."""
    parts = [marked(part, network.trained_on) for part in parts]
    columns = {key: torch.cat([part.column(name) for part in parts]) for key, name in _COLUMNS.items()}
    return {key: column.numpy()[rows] for key, column in columns.items() if column.any()}


def _paths_and_parts(parts: Mapping[str, Split], rows: np.ndarray) -> tuple[list[str], list[str]]:
    """Each row's path and the name of its part. The images are numbered through all parts."""
    paths, titles, start = list[str](), list[str](), 0
    for title, images in parts.items():
        own = rows[(start <= rows) & (rows < start + len(images))] - start
        paths += map(images.namer(title), own.tolist())
        titles += [title] * len(own)
        start += len(images)
    return paths, titles
