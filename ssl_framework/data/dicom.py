"""A DICOM file's first frame, as a viewer shows it. The steps are those of the standard's PS3.3, C.11."""

import io
from typing import IO

import numpy as np
import pydicom
from pydicom import Dataset, pixels, uid
from pydicom.pixels.utils import get_expected_length

from ssl_framework.data.pixels import MAX_PIXELS, TOO_LARGE, Decoding
from ssl_framework.errors import InputError
from ssl_framework.types import BY_TYPE

_WHITE = np.iinfo(np.uint16).max
_PREAMBLE = 128


def read_dicom(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    """(H, W) or (H, W, 3) values. A `value_range`, in rescaled units such as Hounsfield's, replaces the window."""
    data = _dataset(file)
    stored, kind = _first_frame(data), data.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, data)[..., :3]
        is_bytes = data.RedPaletteColorLookupTableDescriptor[2] == 8 and colours.max() <= 255  # maybe kept in 16 bits
        return _to_range(colours, 255 if is_bytes else np.iinfo(colours.dtype).max, decoding)
    if stored.ndim == 3:
        return _to_range(stored, 2**data.BitsStored - 1, decoding)
    _take_from_functional_groups(data)
    values, shown = _rescaled(stored, data), ~_padding(stored, data)
    shades = _between(values, *decoding.value_range) if decoding.value_range else _windowed(values, data)
    if shades is None and decoding.chosen_range != BY_TYPE and stored.dtype == np.uint8 and (values == stored).all():
        shades = values / (2**data.BitsStored - 1)  # a picture of 8 bits or fewer
    if decoding.measures and (decoding.value_range or (shades is None and decoding.chosen_range != BY_TYPE)):
        return np.where(shown, values, np.nan)
    if shades is None:
        own = values.min(where=shown, initial=np.inf), values.max(where=shown, initial=-np.inf)
        shades = _between(values, *(decoding.ends or own))
    return _to_range(np.where(shown, 1 - shades if kind == "MONOCHROME1" else shades, 0), 1, decoding)


def _dataset(file: IO[bytes]) -> Dataset:
    """The file's elements. Some scanners leave out the preamble, or the whole header."""
    lacks_preamble = file.read(_PREAMBLE + 4).rfind(b"DICM") == 0
    file.seek(0)
    data = pydicom.dcmread(io.BytesIO(bytes(_PREAMBLE) + file.read()) if lacks_preamble else file, force=True)
    if not (data.get("Rows") and data.get("Columns")):
        raise InputError("it is a DICOM file without an image. Remove it")
    if data.Rows * data.Columns > MAX_PIXELS:
        raise InputError(TOO_LARGE)
    if not data.file_meta.get("TransferSyntaxUID"):
        if "PixelData" in data and data["PixelData"].is_undefined_length:
            raise InputError("it is compressed, but has no DICOM header to say how. Export it again with its header")
        # pydicom has found the byte order, which is all that plain pixels need.
        data.file_meta.TransferSyntaxUID = (
            uid.ExplicitVRLittleEndian if data.original_encoding[1] else uid.ExplicitVRBigEndian
        )
    data.BitsStored = data.get("BitsStored") or data.BitsAllocated
    is_plain = "PixelData" in data and not data["PixelData"].is_undefined_length
    if is_plain and data.get("NumberOfFrames") and len(data.PixelData) < get_expected_length(data):
        data.NumberOfFrames = 1  # it holds fewer than it declares, and the first is enough
    return data


def _first_frame(data: Dataset) -> np.ndarray:
    syntax = data.file_meta.TransferSyntaxUID
    try:
        return pixels.pixel_array(data, index=0)
    except NotImplementedError as error:
        raise InputError(f"pydicom can't decode it ({syntax.name}). Export it without compression") from error
    except RuntimeError as error:  # no plugin is installed, or each has failed, as Pillow does on a 12-bit JPEG
        if "pylibjpeg" in pixels.get_decoder(syntax).available_plugins or syntax == uid.RLELossless:
            raise InputError(f"its pixels ({syntax.name}) can't be decoded. Replace or remove it") from error
        raise InputError(
            f"no installed package decodes it ({syntax.name}). Run: pip install 'pylibjpeg[all]'"
        ) from error


