"""Reading the tensors of anyone's checkpoint, without running the code that it names."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ssl_framework.errors import InputError

FEATURES_FILE = "To audit any other model, save its features in an .npz file and audit that."
_MAX_KINDS = 50


class _Inert:
    """Stands in for an object that isn't plain data, such as the parsed arguments that many projects save."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Dict:
    """Stands in for a subclass of dict, whose items may be needed."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


class _List:
    def __new__(cls, *args: Any) -> Any:
        return []


def read_plain_data(file: Path) -> dict[str, Any]:
    try:
        content = load_file(file) if file.suffix == ".safetensors" else _unpickle_safely(file)
    except (
        pickle.UnpicklingError,
        SafetensorError,
        RuntimeError,
        EOFError,
        OSError,
        LookupError,
        ValueError,
        TypeError,
    ) as error:
        raise InputError(
            f"Can't read {file}: it is damaged, or isn't a checkpoint of plain data. {FEATURES_FILE}"
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"{file} holds a whole object, which isn't safe to load. Save its state_dict() instead.")
    return content


def _unpickle_safely(file: Path) -> Any:
    stand_ins: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except pickle.UnpicklingError as error:
            refused = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not refused or len(stand_ins) > _MAX_KINDS:
                raise
            name = refused[1] if "." in refused[1] else f"builtins.{refused[1]}"
            kinds = {"dict": _Dict, "list": _List, "deque": _List}
            kind = next((kind for ending, kind in kinds.items() if name.lower().endswith(ending)), _Inert)
            stand_ins.append((type("StandIn", (kind,), {}), name))
