"""`export`: an encoder or a classifier as files that need nothing of ours."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from ssl_framework.api.inputs import Encoder, open_classifier, open_encoder
from ssl_framework.api.options import EncoderOptions, NetworkOptions
from ssl_framework.console import announce
from ssl_framework.encoders import export_encoder
from ssl_framework.encoders.export import HEAD, ONNX, PROGRAM, README, folder_for_export
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation.saved_classifier import save_classifier
from ssl_framework.options import given, takes
from ssl_framework.reports import formats
from ssl_framework.reports.evaluation import TaskScores
from ssl_framework.reports.result import Result, writable_folder
from ssl_framework.storage.locations import Place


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
        encoder, classifier = (None, self) if HEAD in has else (self, None)
        export(encoder, out, classifier=classifier, onnx=ONNX in has, program=PROGRAM in has)

    def _text(self) -> str:
        return f"Wrote {', '.join(f.name for f in self.files)} to {self.folder}. {README} has the lines that load it."

    def _html(self) -> Iterator[str]:
        yield formats.table([str(self.folder), "Bytes"], ([f.name, f"{f.stat().st_size:,}"] for f in self.files))
        yield formats.folded("How to load it", formats.text("pre", (self.folder / README).read_text(encoding="utf-8")))


@takes(EncoderOptions)
def export(
    encoder: Encoder | None = None,
    out: Place | None = None,
    *,
    classifier: Place | TaskScores | None = None,
    onnx: bool = False,
    program: bool = False,
    **options: Unpack[EncoderOptions],
) -> Export:
    """Write an encoder or a classifier as files that plain timm, torchvision, torch or ONNX can load.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        out: The folder to write.
        classifier: In place of an encoder: a result or folder of `learn` or `evaluate`, or a linear or finetune run.
        onnx: Also write model.onnx, which takes any batch size.
        program: Write model.pt2 even if timm or torchvision has the network.
    """
    if out is None or (encoder is None) == (classifier is None):
        raise InputError(f"Give {setting('out')}, and either {setting('encoder')} or {setting('classifier')}.")
    folder = folder_for_export(writable_folder(out))
    if encoder is None:
        if any(given(options, NetworkOptions).values()):
            raise InputError("A classifier keeps the network and the image size that it was fitted with. Omit them.")
        return Export(folder, save_classifier(folder, open_classifier(classifier, options), onnx, program or None))
    if (opened := open_encoder(encoder, options)).has_head:
        announce(f"Exporting the encoder without its classifier. To keep that, give it as {setting('classifier')}.")
    return Export(folder, export_encoder(opened.network, folder, onnx, program or None))
