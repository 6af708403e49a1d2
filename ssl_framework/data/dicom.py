"""A DICOM file's first frame, as a viewer shows it."""

from typing import IO

import numpy as np
import pydicom
from pydicom import pixels

from ssl_framework.data.pixels import MAX_PIXELS, TOO_LARGE, Decoding
from ssl_framework.errors import InputError

_WHITE = np.iinfo(np.uint16).max


def read_dicom(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    """(H, W) or (H, W, 3) values. A `value_range`, in rescaled units such as Hounsfield's, replaces the window."""
    data = pydicom.dcmread(file)
    if not (data.get("Rows") and data.get("Columns")):
        raise InputError("it is a DICOM file without an image. Remove it")
    if data.Rows * data.Columns > MAX_PIXELS:
        raise InputError(TOO_LARGE)
    if not pixels.get_decoder(data.file_meta.TransferSyntaxUID).is_available:
        raise InputError("its compression needs another package. Run: pip install 'pylibjpeg[all]'")
    stored, kind = pixels.pixel_array(data, index=0), data.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, data)[..., :3]
        return _to_range(colours, np.iinfo(colours.dtype).max, decoding)
    if stored.ndim == 3:
        return _to_range(stored, 2**data.BitsStored - 1, decoding)
    values = pixels.apply_modality_lut(stored, data)
    if decoding.value_range:
        black, white = decoding.value_range
    elif data.get("VOILUTSequence") or data.get("WindowWidth"):
        with np.errstate(over="ignore"):  # values far outside the window reveal its black and white
            black, white = sorted(pixels.apply_voi_lut(np.array([-(2**30), 2**30]), data).tolist())
            values = pixels.apply_voi_lut(values.round().astype(int) if data.get("VOILUTSequence") else values, data)
    else:
        black, white = float(values.min()), float(values.max())
    shades = ((values.astype(np.float32) - black) / ((white - black) or 1)).clip(0, 1)
    return _to_range(1 - shades if kind == "MONOCHROME1" else shades, 1, decoding)


def _to_range(values: np.ndarray, white: float, decoding: Decoding) -> np.ndarray:
    """Values from 0 to `white`, in a form that `decoding` reads as running from black to white."""
    if values.dtype == np.uint8 and white == 255:
        return values
    if decoding.value_range:
        return np.interp(values, (0, white), decoding.value_range).astype(np.float32)
    return (values * (_WHITE / white)).round().astype(np.uint16)
