"""What the name of a data source can mean. It imports no torch, so that a mistyped path is refused at once."""

import os
import re
from pathlib import Path

from ssl_framework.errors import InputError, did_you_mean

DATASET_NAMES = ("cifar10", "cifar100", "stl10", "fashion-mnist", "fashion-mnist-sample", "imagenette", "imagenet")


def is_url(text: str) -> bool:
    return bool(re.match(r"\w\w+://|pipe:", text))


def require_source(text: str) -> None:
    """Refuse what is no dataset's name, URL, pattern or existing path."""
    is_path = not (text in DATASET_NAMES or is_url(text) or re.search(r"[{*?[]", text))
    if is_path and not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111  # pathlib raises on odd names
        raise missing_source(text)


def missing_source(text: str) -> InputError:
    path = Path(text).expanduser()
    near = did_you_mean(text, DATASET_NAMES) if path.name == text else ""
    near = near or did_you_mean(str(path), map(str, path.parent.glob("*")), cutoff=0.9)
    return InputError(f"There is no folder or file {text!r}.{near} Give a path, or one of: {', '.join(DATASET_NAMES)}.")
