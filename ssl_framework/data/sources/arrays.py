"""Images in arrays: in memory, or in a .npy or .npz file, which is memory-mapped unless it is compressed."""

import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ssl_framework.console import announce
from ssl_framework.data.catalog import PARTS, WHOLE, Catalog, by_part, class_names, number_labels, sort_classes
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Array
from ssl_framework.errors import InputError, first_line

MAX_UNPACKED_BYTES = 8 * 1024**3
_LABEL_WORDS = {"label", "labels", "y", "target", "targets"}

Load = Callable[[], np.ndarray]


def open_arrays(path: Path, decoding: Decoding) -> Catalog:
    try:
        arrays = _members(path) if zipfile.is_zipfile(path) else {"": _mapped(path, 0)}
    except InputError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, or no NumPy file: {first_line(error)}. Save it again.") from error
    return _catalog(arrays, str(path), decoding)


def named_arrays(source: object) -> Mapping[str, Any] | None:
    """`source` with the keys that an .npz file would have, if it is images, (images, labels) or a dict of arrays."""
    if isinstance(source, np.ndarray | torch.Tensor):
        return {"": source}
    if isinstance(source, tuple) and len(source) == 2 and getattr(source[0], "ndim", 0) > 2:
        return None if getattr(source[1], "ndim", 1) == source[0].ndim else {"images": source[0], "labels": source[1]}
    return source if isinstance(source, Mapping) and all(isinstance(key, str) for key in source) else None


def open_arrays_in_memory(arrays: Mapping[str, Any], title: str, decoding: Decoding) -> Catalog:
    values = {
        key: np.asarray(each.numpy(force=True) if torch.is_tensor(each) else each) for key, each in arrays.items()
    }
    floats = (each for each in values.values() if each.ndim > 2 and each.size and each.dtype.kind == "f")
    if decoding.value_range is None and (lowest := min((each[:64].min() for each in floats), default=0)) < -0.1:
        raise InputError(f"The images have values down to {lowest:.3g}. Remove any Normalize, or set value_range.")
    return _catalog({key: partial(np.asarray, each) for key, each in values.items()}, title, decoding)


def _catalog(arrays: dict[str, Load], path: str, decoding: Decoding) -> Catalog:
    images, label_keys = _roles(arrays, path)
    labels = {part: _labels(arrays[key](), f"{path}: {key}") for part, key in label_keys.items()}
    classes, parts = sort_classes(name for names in labels.values() for name in names), {}
    for part, key in images.items():
        title = f"{path}:{key}".removesuffix(":")
        load = _channels_last(arrays[key], title, decoding.channels)
        names = labels.get(part, [""] * len(load()))
        if len(names) != len(load()):
            raise InputError(f"{title} has {len(load()):,} images and {len(names):,} labels. They must match.")
        store = Array(load=load, title=title, rows=torch.arange(len(names)), decoding=decoding)
        parts[part] = Split(store, number_labels(names, classes))
    if WHOLE not in parts or "split" not in arrays:
        return Catalog(parts, classes)
    filed = [PARTS.get(name.lower(), "?" * bool(name)) for name in _labels(arrays["split"](), f"{path}: split")]
    if "?" in filed or len(filed) != len(parts[WHOLE]):
        raise InputError(f"{path}: split must say train, val or test for each image. Mend it, or leave it out.")
    return by_part(parts[WHOLE], filed, classes)


def _roles(arrays: dict[str, Load], path: str) -> tuple[dict[str, str], dict[str, str]]:
    """Find which array holds each part's images, and which holds its labels."""
    images: dict[str, str] = {}
    labels: dict[str, str] = {}
    words = {key: set(re.split(r"[\W_]+", key.lower())) for key in arrays}
    default = "train" if any(found & PARTS.keys() for found in words.values()) else WHOLE
    for key, load in arrays.items():
        part = next((PARTS[word] for word in sorted(words[key]) if word in PARTS), default)
        is_label = key == "arr_1" or (bool(rest := words[key] - PARTS.keys()) and rest <= _LABEL_WORDS)
        if (is_label or load().ndim >= 3) and (first := (labels if is_label else images).setdefault(part, key)) != key:
            raise InputError(f"{path} has both {first} and {key}. Keep one, or start their names with train_ and val_.")
    if not images:
        shapes = ", ".join(f"{key} {load().shape}".strip() for key, load in arrays.items())
        raise InputError(f"{path} has no images, only {shapes or 'nothing'}. Save an (N, H, W) or (N, H, W, C) array.")
    labels = {part: key for part, key in labels.items() if part in images}
    used = {*images.values(), *labels.values()} | ({"split"} if WHOLE in images else set())
    if unused := ", ".join(sorted(arrays.keys() - used)):
        announce(f"{path}: ignoring {unused}. Labels are called labels or y, with their split's name if any.")
    return images, labels


def _members(path: Path) -> dict[str, Load]:
    arrays: dict[str, Load] = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        if sum(member.file_size for member in members if member.compress_type) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to over 8 GiB. Save it with np.savez, which can be memory-mapped.")
        for member in members:
            if member.compress_type:
                with archive.open(member) as content:
                    _header(content, path)
                    content.seek(0)
                    load = partial(np.asarray, np.lib.format.read_array(content))
            else:
                file.seek(member.header_offset + 26)  # the lengths of the two fields that end a member's header
                load = _mapped(path, member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))
            arrays[member.filename.removesuffix(".npy")] = load
    return arrays


def _mapped(path: Path, start: int) -> Any:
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


def _labels(values: np.ndarray, title: str) -> list[str]:
    if values.ndim == 0 or values.size != len(values):
        raise InputError(f"{title} must have one class for each image, not the shape {values.shape}. Take its argmax.")
    decoded = np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values
    return class_names(decoded.ravel().tolist())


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
