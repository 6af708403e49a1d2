"""Saved classifiers. `evaluate` saves an export with head.safetensors beside it, and a run keeps its checkpoint."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ssl_framework.backbones import Backbone
from ssl_framework.data.holding_out import BY_NAME, holds_out_by_name
from ssl_framework.encoders.export import HEAD, Head, export_folder, write_export
from ssl_framework.encoders.load import own_checkpoint
from ssl_framework.errors import InputError, require_format, setting
from ssl_framework.evaluation.logistic import Logistic
from ssl_framework.storage.checkpoint import DATA, HEADER, RUN, checkpoint_file, read_checkpoint

FORMAT = 2
"""Only a multi-label classifier is written in format 2, since a reader of format 1 would give each image one class."""

FOLDER = "classifier"


class Fitted(NamedTuple):
    """An encoder or its path, its heads with the chosen head first, the class names, and the heads' training data.

    `by_name` is the rule by which images of that data were held out.
    """

    encoder: Path | Backbone
    heads: list[Logistic]
    classes: list[str]
    data: object
    by_name: bool = True
    multi_label: bool = False


def save_classifier(folder: Path, fitted: Fitted, onnx: bool = False, program: bool | None = False) -> list[Path]:
    """Write the encoder and the chosen head as an export. `fitted.encoder` must be open already."""
    encoder, (head, *_), classes, data, by_name, multi_label = fitted
    assert isinstance(encoder, Backbone)
    about = {"format": str(1 + multi_label), "classes": json.dumps(classes), "penalty": repr(head.penalty or 0.0)}
    about["data"] = json.dumps(data if isinstance(data, str) else "")  # a path needn't be valid UTF-8
    about |= {BY_NAME: json.dumps(by_name), "multi_label": json.dumps(multi_label)}
    return write_export(encoder, folder, onnx, program, Head(head.weight, head.bias, classes, about, multi_label))


def read_classifier(given: str | os.PathLike[str]) -> Fitted:
    out = Path(given).expanduser()
    folder = out if (out / HEAD).is_file() else out / FOLDER
    if not folder.exists() and (out.is_file() or (out / "last.ckpt").is_file()):
        return _read_run(checkpoint_file(out))
    try:
        with safe_open(folder / HEAD, "pt") as file:
            about = file.metadata()
            require_format(folder, int(about["format"]), FORMAT)
            head = Logistic(file.get_tensor("weight"), file.get_tensor("bias"), float(about["penalty"]) or None)
            flags = (about.get(name) == "true" for name in (BY_NAME, "multi_label"))
            return Fitted(folder, [head], json.loads(about["classes"]), json.loads(about["data"]), *flags)
    except (OSError, SafetensorError, LookupError, TypeError) as error:
        raise InputError(f"There is no whole classifier in {os.fspath(given)}. {_fix()}") from error


def has_head(encoder: str | os.PathLike[str]) -> bool:
    """Whether a classifier is saved with this encoder."""
    folder = export_folder(encoder)
    return (folder / HEAD).is_file() if folder else "heads" in own_checkpoint(encoder).get(HEADER, {})


def _read_run(file: Path) -> Fitted:
    checkpoint = read_checkpoint(file)
    about, state = checkpoint[HEADER].get("heads"), checkpoint["state_dict"]
    if about is None:
        raise InputError(f"{file} has an encoder but no classifier. {_fix()}")
    rates = enumerate(about["rates"])
    heads = [Logistic(state[f"heads.{i}.weight"], state[f"heads.{i}.bias"], None, lr) for i, lr in rates]
    settings = checkpoint.get(RUN, {}).get("settings", {})
    data = settings.get("data.labelled") or settings.get("data.source")
    return Fitted(
        file, [heads.pop(about["chosen"]), *heads], about["classes"], data, holds_out_by_name(checkpoint.get(DATA))
    )


def _fix() -> str:
    return f"Give the {setting('out')} folder of `evaluate`, or a run of a linear or finetune recipe."
