"""Reading one image file as the picture that a person sees."""

import io
import os
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from ssl_framework.data.deep import TIFF_MARKS, on_white, tiff_bands
from ssl_framework.data.pixels import MAX_PIXELS, TOO_LARGE, Decoding, Picture, to_tensor
from ssl_framework.errors import InputError, first_line

_KINDS = "avif bmp dib gif j2k jfif jp2 jpe jpeg jpg mpo pbm pcx pgm png pnm ppm psd qoi tga tif tiff webp"
EXTENSIONS = frozenset(f".{kind}" for kind in _KINDS.split())
# A subset of Pillow's formats, because some of its other readers are stubs, and the EPS reader starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "PSD", "QOI", "DIB", "PCX", "TGA")

Decoded = Image.Image | np.ndarray


class UnreadableImage(InputError):
    """One image that can't be used."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"Can't read the image {self.name}: {self.reason}."


def read_image(path: str | os.PathLike[str], channels: int = 3, value_range: Sequence[float] | None = None) -> Tensor:
    """The upright picture in a file, as uint8 (channels, H, W). `Decoding` describes the options."""
    decoding = Decoding(channels, value_range)
    try:
        return to_tensor([as_picture(decode(Path(path), decoding), decoding)])[0]
    except InputError as error:
        raise UnreadableImage(os.fspath(path), str(error)) from error


def decode(content: Path | bytes, decoding: Decoding) -> Decoded:
    """Decode to an upright 8-bit image, or else to (H, W, bands) values. An `InputError` holds only the reason."""
    try:
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
            return _decode(file, decoding)
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(TOO_LARGE) from error
    except Exception as error:  # decoders meet damaged files with many unrelated exception types
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "it isn't an image" if is_unknown else getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{cause}. Replace or remove it") from error


def as_picture(image: Decoded, decoding: Decoding) -> Picture:
    if isinstance(image, np.ndarray):
        return decoding.picture(image)
    if decoding.channels not in (1, 3) or _is_deep(image):
        return decoding.picture(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB") if image.mode not in ("RGB", "L") else image
    mode = "RGB" if decoding.channels == 3 else "L"
    return [image if image.mode == mode else image.convert(mode)]


def is_image(path: str) -> bool:
    """Tell from a file's content whether it is an image."""
    try:
        with Path(path).open("rb") as file:
            return _open(file).format not in ("DIB", "PCX", "TGA")  # almost any file can pass for these formats
    except Exception:
        return False


def _decode(file: IO[bytes], decoding: Decoding) -> Decoded:
    is_tiff = file.read(4) in TIFF_MARKS
    file.seek(0)
    if is_tiff and (bands := tiff_bands(file, decoding)) is not None:
        return bands
    image = _open(file)
    if image.width * image.height > MAX_PIXELS:
        raise InputError(TOO_LARGE)
    if decoding.min_side and image.format in ("JPEG", "MPO"):
        image.draft(None, (decoding.min_side,) * 2)
    if image.format == "PNG" and image.tile[0].args in ("RGB;16B", "RGBA;16B"):  # Pillow keeps only the high bytes
        high = np.asarray(_upright(image), np.uint16)
        image = _open(file)
        image.tile = [image.tile[0]._replace(args=f"{image.mode};16L")]
        values = high << 8 | np.asarray(_upright(image))
        return on_white(values, decoding) if image.mode == "RGBA" and decoding.channels in (1, 3) else values
    upright = _upright(image)
    if not _is_deep(upright):
        return upright
    return np.asarray(upright, np.uint16 if (image.format, image.mode) == ("PPM", "I") else None)


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    Image.init()
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of odd metadata, and of size, which we check
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, TypeError, ValueError, struct.error):
        ImageOps.exif_transpose(image, in_place=True)  # damaged metadata is no reason to lose the picture
    return image


def _is_deep(image: Image.Image) -> bool:
    """Whether the image has more than 8 bits, so that Pillow's conversion would clip it at 255."""
    return image.mode.startswith("I") or image.mode == "F"
