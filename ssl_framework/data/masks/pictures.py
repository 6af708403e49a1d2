"""The pixels of mask files, before anything is known of what they mean. A colour is written as 0xRRGGBB."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from ssl_framework.console import progress
from ssl_framework.data.files import decode, is_deep
from ssl_framework.data.masks.base import IGNORED
from ssl_framework.data.pixels import Decoding
from ssl_framework.errors import InputError

GREY, WHITE = 0x010101, 0xFFFFFF
_GREYS = np.arange(256) * GREY
_MOST_COLOURS = 200_000
_RIPPLE = 4


@dataclass
class Survey:
    """What some masks hold together.

    Attributes:
        pixels: The number of pixels of each colour.
        edges: How many of them differ from the pixel to the right or the one below.
        first: The first file with each colour.
        palette: The pairs of index and colour that are used, or None unless all files have a palette.
        jpeg: The first JPEG file, if any.
    """

    pixels: Counter[int] = field(default_factory=Counter)
    edges: Counter[int] = field(default_factory=Counter)
    first: dict[int, str] = field(default_factory=dict)
    palette: set[tuple[int, int]] | None = field(default_factory=set)
    jpeg: str | None = None

    def flat_share(self, *colours: int) -> float:
        """The share of these colours' pixels that lie inside an area. Blurred edges and noise have next to none."""
        return 1 - sum(self.edges[each] for each in colours) / max(1, sum(self.pixels[each] for each in colours))


def survey_of(files: Iterable[str]) -> Survey:
    survey = Survey()
    for file in progress(list(dict.fromkeys(files)), "Reading the masks"):
        values, colours = read_picture(file)
        is_jpeg = file.lower().endswith((".jpg", ".jpeg"))
        edges = values[_is_edge(values, is_noisy=is_jpeg and colours is None and bool((values % GREY).any()))]
        for counter, pixels in ((survey.edges, edges), (survey.pixels, values)):
            used, counts = _counted(pixels)
            shown = (used if colours is None else colours[used]).tolist()
            for colour, count in zip(shown, counts.tolist(), strict=True):
                counter[colour] += count
                survey.first.setdefault(colour, file)
        if colours is None or colours is _GREYS:
            survey.palette = None
        elif survey.palette is not None:
            survey.palette |= set(zip(used.tolist(), shown, strict=True))
        if is_jpeg:
            survey.jpeg = survey.jpeg or file
        if len(survey.pixels) > _MOST_COLOURS:
            raise InputError(
                f"{file} and the masks before it have as many colours as photos. Give masks, as PNG files."
            )
    return survey


def read_picture(file: str) -> tuple[np.ndarray, np.ndarray | None]:
    """A mask's upright (H, W) values and the colour of each value, or else its colours and None."""
    try:
        image = decode(Path(file), Decoding())
    except InputError as error:
        raise InputError(f"Can't read the mask {file}: {error}.") from error
    if isinstance(image, np.ndarray) or is_deep(image):
        image = _in_8_bits(np.asarray(image), file)
    if image.mode == "P":  # converting it would lose the indices
        palette = np.array([*(image.getpalette() or ()), *[0] * 768][:768]).reshape(256, 3)
        return np.asarray(image), _packed(palette)
    if image.mode in ("1", "L"):
        return np.asarray(image.convert("L")), _GREYS
    bands = np.asarray(image.convert("RGBA"))
    colours, alpha = _packed(bands), bands[..., 3]
    if alpha.min() < 255:
        is_shown = alpha > alpha.max() // 2
        is_only_alpha = not colours[is_shown].any() and not is_shown.all()
        colours = np.where(is_shown, WHITE if is_only_alpha else colours, 0)
    return colours, None


def bands_of(colours: np.ndarray) -> np.ndarray:
    return np.stack([colours >> 16, colours >> 8 & 255, colours & 255], -1)


def name_of(colour: int) -> str:
    return f"#{colour:06x}" if colour % GREY else str(colour // GREY)


def _packed(bands: np.ndarray) -> np.ndarray:
    red, green, blue = (bands[..., n].astype(np.int32) for n in range(3))
    return red << 16 | green << 8 | blue


def _is_edge(values: np.ndarray, is_noisy: bool) -> np.ndarray:
    """Where a pixel differs from the one to its right or below it. In a JPEG's colours, small steps don't count."""
    if is_noisy:
        bands = bands_of(values)
        return np.maximum(*(np.abs(bands - np.roll(bands, -1, axis)).max(2) for axis in (0, 1))) > _RIPPLE
    return (values != np.roll(values, -1, 0)) | (values != np.roll(values, -1, 1))


def _counted(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like `np.unique`, but it sorts runs of equal pixels, of which a mask has few."""
    values = values.ravel()
    starts = np.flatnonzero(np.concatenate([[values.size > 0], values[1:] != values[:-1]]))
    used, inverse = np.unique(values[starts], return_inverse=True)
    return used, np.bincount(inverse, np.diff(starts, append=values.size)).astype(int)


def _in_8_bits(values: np.ndarray, file: str) -> Image.Image:
    values = values.astype(float)
    values[(values == 65535) | (values == -1)] = IGNORED
    if (is_odd := (values != values.clip(0, 255).round())).any():
        raise InputError(f"The mask {file} has the value {values[is_odd][0]:g}. Number the classes from 0 to 254.")
    values = np.atleast_3d(values.astype(np.uint8))
    return Image.fromarray(values[..., 0] if values.shape[2] < 3 else values[..., :3])
