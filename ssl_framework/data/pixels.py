"""From pixels of any depth and number of channels to what training takes: uint8, or floats in [0, 1] if deeper."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssl_framework.augment.spatial import center_box
from ssl_framework.errors import InputError, require_positive, setting
from ssl_framework.types import BY_TYPE, ChosenRange, Framing

MAX_PIXELS = 2**27
TOO_LARGE = f"it has more than {MAX_PIXELS:,} pixels. Cut it into tiles, or shrink it"

Picture = list[Image.Image]
"""One RGB image, or a grey one for each channel. Those of more than 8 bits have the mode F, and run from 0 to 1."""


@dataclass(frozen=True)
class Decoding:
    """How images are read.

    Attributes:
        channels: 3 reads an image as RGB, and 1 as grey. Any other number takes that many bands unchanged.
        value_range: The values that become black and white, in images of more than 8 bits.
        chosen_range: It serves without a `value_range`, and leaves a DICOM its window. If it is None, opening a source
            chooses it.
        white: The white level of floats and wide integers if there is no range. By default it is set per image.
        min_side: A JPEG may be decoded at a half, a quarter or an eighth of its size, if both sides stay this long.
        keeps_jpegs: Only the header of an ordinary JPEG is read. The image's `info` has its bytes, to decode later.
        measures: Decoding gives the stored values that a range would apply to, and none if a file has its own scale.
        may_choose: Opening a source may also replace a `chosen_range` that would leave its images black or white.
    """

    channels: int = 3
    value_range: Sequence[float] | None = None
    chosen_range: ChosenRange = None
    white: float | None = None
    min_side: int | None = None
    keeps_jpegs: bool = field(default=False, repr=False)  # it doesn't change the pixels, and cache keys hash the repr
    measures: bool = field(default=False, repr=False)
    may_choose: bool = field(default=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        require_positive(channels=self.channels)
        ends = self.value_range
        if ends is not None and not (np.shape(ends) == (2,) and np.isfinite(ends).all() and ends[0] < ends[1]):
            raise InputError(f"value_range is [black, white], such as [0, 4095] for 12 bits, but is {ends!r}.")
        for name in ("value_range", "chosen_range"):  # as tuples, which are hashable
            if (given := getattr(self, name)) is not None and not isinstance(given, str):
                object.__setattr__(self, name, tuple(map(float, given)))

    @property
    def ends(self) -> Sequence[float] | None:
        """The range that was set or chosen, if there is one."""
        return self.value_range or (None if self.chosen_range == BY_TYPE else self.chosen_range)

    @property
    def takes_negatives(self) -> bool:
        """Whether values below zero are meant, and no sign of images that were normalised already."""
        return bool(self.value_range or (self.ends and self.ends[0] < 0))

    def to_pixels(self, values: np.ndarray) -> np.ndarray:
        """Convert (..., bands) numbers to (..., channels): uint8 if that loses nothing, or else float32 in [0, 1]."""
        if values.dtype != np.uint8:
            black, white = self.range_of(values)
            with np.errstate(over="ignore"):  # no data is often the lowest float
                values = np.nan_to_num((values.astype(np.float32) - black) / np.float32(white - black)).clip(0, 1)
            # A sparse sample shows quickly that most deep images don't fit.
            values = _as_bytes(values) if _fit_bytes(values.flat[::101]) and _fit_bytes(values) else values
        return self._with_channels(values)

    def range_of(self, values: np.ndarray) -> Sequence[float]:
        """The values that become (black, white)."""
        if values.dtype in (bool, np.uint8):
            return 0, 1 if values.dtype == bool else 255
        if self.ends:
            return self.ends
        if values.dtype.kind in "ui" and values.dtype.itemsize <= 2:
            return 0, np.iinfo(values.dtype).max
        return 0, self.white or usual_white(values)

    def picture(self, values: np.ndarray) -> Picture:
        """Convert (H, W) or (H, W, bands) numbers to a `Picture`."""
        pixels = self.to_pixels(np.atleast_3d(values))
        is_rgb = self.channels == 3 and pixels.dtype == np.uint8
        return [Image.fromarray(plane) for plane in ([pixels] if is_rgb else np.moveaxis(pixels, 2, 0))]

    def _with_channels(self, pixels: np.ndarray) -> np.ndarray:
        bands = pixels.shape[-1]
        if bands == self.channels:
            return pixels
        if (bands, self.channels) == (1, 3):
            return pixels.repeat(3, -1)
        if (bands, self.channels) == (3, 1):
            grey = pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)
            return grey.round().astype(np.uint8) if pixels.dtype == np.uint8 else grey.clip(0, 1)
        fix = f"To train on it, set {setting('model.channels', str(bands))}"
        raise InputError(f"it has {bands} channels, not {self.channels}. {fix}")


def usual_white(values: np.ndarray) -> float:
    """Guess the white level (1, 255 or 65535) of numbers whose dtype has no scale, ignoring a few hot pixels."""
    finite = values[np.isfinite(values)]
    bright = np.quantile(finite.astype(float), 0.99, method="higher") if finite.size else 0
    if values.dtype.kind == "f" and bright <= 8:  # clipping highlights is better than leaving only 8 grey levels
        return 1
    return 255 if bright <= 510 else 65535


def in_8_bits(picture: Picture) -> Image.Image:
    """An RGB or grey image to show. Of any other number of channels, it is the first."""
    if picture[0].mode != "F":
        return picture[0]
    planes = [Image.fromarray(_as_bytes(np.asarray(plane))) for plane in picture[:3]]
    return Image.merge("RGB", planes) if len(picture) == 3 else planes[0]


def _fit_bytes(shades: np.ndarray) -> bool:
    levels = shades * 255
    return bool((abs(levels - (whole := levels.round())) <= 2e-6 * whole).all())


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.dtype == np.uint8 else (pixels * 255).round().astype(np.uint8)


def to_tensor(picture: Picture) -> Tensor:
    """A picture as (1, C, H, W). It is channels-last in memory, in which torch resizes bytes fastest."""
    return torch.from_numpy(np.dstack([np.asarray(plane) for plane in picture]))[None].permute(0, 3, 1, 2)


def center_crop(picture: Picture, size: int, framing: Framing, side: int | None = None) -> Picture:
    """What evaluation at `size` px sees, with a shorter side of `side` or `size`. Pillow does it, as in exports."""
    top, left, height, width = center_box(picture[0].height, picture[0].width, size, framing)
    box, resampling = (left, top, left + width, top + height), Image.Resampling[framing.interpolation.upper()]
    shape = [round(each * (side or size) / size) for each in framing.shape(size)]
    return [plane.crop(box).resize((shape[1], shape[0]), resampling) for plane in picture]


def on_white(values: np.ndarray, opaque: float, decoding: Decoding) -> np.ndarray:
    colour, opacity = values[..., :-1], values[..., -1:] / opaque
    if decoding.measures:
        return colour
    return as_type(colour * opacity + decoding.range_of(colour)[1] * (1 - opacity), values.dtype)


def as_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A range may reach past the type's limits, where integers would wrap around."""
    return (values if dtype.kind == "f" else values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation > 4 else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
