"""Opens a `source`. Each kind of source has a module that lists its images as a `Catalog`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from ssl_framework.console import announce
from ssl_framework.data.catalog import Catalog
from ssl_framework.data.inspection import on_one_scale
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources.arrays import named_arrays, open_arrays, open_arrays_in_memory
from ssl_framework.data.sources.datasets import DATASETS, open_dataset
from ssl_framework.data.sources.folders import open_folder
from ssl_framework.data.sources.manifests import open_manifest
from ssl_framework.data.sources.shards import SUFFIXES, open_shards, shards_in
from ssl_framework.data.sources.torch_datasets import open_torch_dataset
from ssl_framework.errors import InputError, did_you_mean

DEFAULT_ROOT = "~/.cache/ssl-framework"
_PREVIEWS = 5

Source = str | os.PathLike | Dataset | np.ndarray | Tensor | tuple | Mapping


def catalog_of(
    source: Source,
    root: str = DEFAULT_ROOT,
    labels: bool | None = None,
    decoding: Decoding | None = None,
    known: Sequence[str] = (),
) -> Catalog:
    """All images of `source`.

    `labels` says whether subfolders are classes; False ignores the labels of any source. If one subfolder is named
    after a `known` class, the subfolders are classes, however few images they hold.
    """
    catalog = on_one_scale(_open(source, Path(root).expanduser(), labels, decoding or Decoding(), known))
    return catalog.with_classes([]) if labels is False else catalog


def title_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return "arrays" if named_arrays(source) else type(source).__name__


def anchored(source: str) -> str:
    """`source`, spelt so that it means the same in any working directory."""
    is_path = source and source not in DATASETS and not _is_url(source) and not source.startswith("~")
    return str(Path(source).absolute()) if is_path and (Path(source).exists() or "{" in source) else source


def _open(source: Source, root: Path, labels: bool | None, decoding: Decoding, known: Sequence[str]) -> Catalog:
    if arrays := named_arrays(source):
        return open_arrays_in_memory(arrays, title_of(source), decoding)
    if not isinstance(source, str | os.PathLike):
        return open_torch_dataset(source, labels, decoding)
    if isinstance(source, str) and source in DATASETS:
        if Path(source).is_dir():
            announce(f"{source!r} names a dataset. For the folder of that name here, write ./{source}.")
        return open_dataset(source, root, decoding)
    text, path = os.fspath(source), Path(source).expanduser().absolute()
    if _is_url(text):
        return open_shards(text, root, decoding)
    if text and path.is_dir():
        catalog = open_folder(path, labels, decoding, known)
        loose = sum(map(len, catalog.parts.values())) if catalog else 0
        if loose <= _PREVIEWS and (shards := shards_in(path)):
            if loose:
                announce(f"Reading the shards in {path}, and leaving out the {loose} images beside them.")
            return open_shards(shards, root, decoding)
        if catalog is None:
            raise InputError(f"There are no images in {path}. Give a folder of JPEG, PNG or such files.")
        return catalog
    name = path.name.lower()
    if name.endswith(SUFFIXES) and (path.is_file() or re.search(r"[{*?]", text)):
        return open_shards([str(path)] if path.is_file() else str(path), root, decoding)
    if not path.is_file():
        raise InputError(_missing(text))
    if name.endswith((".csv", ".tsv", ".txt")):
        return open_manifest(path, decoding)
    if name.endswith((".npy", ".npz")):
        return open_arrays(path, decoding)
    fix = "Save it as CSV" if name.endswith((".xlsx", ".xls", ".ods")) else "Unpack it, or give its folder"
    raise InputError(f"{text} is a file, but no manifest (.csv, .tsv), array (.npy, .npz) or shard (.tar). {fix}.")


def _is_url(text: str) -> bool:
    return bool(re.match(r"\w\w+://|pipe:", text))


def _missing(text: str) -> str:
    path = Path(text).expanduser()
    near = did_you_mean(text, DATASETS) if path.name == text else ""
    near = near or did_you_mean(str(path), map(str, path.parent.glob("*")), cutoff=0.9)
    return f"There is no folder or file {text!r}.{near} Give a path, or one of: {', '.join(DATASETS)}."
