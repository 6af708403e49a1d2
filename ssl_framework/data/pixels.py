"""From pixels of any depth and number of channels to the uint8 that training takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssl_framework.errors import InputError, require_positive

Picture = list[Image.Image]
"""One RGB image, or a grey one for each channel."""


@dataclass(frozen=True)
class Decoding:
    """How images are read.

    Attributes:
        channels: 3 is the picture that a person sees, and 1 the same in grey. Any other number takes that many bands
            as they are.
        value_range: The values that become black and white, in images of more than 8 bits.
    """

    channels: int = 3
    value_range: Sequence[float] | None = None

    def __post_init__(self) -> None:
        require_positive(channels=self.channels)
        ends = self.value_range
        if ends is not None and not (np.shape(ends) == (2,) and np.isfinite(ends).all() and ends[0] < ends[1]):
            raise InputError(f"value_range is [black, white], such as [0, 4095] for 12 bits, but is {ends!r}.")
        object.__setattr__(
            self, "value_range", None if ends is None else tuple(map(float, ends))
        )  # to compare and hash

    def to_bytes(self, values: np.ndarray) -> np.ndarray:
        """(..., bands) numbers as uint8 (..., channels)."""
        if values.dtype != np.uint8:
            black, white = self.value_range if self.value_range and values.dtype != bool else usual_range(values)
            scaled = (values.astype(np.float32) - black) * np.float32(255 / (white - black))
            values = np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)
        return self._with_channels(values)

    def picture(self, values: np.ndarray) -> Picture:
        """Of (H, W) or (H, W, bands) numbers."""
        pixels = self.to_bytes(np.atleast_3d(values))
        return [Image.fromarray(plane) for plane in ([pixels] if self.channels == 3 else np.moveaxis(pixels, 2, 0))]

    def _with_channels(self, pixels: np.ndarray) -> np.ndarray:
        bands = pixels.shape[-1]
        if bands == self.channels:
            return pixels
        if (bands, self.channels) == (1, 3):
            return pixels.repeat(3, -1)
        if (bands, self.channels) == (3, 1):
            return (pixels @ np.array([[0.299], [0.587], [0.114]], np.float32)).round().astype(np.uint8)
        raise InputError(f"it has {bands} channels, not {self.channels}. To train on it, set --model.channels {bands}")


def usual_range(values: np.ndarray) -> tuple[float, float]:
    """16-bit integers span their type. Other types carry no scale, so take the usual one that holds the values."""
    if values.dtype.kind in "ui" and values.dtype.itemsize == 2:
        return 0, np.iinfo(values.dtype).max
    largest = values[np.isfinite(values)].max(initial=0)
    scales = (1, 255) if values.dtype.kind in "fb" else (255,)
    return 0, next((scale for scale in scales if largest <= 1.5 * scale), 65535)


def range_advice(values: np.ndarray) -> str | None:
    """What to tell someone whose pixels would lose their contrast without a `value_range`."""
    if values.dtype in (np.uint8, bool) or not (finite := values[np.isfinite(values)]).size:
        return None
    low, high, white = float(finite.min()), float(finite.max()), usual_range(values)[1]
    if low > -0.05 * min(high, white) and white / 4 < high <= 1.5 * white:
        return None
    return (
        f"values from {low:g} to {high:g}, where 0 is black and {white:g} white. To keep their contrast, set "
        "value_range, as in --data.value_range '[0, 4095]' for 12 bits."
    )


def to_tensor(pictures: Sequence[Picture]) -> Tensor:
    """Pictures of one size as uint8 (B, C, H, W)."""
    stacked = np.stack([np.dstack([np.asarray(plane) for plane in picture]) for picture in pictures])
    return torch.from_numpy(stacked).permute(0, 3, 1, 2).contiguous()
