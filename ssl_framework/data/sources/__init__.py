"""Opens a `source`. Each kind of source has a module that lists its images as a `Catalog`."""

import os
import re
from collections.abc import Mapping, Sequence
from glob import glob
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from ssl_framework.console import announce
from ssl_framework.data.catalog import WHOLE, Catalog
from ssl_framework.data.files import is_image
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.ranges import on_one_scale
from ssl_framework.data.sources import coco, cvat, hugging_face, manifests, yolo
from ssl_framework.data.sources.arrays import named_arrays, open_arrays, open_arrays_in_memory
from ssl_framework.data.sources.columns import column_options
from ssl_framework.data.sources.datasets import DATASETS, open_dataset
from ssl_framework.data.sources.folders import by_folder_names, open_folder, without_folder
from ssl_framework.data.sources.listed import by_lists, open_listed
from ssl_framework.data.sources.loose import loose_images, open_loose
from ssl_framework.data.sources.metadata import metadata_in, with_metadata
from ssl_framework.data.sources.roboflow import with_copies_grouped
from ssl_framework.data.sources.shards import SUFFIXES, open_shards
from ssl_framework.data.sources.torch_datasets import open_torch_dataset
from ssl_framework.data.sources.walking import files_ending, has_image_name
from ssl_framework.data.splits import Split
from ssl_framework.errors import InputError, setting
from ssl_framework.storage.locations import Table, is_url, mask_folder_of, missing_source

DEFAULT_ROOT = "~/.cache/ssl-framework"
SEVERAL_LABELS = "can have several labels, which only `evaluate`, `compare` and `learn` take"
_PREVIEWS = 5

Source = str | os.PathLike | Dataset | np.ndarray | Tensor | tuple | Mapping | Image.Image | list


def catalog_of(
    source: Source,
    root: str = DEFAULT_ROOT,
    labels: bool | None = None,
    decoding: Decoding | None = None,
    known: Sequence[str] = (),
    table: Table | None = None,
    multi_label: bool = False,
) -> Catalog:
    """All images of `source`.

    `labels` says whether subfolders are classes; False ignores the labels of any source. If one subfolder is named
    after a `known` class, the subfolders are classes, however few images they hold. Without `multi_label`, images that
    can have several labels are read as unlabelled, and so are those of a single class folder.
    """
    if isinstance(source, Split):  # images that a command has opened already
        return Catalog({WHOLE: source}, [])
    table = table or Table()
    if known and table.get("minus_one_is_class") is None:  # it means the same as beside the known classes
        table = table | Table(minus_one_is_class="-1" in known)
    if images := loose_images(source):
        return on_one_scale(open_loose(images, title_of(source), decoding or Decoding()))
    catalog = _open(source, Path(root).expanduser(), labels, decoding or Decoding(), known, table, multi_label)
    if table.get("split_column") is None:
        catalog = by_folder_names(catalog, base_of(source, table))
        catalog = by_lists(catalog, path, table) if (path := path_of(source)) and path.is_dir() else catalog
    if labels is not False and table.get("group_column") is None:
        catalog = with_copies_grouped(catalog)
    if is_dropped := catalog.label_sets is not None and not multi_label:
        problem = f"The images of {title_of(source)} {SEVERAL_LABELS}."
        if labels:
            raise InputError(f"{problem} Choose one column of labels, or go without.")
        announce(f"{problem} Here they count as unlabelled.")
    return on_one_scale(catalog.with_classes([]) if labels is False or is_dropped else catalog)


def require_table(table: Table, *sources: Source | None) -> None:
    """Refuse options that none of the sources has a use for."""
    if table.get("label_separator") == "":
        raise InputError("label_separator is empty. Give the text between two labels, such as '|' or ' '.")
    if (names := column_options(table)) and not any(map(has_columns, sources)):
        fix = "Give the table of labels as the data, or leave the option out."
        raise InputError(f"{setting(f'data.{names[0]}')} is for tables of images, such as a CSV file. {fix}")
    if mask_folder_of(table) and not any(map(path_of, sources)):
        raise InputError(f"{setting('data.mask_folder')} is for image files. Give their folder or table as the data.")


def path_of(source: Source | None) -> Path | None:
    """The file or folder that a source names, if it does."""
    is_path = isinstance(source, str | os.PathLike) and source not in DATASETS
    return Path(path).absolute() if is_path and os.path.exists(path := os.path.expanduser(str(source))) else None  # noqa: PTH110, PTH111


def has_columns(source: Source | None) -> bool:
    if not isinstance(source, str | os.PathLike):
        return hugging_face.is_hugging_face(source)
    if (path := Path(source).expanduser()).is_dir():
        return bool(
            metadata_in(path)
            or cvat.tags_in(path)
            or hugging_face.is_saved_dataset(path)
            or files_ending(path, ".parquet")
        )
    return path.name.lower().endswith((*manifests.SUFFIXES, ".parquet"))


