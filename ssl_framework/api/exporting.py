"""`export`: an encoder as files that need nothing of ours."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ssl_framework.api.inputs import Encoder, open_encoder
from ssl_framework.api.results import Place, Result, writable_folder
from ssl_framework.encoders import export_encoder
from ssl_framework.encoders.export import ONNX, PROGRAM, README
from ssl_framework.evaluation import formats


@dataclass(frozen=True, eq=False, repr=False)
class Export(Result):
    """The result of `export`. It is the path of its `folder`, so it serves as an encoder."""

    folder: Path
    files: list[Path]

    def __fspath__(self) -> str:
        return str(self.folder)

    def save(self, out: Place) -> None:
        """Write the same export to another folder."""
        export(self, out, onnx=self.folder / ONNX in self.files, program=self.folder / PROGRAM in self.files)

    def _text(self) -> str:
        return f"Wrote {', '.join(f.name for f in self.files)} to {self.folder}. {README} has the lines that load it."

    def _html(self) -> Iterator[str]:
        yield formats.table([str(self.folder), "Bytes"], ([f.name, f"{f.stat().st_size:,}"] for f in self.files))
        readme = formats.text("pre", (self.folder / README).read_text(encoding="utf-8"))
        yield f"<details><summary>How to load it</summary>{readme}</details>"


def export(
    encoder: Encoder,
    out: Place,
    *,
    onnx: bool = False,
    program: bool = False,
    image_size: int | None = None,
    backbone: str | None = None,
) -> Export:
    """Write an encoder as files that plain timm, torchvision, torch or ONNX can load.

    Args:
        encoder: A run, checkpoint or export, a pretrained timm/NAME, or another project's checkpoint.
        out: The folder to write.
        onnx: Also write model.onnx, which takes any batch size.
        program: Write model.pt2 even if timm or torchvision has the network.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
    """
    folder = writable_folder(out)
    return Export(folder, export_encoder(open_encoder(encoder, image_size, backbone), folder, onnx, program or None))