def _take_from_functional_groups(data: Dataset) -> None:
    """Copy an enhanced file's rescale and window for its first frame to where other files have them."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            for element in _first(_first(data, groups), name):
                data.add(element)


def _first(data: Dataset, sequence: str) -> Dataset:
    return (data.get(sequence) or [Dataset()])[0]


def _padding(stored: np.ndarray, data: Dataset) -> np.ndarray:
    """Where the pixels are no part of the image, as in the corners of a round CT slice."""
    padding, prefix = ~np.isfinite(stored), {"float32": "Float", "float64": "DoubleFloat"}.get(stored.dtype.name, "")
    ends = [end for name in ("Value", "RangeLimit") if (end := data.get(f"{prefix}PixelPadding{name}")) is not None]
    if not ends:
        return padding
    low, high = np.sort(np.array(ends).astype(stored.dtype))[[0, -1]]  # some files write -2000 as 63536
    if (stored < low).any() and (stored > high).any():  # real pixels have that value too, such as water's 0
        return padding
    return padding | (low <= stored) & (stored <= high)


def _rescaled(stored: np.ndarray, data: Dataset) -> np.ndarray:
    if (table := _first(data, "ModalityLUTSequence")).get("LUTData"):
        return _looked_up(stored, table, data, signed=stored.dtype.kind == "i")[0]
    # `apply_modality_lut` fails if either number is empty, and ignores one that comes alone.
    return stored.astype(float) * (_number(data, "RescaleSlope") or 1) + (_number(data, "RescaleIntercept") or 0)


def _number(data: Dataset, name: str) -> float | None:
    """An element's first value. Some programs write it with their country's decimal comma."""
    value = np.ravel(data.get(name))[0]
    return None if value in (None, "") else float(str(value).replace(",", "."))


def _windowed(values: np.ndarray, data: Dataset) -> np.ndarray | None:
    """Shades from 0 to 1 by the file's first lookup table or window, or None if it has neither."""
    if (table := _first(data, "VOILUTSequence")).get("LUTData"):
        signed = data.get("PixelRepresentation") == 1 or (_number(data, "RescaleIntercept") or 0) < 0
        levels, highest = _looked_up(values, table, data, signed)
        return levels / (2 ** highest.bit_length() - 1 or 1)  # the depth that a table declares is often wrong
    centre, width = _number(data, "WindowCenter"), _number(data, "WindowWidth")
    if centre is None or not width or width < 0:
        return None
    function = data.get("VOILUTFunction") or "LINEAR"
    # pydicom's result spans the rescaled range of the stored bits. One bit and no rescale make that 0 to 1.
    window = Dataset()
    window.PhotometricInterpretation, window.BitsStored, window.PixelRepresentation = "MONOCHROME2", 1, 0
    window.WindowCenter, window.WindowWidth = centre, width
    window.VOILUTFunction = "LINEAR_EXACT" if function == "LINEAR" and width < 1 else function  # LINEAR takes 1 off
    with np.errstate(over="ignore"):  # far outside a sigmoid window
        return pixels.apply_windowing(values, window)


def _looked_up(values: np.ndarray, table: Dataset, data: Dataset, signed: bool) -> tuple[np.ndarray, int]:
    """The table's entry for each value, and its highest entry.

    pydicom's `apply_voi` wraps values around to the entries' type, and `apply_modality_lut` takes no 12-bit entries.
    """
    count, first, _ = table.LUTDescriptor
    count, first = count % 2**16 or 2**16, first - 2**16 if signed and first >= 2**15 else first
    entries = table.LUTData
    if isinstance(entries, bytes):
        word = "<u2" if data.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * count else "u1")
    entries = np.ravel(entries)[:count]
    return entries.take(np.rint(values).astype(int) - first, mode="clip").astype(float), int(entries.max())


def _between(values: np.ndarray, black: float, white: float) -> np.ndarray:
    return ((values.astype(np.float32) - float(black)) / (float(white - black) or 1)).clip(0, 1)


def _to_range(values: np.ndarray, white: float, decoding: Decoding) -> np.ndarray:
    """Values from 0 to `white`, in a form that `decoding` reads as running from black to white."""
    if values.dtype == np.uint8 and white == 255:
        return values
    if decoding.measures:
        return np.empty((0, 0))
    if decoding.ends:
        return np.interp(values, (0, white), decoding.ends).astype(np.float32)
    return (values * (_WHITE / white)).round().astype(np.uint16)
