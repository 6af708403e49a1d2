"""Masks and heat maps as pictures: laid over their images, and as files."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageOps

from ssl_framework.data.masks import IGNORED
from ssl_framework.data.pixels import Picture, in_8_bits
from ssl_framework.evaluation.tasks.anomaly import THRESHOLD_SHADE

SIDE = 264
_GAP = 6
_STRONG, _PALE = (colormaps["tab20"](np.arange(start, 20, 2), bytes=True)[:, :3] for start in (0, 1))
_FURTHER = np.random.default_rng(0).integers(40, 256, (256, 3), np.uint8)
CLASS_COLOURS = np.concatenate([_STRONG, _PALE, _FURTHER])[:256] * (np.arange(256) != IGNORED)[:, None]
HEAT_COLOURS = colormaps["inferno"](np.arange(256), bytes=True)[:, :3]


def coloured(values: np.ndarray, colours: np.ndarray) -> Image.Image:
    """A palette image: it shows the `colours`, and a program reads the `values` from it."""
    image = Image.fromarray(values)
    image.putpalette(colours.astype(np.uint8).tobytes())
    return image


def small(picture: Picture) -> Image.Image:
    return ImageOps.contain(in_8_bits(picture), (SIDE, SIDE)).convert("RGB")


def with_mask(photo: Image.Image, mask: np.ndarray) -> Image.Image:
    colours = coloured(mask, CLASS_COLOURS).resize(photo.size, Image.Resampling.NEAREST)
    return Image.blend(photo, colours.convert("RGB"), 0.6)


def with_heat(photo: Image.Image, shades: np.ndarray) -> Image.Image:
    """The photo turns yellow as its patches near the threshold, and red from there."""
    heat = np.asarray(Image.fromarray(shades).resize(photo.size, Image.Resampling.BILINEAR)) / THRESHOLD_SHADE
    colours = np.where(heat[..., None] > 1, (255, 0, 0), (255, 210, 0)).astype(np.uint8)
    opacity = (150 * ((heat - 0.75) / 0.25).clip(0, 1)).astype(np.uint8)
    return Image.composite(Image.fromarray(colours), photo, Image.fromarray(opacity))


def side_by_side(*pictures: Image.Image) -> Image.Image:
    width, height = pictures[0].size
    sheet = Image.new("RGB", (len(pictures) * (width + _GAP) - _GAP, height), "white")
    for place, picture in enumerate(pictures):
        sheet.paste(picture, (place * (width + _GAP), 0))
    return sheet
