"""Images of more than 8 bits or of many bands, which Pillow would reduce or can't read."""

from typing import IO

import numpy as np
import tifffile

from ssl_framework.data.pixels import MAX_PIXELS, TOO_LARGE, Decoding
from ssl_framework.errors import InputError

TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_ALPHAS = (1, 2)


def tiff_bands(file: IO[bytes], decoding: Decoding) -> np.ndarray | None:
    """Read a TIFF as upright (H, W, bands) values. Return None if Pillow should read this file instead."""
    with tifffile.TiffFile(file) as tiff:
        page, as_seen = tiff.pages.first, decoding.channels in (1, 3)
        has_alpha = as_seen and page.samplesperpixel in (2, 4) and any(kind in _ALPHAS for kind in page.extrasamples)
        is_deep = isinstance(page.bitspersample, int) and page.bitspersample > 8
        is_picture = page.samplesperpixel == 1 or has_alpha or page.photometric == _RGB
        if as_seen and (page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) or (is_picture and not is_deep)):
            return None
        stored = tiff.series[0] if not as_seen and page.samplesperpixel == 1 else page  # a page for each band
        if page.imagewidth * page.imagelength > MAX_PIXELS or stored.size > 4 * MAX_PIXELS:
            raise InputError(TOO_LARGE)
        if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.predictor not in tifffile.TIFF.UNPREDICTORS:
            # Pillow has the codec, but reduces deep colour, and garbles most big-endian numbers.
            if as_seen and page.samplesperpixel == 1 and (tiff.byteorder == "<" or page.dtype == np.uint16):
                return None
            raise InputError("its compression needs another package. Run: pip install imagecodecs")
        values = np.moveaxis(stored.asarray(), [stored.axes.index("Y"), stored.axes.index("X")], [0, 1])
        values = _upright(values.reshape(*values.shape[:2], -1), page.tags.valueof("Orientation", 1))
        if page.photometric == _MIN_IS_WHITE and values.dtype.kind == "u":
            black, white = decoding.range_of(values)
            values = (black + white - values.clip(black, white)).astype(values.dtype)
        return on_white(values, decoding) if has_alpha else values


def on_white(values: np.ndarray, decoding: Decoding) -> np.ndarray:
    """Composite onto white if the last band looks like a mask. Some writers mark a band of measurements as alpha."""
    colour, alpha = values[..., :-1], values[..., -1:]
    if np.isin(alpha, [0, alpha.max()]).mean() < 0.5:
        return values
    opacity = alpha / (alpha.max() or 1)
    return (colour * opacity + decoding.range_of(colour)[1] * (1 - opacity)).astype(values.dtype)


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation > 4 else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
