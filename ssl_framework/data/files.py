"""Reading one image file as the picture that a person sees, at any bit depth and with any number of bands."""

import io
import os
import re
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin
from torch import Tensor

from ssl_framework.data.pixels import MAX_PIXELS, TOO_LARGE, Decoding, Picture, on_white, to_tensor
from ssl_framework.data.tiff import TIFF_MARKS, tiff_bands
from ssl_framework.errors import InputError, first_line

_KINDS = "avif bmp dib gif j2k jfif jp2 jpe jpeg jpg mpo pbm pcx pgm png pnm ppm psd qoi tga tif tiff webp"
LIBRARIES = dict.fromkeys((".dcm", ".dicom"), "pydicom") | dict.fromkeys((".heic", ".heif", ".hif"), "pillow_heif")
"""The formats that need an extra, with its library."""

EXTENSIONS = frozenset([*(f".{kind}" for kind in _KINDS.split()), *LIBRARIES])
# A subset of Pillow's formats, because some of its other readers are stubs, and the EPS reader starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "PSD", "QOI", "DIB", "PCX", "TGA")
_HEIF_MARK = re.compile(rb"ftyp(he[iv][cxms]|m[is]f1)")
# DICOM's prefix, after the preamble or without it. Without a header, the file starts with a tag of group 2 or 8, and
# then its type or, in group 8, its length.
_DICOM_MARK = re.compile(
    rb"(.{128})?DICM|([\x02\x08]\0.\0|\0\x08\0.)(UL|UI|OB|CS|DA)|\x08\0(\0\0\x04|[\x05\x08\x12\x16]\0.)\0\0\0", re.S
)
_HEAD = 132

ENCODED = "ssl_framework.jpeg"
"""The key in an image's `info` for the bytes of a JPEG that hasn't been decoded."""

Decoded = Image.Image | np.ndarray
_DAMAGED_METADATA = (SyntaxError, TypeError, ValueError, struct.error)
# Pillow refuses a PNG whose colour profile or comment is over 1 MiB. Its limit on all of them together stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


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
        pixels = read_pixels(Path(path), decoding)
    except InputError as error:
        raise UnreadableImage(os.fspath(path), str(error)) from error
    return (pixels * 255).round().byte() if pixels.is_floating_point() else pixels


def read_pixels(content: Path | bytes, decoding: Decoding) -> Tensor:
    """A file's picture as (C, H, W), with all of its depth. An `InputError` holds only the reason."""
    return to_tensor(as_picture(decode(content, decoding), decoding))[0].contiguous()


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
    if ENCODED in image.info:
        return [image]
    if decoding.channels not in (1, 3) or is_deep(image):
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
            if (library := _library_for(file)) and find_spec(library):
                return True
            return _open(file).format not in ("DIB", "PCX", "TGA")  # almost any file can pass for these formats
    except PermissionError:  # it may be one, and is then reported as skipped
        return True
    except Exception:  # decoders refuse other files with many unrelated exception types
        return False


def _library_for(file: IO[bytes]) -> str | None:
    """The optional library that a file's first bytes call for."""
    head = file.read(_HEAD)
    file.seek(0)
    if _DICOM_MARK.match(head):
        return "pydicom"
    return "pillow_heif" if _HEIF_MARK.match(head, 4) and b"avif" not in head[:40] else None


def _decode(file: IO[bytes], decoding: Decoding) -> Decoded:
    if (library := _library_for(file)) and not find_spec(library):
        raise InputError(f"its format needs another library. Run: pip install {library}")
    if library == "pydicom":
        from ssl_framework.data.dicom import read_dicom

        with warnings.catch_warnings(action="ignore"):  # pydicom warns of fields that stray from the standard
            return read_dicom(file, decoding)
    if library == "pillow_heif":
        from pillow_heif import HeifImageFile

        return _within_limit(HeifImageFile(file)).convert()  # libheif has turned it upright
    is_tiff = file.read(4) in TIFF_MARKS
    file.seek(0)
    if is_tiff and (bands := tiff_bands(file, decoding, lambda: _upright(_open(file)))) is not None:
        return bands
    image = _within_limit(_open(file))
    if decoding.keeps_jpegs and decoding.channels == 3 and _is_ordinary_jpeg(image):
        file.seek(0)
        if (content := bytearray(file.read())).endswith(b"\xff\xd9"):  # only Pillow notices a file that is cut short
            image.info[ENCODED] = content
            return image
    if decoding.min_side and image.format in ("JPEG", "MPO"):
        image.draft(None, (decoding.min_side,) * 2)
    if (values := _deep_bands(file, image)) is not None:
        has_alpha = values.shape[2] != 3 and decoding.channels in (1, 3)
        return on_white(values, 65535, decoding) if has_alpha else values
    upright = _upright(image)
    if not is_deep(upright):
        return upright
    return np.asarray(upright, np.uint16 if (image.format, image.mode) == ("PPM", "I") else None)


def _deep_bands(file: IO[bytes], image: ImageFile.ImageFile) -> np.ndarray | None:
    """The 16-bit bands of a PNG or PPM file, of which Pillow would keep only the high bytes. None for other files."""

    def unpacked_as(layout: str) -> np.ndarray:
        again = _open(file)
        again.tile = [again.tile[0]._replace(args=layout)]
        return np.asarray(_upright(again), np.uint16)

    if image.format not in ("PNG", "PPM"):
        return None
    codec, _, start, args = image.tile[0]
    if args in ("RGB;16B", "RGBA;16B"):
        return unpacked_as(f"{image.mode};16B") << 8 | unpacked_as(f"{image.mode};16L")
    if args == "LA;16B":
        return (halves := unpacked_as("RGBA"))[..., ::2] << 8 | halves[..., 1::2]
    if (codec, image.mode) == ("ppm", "RGB") and isinstance(args, tuple) and (white := args[-1]) > 255:
        file.seek(start)
        values = np.frombuffer(file.read(), ">u2", 3 * image.width * image.height).reshape(image.height, -1, 3)
        return (values * (65535 / white)).round().clip(0, 65535).astype(np.uint16)
    return None


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    with warnings.catch_warnings(action="ignore"):  # Pillow warns of odd metadata, and of size, which we check
        return Image.open(file, formats=_FORMATS)


def _is_ordinary_jpeg(image: Image.Image) -> bool:
    """Whether any decoder gives the picture as it is seen: grey or RGB, and upright."""
    with warnings.catch_warnings(action="ignore"), suppress(*_DAMAGED_METADATA):
        is_plain = image.format == "JPEG" and image.mode in ("RGB", "L")
        return is_plain and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return False


def _within_limit(image: ImageFile.ImageFile) -> ImageFile.ImageFile:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(TOO_LARGE)
    return image


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with warnings.catch_warnings(action="ignore"), suppress(*_DAMAGED_METADATA):
        ImageOps.exif_transpose(image, in_place=True)  # damaged metadata is no reason to lose the picture
    return image


def is_deep(image: Decoded) -> bool:
    """Whether the image has more than 8 bits, so that Pillow's conversion would clip it at 255."""
    if isinstance(image, np.ndarray):
        return image.dtype not in (np.uint8, bool)
    return image.mode.startswith("I") or image.mode == "F"
