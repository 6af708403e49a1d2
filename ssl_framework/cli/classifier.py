"""The classifier that `evaluate` saves: DIR/classifier/, an export of its encoder with head.safetensors beside it."""

import json
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ssl_framework.atomic import write_atomically
from ssl_framework.backbones import Backbone
from ssl_framework.encoders import export_encoder
from ssl_framework.errors import InputError
from ssl_framework.evaluation.logistic import Logistic

FORMAT = 1
FOLDER, HEAD = "classifier", "head.safetensors"


def save_classifier(out: Path, encoder: Backbone, head: Logistic, classes: Sequence[str]) -> None:
    (out / FOLDER / HEAD).unlink(missing_ok=True)  # so that a failure can't pair it with the new encoder
    export_encoder(encoder, out / FOLDER, program=False)
    about = {"format": str(FORMAT), "classes": json.dumps(list(classes)), "penalty": repr(head.penalty)}
    write_atomically(
        out / FOLDER / HEAD, save({"weight": head.weight.cpu().contiguous(), "bias": head.bias.cpu()}, about)
    )


def read_classifier(given: str) -> tuple[Path, Logistic, list[str]]:
    """The encoder's export, the head, and the names of its classes."""
    out = Path(given).expanduser()
    folder = out if (out / HEAD).is_file() else out / FOLDER
    try:
        with safe_open(folder / HEAD, "pt") as file:
            about = file.metadata()
            if int(about["format"]) > FORMAT:
                raise InputError(
                    f"{folder} has format {about['format']}, and this version reads up to {FORMAT}. Upgrade it."
                )
            head = Logistic(file.get_tensor("weight"), file.get_tensor("bias"), float(about["penalty"]))
            return folder, head, json.loads(about["classes"])
    except (OSError, SafetensorError, LookupError, TypeError) as error:
        raise InputError(f"There is no whole classifier in {given}. Give the --out folder of `evaluate`.") from error
