"""The flags that the commands on frozen encoders share. Nothing here imports torch."""

import argparse
import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from ssl_framework.errors import InputError, did_you_mean

MANY: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
ENCODERS = "our checkpoint, run folder or export, a pretrained timm/NAME, or another project's checkpoint"
CLASSIFIERS = "the --out folder of `evaluate`, or a run of a linear or finetune recipe"
SOURCES = "a dataset's name, a folder, a manifest, an array file or tar shards"


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"ssl-framework {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        near = ""
        if message.startswith("unrecognized arguments: "):
            near = did_you_mean(message.split()[2].partition("=")[0], self._option_string_actions)
        raise InputError(f"{message[0].upper()}{message[1:]}.{near} `{self.prog} --help` lists the options.")


def add_encoder_options(group: Any) -> None:
    group.add_argument("--image_size", type=int, help="the side of the images (the encoder's own)")
    group.add_argument("--backbone", metavar="NAME", help="the network of another project's checkpoint (recognised)")
    add_import_option(group)


def add_import_option(group: Any) -> None:
    group.add_argument("--import", dest="modules", metavar="MODULE", help="modules with your own backbones", **MANY)


def add_data_options(group: Any, labels: bool = True) -> None:
    if labels:
        group.add_argument(
            "--labels", type=_truth, help="whether a folder's subfolders are classes (its layout decides)"
        )
    group.add_argument(
        "--value_range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="for deep images (the encoder's own)"
    )
    group.add_argument("--data_root", metavar="DIR", help="where named datasets are kept (~/.cache/ssl-framework)")
    group.add_argument("--device", help="cpu, cuda or cuda:N (a GPU if there is one)")


def writable_folder(given: str | Path) -> Path:
    """Checked before the work, and made only when there is something to put in it."""
    out = Path(given).expanduser()
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Can't write to {out}: {nearest} isn't a folder that you may write in. Choose another --out.")
    return out


def out_folder(given: str | None, command: str) -> Path:
    if given is None:
        return next(path for number in count() if not (path := Path(f"runs/{command}/version_{number}")).exists())
    return writable_folder(given)


def out_file(given: str, data: str, suffixes: Sequence[str]) -> Path:
    out = Path(given).expanduser()
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise InputError(f"--out is a file that ends in {' or '.join(suffixes)}, not {given}.")
    if out.resolve() == Path(data).expanduser().resolve():
        raise InputError(f"--out would overwrite {data}, which is the data. Choose another file.")
    writable_folder(out.parent)
    return out


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, but is {text!r}")
    return text.lower() == "true"
