"""The TIFF files that Pillow would misread: deep ones, stacks of channels, and those with bands of measurements."""

from collections.abc import Callable
from functools import cache
from typing import IO

import numpy as np
import tifffile
from PIL import Image

from ssl_framework.console import announce
from ssl_framework.data.pixels import MAX_PIXELS, TOO_LARGE, Decoding, as_type, on_white, turned
from ssl_framework.errors import InputError, setting

TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB, _YCBCR = 0, 1, 2, 6
_PREMULTIPLIED, _ALPHAS = 1, (1, 2)
_NEEDS_CODEC = "its compression needs another package. Run: pip install imagecodecs"


def tiff_bands(file: IO[bytes], decoding: Decoding, by_pillow: Callable[[], Image.Image]) -> np.ndarray | None:
    """Read a TIFF as upright (H, W, bands) values. Return None if Pillow should read this file instead."""
    with tifffile.TiffFile(file) as tiff:
        page, as_seen = tiff.pages.first, decoding.channels in (1, 3)
        has_alpha = as_seen and page.samplesperpixel in (2, 4) and any(kind in _ALPHAS for kind in page.extrasamples)
        has_depth = isinstance(page.bitspersample, int) and page.bitspersample > 8
        is_picture = page.samplesperpixel == 1 or has_alpha or page.photometric == _RGB
        # A microscope writes a page for each channel.
        is_stack = page.samplesperpixel == 1 and (not as_seen or _has_channel_pages(tiff, decoding.channels))
        suits_pillow = page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) or (is_picture and not has_depth)
        stored = tiff.series[0] if is_stack else page
        if page.imagewidth * page.imagelength > MAX_PIXELS or stored.size > 4 * MAX_PIXELS:
            raise InputError(TOO_LARGE)
        if as_seen and (page.photometric, page.compression, page.subsampling, page.dtype) == (_YCBCR, 1, (1, 1), "u1"):
            bands = np.moveaxis(_upright_bands(page, page), 2, 0)  # Pillow reads such files only from version 13
            return np.asarray(Image.merge("YCbCr", list(map(Image.fromarray, bands))).convert("RGB"))
        if as_seen and not is_stack and suits_pillow:
            return _without_other_bands(page, by_pillow)
        if not _has_codec(page):
            # Pillow has the codec, but reduces deep colour, and garbles most big-endian numbers.
            if not is_stack and page.samplesperpixel == 1 and (tiff.byteorder == "<" or page.dtype == np.uint16):
                return None
            raise InputError(_NEEDS_CODEC)
        values = _upright_bands(stored, page)
        if page.photometric == _MIN_IS_WHITE and values.dtype.kind == "u" and not decoding.measures:
            black, white = decoding.range_of(values)
            values = as_type(black + white - values.clip(black, white), values.dtype)
        if (
            as_seen
            and not has_alpha
            and (page.photometric, values.shape[2]) == (_RGB, 4)
            and not np.ptp(values[..., 3])
        ):
            return values[..., :3]  # the fourth band is only padding
        is_mask = has_alpha and _ends_in_a_mask(values)
        return on_white(values, values[..., -1].max() or 1, decoding) if is_mask else values


def _without_other_bands(page: tifffile.TiffPage, by_pillow: Callable[[], Image.Image]) -> np.ndarray | None:
    """The colours of an 8-bit TIFF that also has measurements, such as near infrared. None for any other TIFF."""
    colours = {_RGB: 3, _MIN_IS_BLACK: 1}.get(page.photometric)
    if colours is None or page.samplesperpixel <= colours or page.bitspersample != 8:
        return None
    values = _upright_bands(page, page) if _has_codec(page) else np.asarray(by_pillow())
    if values.shape[2] > colours and _ends_in_a_mask(values[..., : colours + 1]):
        return None
    if _PREMULTIPLIED in page.extrasamples and not _has_codec(page):  # Pillow has divided the colours by the band
        raise InputError(_NEEDS_CODEC)
    _tell_of_bands(colours, page.samplesperpixel)
    return values[..., :colours]


@cache
def _tell_of_bands(colours: int, bands: int) -> None:
    announce(
        f"Some TIFF files have {bands} bands, and band {colours + 1} doesn't look like transparency. They are read as "
        f"{'RGB' if colours == 3 else 'grey'}, without it. To use all, set {setting('model.channels', str(bands))}."
    )


def _has_codec(page: tifffile.TiffPage) -> bool:
    return page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in tifffile.TIFF.UNPREDICTORS


def _upright_bands(stored: tifffile.TiffPage | tifffile.TiffPageSeries, page: tifffile.TiffPage) -> np.ndarray:
    values = np.moveaxis(stored.asarray(), [stored.axes.index("Y"), stored.axes.index("X")], [0, 1])
    return turned(values.reshape(*values.shape[:2], -1), page.tags.valueof("Orientation", 1))


def _has_channel_pages(tiff: tifffile.TiffFile, channels: int) -> bool:
    """Whether the pages are an image's `channels`, and not frames, slices or sheets of paper."""
    return channels > 1 and tiff.series[0].axes == "CYX" and tiff.series[0].shape[0] == channels


def _ends_in_a_mask(values: np.ndarray) -> bool:
    """Whether most of what the last band lets show is opaque. TIFF writers often mark measurements as alpha."""
    # Zeros prove nothing: near infrared has them over water, and outside a survey. Black ink is often all soft edges.
    band = values[..., -1]
    shown = band[(band != 0) & values[..., :-1].any(-1)]
    return bool(2 * (shown == band.max()).sum() >= shown.size)