def base_of(source: Source, table: Table | None = None) -> str:
    """The start of the names of a source's images. It is the part that changes when the source is moved."""
    if not isinstance(source, str | os.PathLike):
        return title_of(source)
    text, path = os.fspath(source), Path(source).expanduser().absolute()
    if is_url(text):
        return text.partition("{")[0].rpartition("/")[0]
    if path.name.lower().endswith((*manifests.SUFFIXES, *yolo.SUFFIXES)) and not path.is_dir():
        folder = (table or Table()).get("image_folder")
        return str(Path(folder).expanduser().absolute() if folder else path.parent)
    return str(path.parent if path.name.lower().endswith(SUFFIXES) else path)


def title_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, Split):
        return "the unlabelled set"
    return "arrays" if not hugging_face.is_hugging_face(source) and named_arrays(source) else type(source).__name__


def anchored(source: str) -> str:
    """`source`, spelt so that it means the same in any working directory."""
    is_path = source and source not in DATASETS and not is_url(source) and not source.startswith("~")
    return str(Path(source).absolute()) if is_path and (Path(source).exists() or "{" in source) else source


def _open(
    source: Source,
    root: Path,
    labels: bool | None,
    decoding: Decoding,
    known: Sequence[str],
    table: Table,
    needs_labels: bool,
) -> Catalog:
    def from_hugging_face(dataset: object) -> Catalog:
        return hugging_face.open_hugging_face(dataset, base_of(source), decoding, table, labels is not False)

    minus_one_is_class = False if labels is False else table.get("minus_one_is_class")
    if hugging_face.is_hugging_face(source):
        return from_hugging_face(source)
    if arrays := named_arrays(source):
        return open_arrays_in_memory(arrays, title_of(source), decoding, labels is not False, minus_one_is_class)
    if not isinstance(source, str | os.PathLike):
        return open_torch_dataset(source, labels, decoding, minus_one_is_class)
    if isinstance(source, str) and source in DATASETS:
        if Path(source).is_dir():
            announce(f"{source!r} names a dataset. For the folder of that name here, write ./{source}.")
        return open_dataset(source, root, decoding)
    text, path = os.fspath(source), Path(source).expanduser().absolute()
    if is_url(text):
        return open_shards(text, root, decoding, minus_one_is_class)
    if text and path.is_dir():
        if hugging_face.is_saved_dataset(path):
            return from_hugging_face(hugging_face.load(path, root))
        if tags := cvat.tags_in(path):
            announce(f"Reading the images that {tags} lists.")
            return manifests.open_manifest(tags, decoding, table, labels is not False)
        has_table = bool(metadata_in(path))
        catalog = open_folder(
            path, None if labels and has_table else labels, decoding, known, needs_labels and not has_table
        )
        if catalog and (masks := mask_folder_of(table)):
            catalog = without_folder(catalog, masks)
        loose = sum(map(len, catalog.parts.values())) if catalog else 0
        if loose <= _PREVIEWS and (shards := files_ending(path, SUFFIXES) or files_ending(path, ".parquet")):
            if loose:
                announce(f"Reading the shards in {path}, and leaving out the {loose} images beside them.")
            if shards[0].lower().endswith(".parquet"):
                return from_hugging_face(hugging_face.load(shards, root))
            return open_shards(shards, root, decoding, minus_one_is_class)
        if catalog is None:
            raise InputError(f"There are no images in {path}. Give a folder of JPEG, PNG or such files.")
        return catalog if labels is False else with_metadata(catalog, path, table, needs_labels or bool(labels))
    name = path.name.lower()
    if name.endswith(SUFFIXES) and (path.is_file() or re.search(r"[{*?]", text)):
        # In a pattern, a backslash escapes the next character unless it is doubled.
        pattern = str(path).replace("\\", "\\\\")
        return open_shards([str(path)] if path.is_file() else pattern, root, decoding, minus_one_is_class)
    if name.endswith(".parquet") and (files := [str(path)] if path.is_file() else sorted(glob(str(path)))):  # noqa: PTH207
        return from_hugging_face(hugging_face.load(files, root))
    if not path.is_file():
        raise missing_source(text)
    if name.endswith(yolo.SUFFIXES):
        return open_listed(yolo.photos_in(path), path, decoding)
    if coco.is_coco(path):
        return open_listed(coco.photos_in(path, table), path, decoding)
    if name.endswith(manifests.SUFFIXES):
        return manifests.open_manifest(path, decoding, table, labels is not False, needs_labels or bool(labels))
    if name.endswith((".npy", ".npz")):
        return open_arrays(path, decoding, labels is not False, minus_one_is_class)
    if has_image_name(name) or is_image(str(path)):
        return open_loose([path], text, decoding)
    fix = "Save it as CSV" if name.endswith((".xlsx", ".xls", ".ods")) else "Unpack it, or give its folder"
    kinds = "manifest (.csv, .tsv, .json), array (.npy, .npz), shard (.tar, .parquet) or image"
    raise InputError(f"{text} is a file, but not a {kinds}. {fix}.")
