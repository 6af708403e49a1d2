"""Images in arrays: in memory, or in a .npy or .npz file, which is memory-mapped unless it is compressed."""

import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ssl_framework.console import announce
from ssl_framework.data.catalog import PARTS, WHOLE, Catalog, by_part
from ssl_framework.data.groups import named_groups
from ssl_framework.data.labels import class_names, numbered
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Array
from ssl_framework.errors import InputError, first_line, setting
from ssl_framework.storage.archives import require_intact
from ssl_framework.types import UNLABELLED

MAX_UNPACKED_BYTES = 8 * 1024**3
_LABEL_WORDS = {"label", "labels", "y", "target", "targets"}

Load = Callable[[], np.ndarray]


def open_arrays(path: Path, decoding: Decoding, with_labels: bool, minus_one_is_class: bool | None) -> Catalog:
    try:
        arrays = _members(path) if zipfile.is_zipfile(path) else {"": _mapped(path, 0)}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or isn't a NumPy file: {first_line(error)}. Save it again.") from error
    return _catalog(arrays, str(path), decoding, with_labels, minus_one_is_class)


def named_arrays(source: object) -> Mapping[str, Any] | None:
    """`source` with the keys that an .npz file would have, if it is images, (images, labels) or a dict of arrays."""
    if isinstance(source, np.ndarray | torch.Tensor):
        return {"": source}
    if isinstance(source, tuple) and len(source) == 2 and getattr(source[0], "ndim", 0) > 2:
        return None if getattr(source[1], "ndim", 1) == source[0].ndim else {"images": source[0], "labels": source[1]}
    return source if isinstance(source, Mapping) and all(isinstance(key, str) for key in source) else None


def open_arrays_in_memory(
    arrays: Mapping[str, Any], title: str, decoding: Decoding, with_labels: bool, minus_one_is_class: bool | None
) -> Catalog:
    values = {
        key: each.numpy(force=True) if torch.is_tensor(each) else np.asarray(each) for key, each in arrays.items()
    }
    floats = (each for each in values.values() if each.ndim > 2 and each.size and each.dtype.kind == "f")
    if not decoding.takes_negatives and (lowest := min((each[:64].min() for each in floats), default=0)) < -0.1:
        raise InputError(f"The images have values down to {lowest:.3g}. Remove any Normalize, or set value_range.")
    loads: dict[str, Load] = {key: partial(np.asarray, each) for key, each in values.items()}
    return _catalog(loads, title, decoding, with_labels, minus_one_is_class)


def _catalog(
    arrays: dict[str, Load], path: str, decoding: Decoding, with_labels: bool, minus_one_is_class: bool | None
) -> Catalog:
    images, label_keys, group_keys = _roles(arrays, path)
    given = {part: _labels(arrays[key](), f"{path}: {key}") for part, key in label_keys.items() if with_labels}
    has_splits = WHOLE in images and "split" in arrays
    names = class_names(_labels(arrays["split"](), f"{path}: split")) if has_splits else []
    every, owners = (
        [label for labels in given.values() for label in labels],
        [part for part in given for _ in given[part]],
    )
    numbers, classes, label_sets = numbered(
        every, path, minus_one_is_class, names if len(names) == len(every) else owners
    )
    labels = dict(zip(given, numbers.split(list(map(len, given.values()))), strict=True)) if given else {}
    parts = {}
    for part, key in images.items():
        title = f"{path}:{key}".removesuffix(":")
        load = _channels_last(arrays[key], title, decoding.channels)
        own = labels.get(part, torch.full((len(load()),), UNLABELLED))
        if len(own) != len(load()):
            raise InputError(f"{title} has {len(load()):,} images and {len(own):,} labels. They must match.")
        groups = arrays[group_keys[part]]().ravel().tolist() if part in group_keys else [None] * len(own)
        if len(groups) != len(own):
            raise InputError(f"{title} has {len(own):,} images and {len(groups):,} groups. They must match.")
        store = Array(load=load, title=title, rows=torch.arange(len(own)), decoding=decoding)
        parts[part] = Split(store, own, groups=named_groups(groups))
    if not has_splits:
        return Catalog(parts, classes, label_sets)
    if any(name and name.lower() not in PARTS for name in names) or len(names) != len(parts[WHOLE]):
        raise InputError(f"{path}: split must say train, val or test for each image. Correct it, or leave it out.")
    return by_part(parts[WHOLE], [PARTS.get(name.lower(), "") for name in names], classes, label_sets)


