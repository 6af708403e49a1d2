"""What a `source` means: a dataset's name or a folder."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from ssl_framework.console import announce
from ssl_framework.data.datasets import DATASETS, open_dataset
from ssl_framework.data.folders import open_folder
from ssl_framework.data.splits import Splits
from ssl_framework.errors import InputError, did_you_mean
from ssl_framework.types import UNLABELLED

DEFAULT_ROOT = "~/.cache/ssl-framework"


def open_source(source: str | os.PathLike[str], root: str = DEFAULT_ROOT, labels: bool | None = None) -> Splits:
    """The splits of a named dataset, kept under `root`, or of a folder. `labels=False` ignores any labels."""
    if not (isinstance(source, str) and source in DATASETS):
        return open_folder(_folder(source), labels)
    if Path(source).is_dir():
        announce(f"{source!r} names a dataset. For the folder of that name here, write ./{source}.")
    splits = open_dataset(source, Path(root).expanduser())
    if labels is False:
        train, val = (replace(s, labels=torch.full_like(s.labels, UNLABELLED)) for s in (splits.train, splits.val))
        return Splits(train, val, [])
    return splits


def _folder(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if os.fspath(source) and path.is_dir():
        return path.absolute()
    if path.is_file():
        raise InputError(
            f"{source} is a file, but the source must be a folder of images. Unpack it, or give its folder."
        )
    neighbours = [str(other) for other in path.parent.glob("*") if other.is_dir()]
    near = did_you_mean(path.name, DATASETS) if path.name == os.fspath(source) else ""
    raise InputError(
        f"There is no folder {os.fspath(source)!r}.{near or did_you_mean(str(path), neighbours, cutoff=0.9)} "
        f"Give a folder of images or one of: {', '.join(DATASETS)}."
    )
