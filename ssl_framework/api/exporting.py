"""`export`: an encoder or a classifier as files that need nothing of ours."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ssl_framework.api.inputs import Encoder, open_encoder
from ssl_framework.api.multi_label import MultiLabelScores
from ssl_framework.api.predicting import open_classifier
from ssl_framework.api.results import Place, Result, writable_folder
from ssl_framework.api.scoring import Scores
from ssl_framework.console import announce
from ssl_framework.encoders import export_encoder
from ssl_framework.encoders.export import HEAD, ONNX, PROGRAM, README
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation import formats
from ssl_framework.evaluation.saved_classifier import has_head, save_classifier


@dataclass(frozen=True, eq=False, repr=False)
class Export(Result):
    """The result of `export`. It is the path of its `folder`, so it serves as an encoder."""

    folder: Path
    files: list[Path]

    def __fspath__(self) -> str:
        return str(self.folder)

    def save(self, out: Place) -> None:
        """Write the same export to another folder."""
        has = {file.name for file in self.files}
        source: dict[str, Any] = {"classifier" if HEAD in has else "encoder": self}
        export(**source, out=out, onnx=ONNX in has, program=PROGRAM in has)

    def _text(self) -> str:
        return f"Wrote {', '.join(f.name for f in self.files)} to {self.folder}. {README} has the lines that load it."

    def _html(self) -> Iterator[str]:
        yield formats.table([str(self.folder), "Bytes"], ([f.name, f"{f.stat().st_size:,}"] for f in self.files))
        readme = formats.text("pre", (self.folder / README).read_text(encoding="utf-8"))
        yield f"<details><summary>How to load it</summary>{readme}</details>"


def export(
    encoder: Encoder | None = None,
    out: Place | None = None,
    *,
    classifier: Place | Scores | MultiLabelScores | None = None,
    onnx: bool = False,
    program: bool = False,
    image_size: int | None = None,
    backbone: str | None = None,
    backbone_args: dict[str, Any] | None = None,
    crop_share: float | None = None,
) -> Export:
    """Write an encoder or a classifier as files that plain timm, torchvision, torch or ONNX can load.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        out: The folder to write.
        classifier: In place of an encoder: the result of `evaluate` or its folder, or a linear or finetune run.
        onnx: Also write model.onnx, which takes any batch size.
        program: Write model.pt2 even if timm or torchvision has the network.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        backbone_args: Arguments of the network, such as {num_heads: 12}. mean and std replace its normalisation.
        crop_share: The share of an image's shorter side to keep, up to 1. By default the encoder's own.
    """
    if out is None or (encoder is None) == (classifier is None):
        raise InputError(f"Give {setting('out')}, and either {setting('encoder')} or {setting('classifier')}.")
    folder = writable_folder(out)
    if encoder is None:
        if image_size or backbone or backbone_args:
            raise InputError("A classifier keeps the network and the image size that it was fitted with. Omit them.")
        fitted = open_classifier(classifier)
        fitted = fitted._replace(encoder=open_encoder(fitted.encoder, crop_share=crop_share))
        return Export(folder, save_classifier(folder, fitted, onnx, program or None))
    network = open_encoder(encoder, image_size, backbone, backbone_args, crop_share)
    if has_head(encoder) if isinstance(encoder, str | os.PathLike) else hasattr(encoder, "classify"):
        announce(f"Exporting the encoder without its classifier. To keep that, give it as {setting('classifier')}.")
    return Export(folder, export_encoder(network, folder, onnx, program or None))