def _roles(arrays: dict[str, Load], path: str) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    """Find which arrays hold each part's images, its labels and its groups."""
    groups: dict[str, str] = {}
    images: dict[str, str] = {}
    labels: dict[str, str] = {}
    words = {key: set(re.split(r"[\W_]+", key.lower())) for key in arrays}
    default = "train" if any(found & PARTS.keys() for found in words.values()) else WHOLE
    for key, load in arrays.items():
        part = next((PARTS[word] for word in sorted(words[key]) if word in PARTS), default)
        is_label = key == "arr_1" or (bool(rest := words[key] - PARTS.keys()) and rest <= _LABEL_WORDS)
        if words[key] - PARTS.keys() in ({"group"}, {"groups"}):
            groups[part] = key
        if not is_label and load().ndim < 3:
            continue
        if (first := (labels if is_label else images).setdefault(part, key)) != key:
            raise InputError(f"{path} has both {first} and {key}. Keep one, or start their names with train_ and val_.")
    if not images:
        shapes = ", ".join(f"{key} {load().shape}".strip() for key, load in arrays.items())
        raise InputError(f"{path} has no images, only {shapes or 'nothing'}. Save an (N, H, W) or (N, H, W, C) array.")
    labels = {part: key for part, key in labels.items() if part in images}
    used = {*images.values(), *labels.values(), *groups.values()} | ({"split"} if WHOLE in images else set())
    if unused := ", ".join(sorted(arrays.keys() - used)):
        announce(f"{path}: ignoring {unused}. Labels are called labels or y, with their split's name if any.")
    return images, labels, groups


def _members(path: Path) -> dict[str, Load]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if sum(member.file_size for member in members if member.compress_type) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to over 8 GiB. Save it with np.savez, which can be memory-mapped.")
        return {member.filename.removesuffix(".npy"): _member(archive, member, path) for member in members}


def read_arrays(path: Path, names: Collection[str], is_checked: bool = False) -> dict[str, np.ndarray]:
    """Those of `names` that an .npz file has. They are memory-mapped and read-only, unless they are compressed."""
    if not is_checked:
        require_intact(path, "Copy it or write it again.")
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        return {name: _member(archive, members[name], path)() for name in names if name in members}


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> Load:
    if not member.compress_type:
        with path.open("rb") as file:
            file.seek(member.header_offset + 26)  # the lengths of the two fields that end a member's header
            return _mapped(path, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
    with archive.open(member) as content:
        _header(content, path)
        content.seek(0)
        try:
            return partial(np.asarray, np.lib.format.read_array(content))
        except MemoryError as error:
            raise InputError(f"{path} doesn't fit in memory. Save it with np.savez, which can be mapped.") from error


def _mapped(path: Path, start: int) -> Load:
    with path.open("rb") as file:
        file.seek(start)
        shape, is_fortran, dtype = _header(file, path)
        if 0 in shape or not shape:
            return partial(np.zeros, shape, dtype)
        load = partial(np.memmap, path, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")
    load()  # fails if the file is cut short
    return load


def _header(file: IO[bytes], path: Path) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    major, _ = np.lib.format.read_magic(file)
    header = (np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0)(file)
    if header[2].hasobject:
        raise InputError(f"{path} holds Python objects, which aren't safe to load. Use numbers and labels.astype(str).")
    return header


def _labels(values: np.ndarray, title: str) -> list[Any]:
    if values.ndim == 0 or (values.size != len(values) and values.ndim != 2):
        fix = f"To ignore it, set {setting('data.labels', 'False')}."
        raise InputError(f"{title} must have a class or a row of 0 and 1 for each image, not {values.shape}. {fix}")
    decoded = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
    return (decoded.ravel() if values.size == len(values) else decoded).tolist()


def _channels_last(load: Load, title: str, channels: int) -> Load:
    shape, dtype = load().shape, load().dtype
    if len(shape) > 4 or 0 in shape or dtype.kind not in "uifb" or sorted(shape[1:])[-2] < 4:
        raise InputError(f"{title} is {shape} of {dtype}, so it isn't images. Save (N, H, W) or (N, H, W, C) numbers.")
    if len(shape) == 3:
        return partial(_moved, load, None)
    is_first = shape[3] != channels and (shape[1] == channels or shape[1] < shape[3])
    return partial(_moved, load, 1 if is_first else 3)


def _moved(load: Load, channel_axis: int | None) -> np.ndarray:
    return load()[..., None] if channel_axis is None else np.moveaxis(load(), channel_axis, 3)
