"""One range of values, from black to white, for all of a source's images of more than 8 bits."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.data.catalog import Catalog, main_part
from ssl_framework.data.files import is_deep
from ssl_framework.data.pixels import usual_white
from ssl_framework.data.splits import MIN_COUNT, Split
from ssl_framework.errors import InputError, setting
from ssl_framework.types import BY_TYPE

_IMAGES, _PIXELS = 100, 2**14  # how many images decide a range, and about how many pixels of each
_FILLS, _FEW_LEVELS = 3, 16  # a few levels that lie far outside all others, such as -9999, stand for no data
_OUTLIERS = 1e-4  # the share of an image's values that may be hot or dead pixels
_OVERSHOOT = 1.1  # resampling and noise carry floats a little past their white


def on_one_scale(catalog: Catalog) -> Catalog:
    """Choose a range for the deep images, unless their decoding has one. Warn if that one doesn't suit them."""
    first = main_part(catalog.parts)
    if isinstance(first.images, Tensor) or not (sample := _deep_values(first, MIN_COUNT)):
        return catalog
    decoding, name, images = first.images.decoding, next(iter(sample)), list(sample.values())
    if decoding.chosen_range == BY_TYPE:
        decoding = replace(decoding, white=usual_white(np.concatenate(images)))
    (low, high), (black, white) = _ends(images), decoding.range_of(images[0])
    start, end = (low - black) / (white - black), (high - black) / (white - black)
    is_dark, is_clipped = end < 1 / 50, start < -0.5 or end > 1.5
    is_replaced = decoding.may_choose and decoding.ends and (is_dark or is_clipped)
    if not decoding.value_range and (decoding.chosen_range is None or is_replaced):
        chosen = _range_for(list(_deep_values(first, _IMAGES).values()) if len(first) > MIN_COUNT else images)
        cause = f" The encoder's range, {black:g} to {white:g}, doesn't suit them." * bool(is_replaced)
        announce(
            f"Reading {name} and similar images with {chosen[0]:g} as black and {chosen[1]:g} as white, chosen from "
            f"their values.{cause} To change that, set {setting('data.value_range')}."
        )
        decoding = replace(decoding, chosen_range=chosen)
    # The user may want to clip, so with a range of theirs only nearly black images are suspect.
    elif is_dark or (not decoding.value_range and (is_clipped or end < 1 / 10)):
        suited = _range_for(images)
        announce(
            f"{name} and similar images have values from {low:.4g} to {high:.4g}, where {black:g} is black and "
            f"{white:g} white. To keep their contrast, set value_range, such as {suited[0]:g} to {suited[1]:g}."
        )
    return catalog.with_decoding(replace(decoding, may_choose=False))


def _deep_values(images: Split, count: int) -> dict[str, np.ndarray]:
    """Some of the stored values of each image that needs a range, among `count` images, by its name."""
    store, found = images.sample(count).store, {}
    store = replace(store, decoding=replace(store.decoding, min_side=1, measures=True))
    decode = store.decoder(store.rows)
    for row in store.rows.tolist():
        with suppress(InputError):  # an unreadable image is reported later, when it is needed
            if is_deep(image := decode(row)):
                values = np.atleast_3d(np.asarray(image))
                step = 1 + math.isqrt(math.prod(values.shape[:2]) // (4 * _PIXELS))
                if (finite := (some := values[::step, ::step])[np.isfinite(some)]).size:
                    found[store.name_of(row)] = finite
    return found


def _ends(images: list[np.ndarray]) -> tuple[float, float]:
    """The lowest and the highest value, without outliers. Each image counts on its own, so a rare bright one fits."""
    if len(levels := np.unique(np.concatenate(images))) > _FEW_LEVELS:
        low, high = float(levels[_FILLS]), float(levels[-1 - _FILLS])
        inner = (each[(2 * low - high <= each) & (each <= 2 * high - low)] for each in images)
        images = [each for each in inner if each.size]
    lows = [np.quantile(each, _OUTLIERS, method="higher") for each in images]
    highs = [np.quantile(each, 1 - _OUTLIERS, method="lower") for each in images]
    return float(min(lows + highs)), float(max(lows + highs))


def _range_for(images: list[np.ndarray]) -> tuple[float, float]:
    """A usual range, such as that of 12 bits, so that like sources get the same. If none suits, the values' own."""
    (low, high), are_floats = _ends(images), any(each.dtype.kind == "f" for each in images)
    bright = high / _OVERSHOOT if are_floats else high
    white = 1 if are_floats and bright <= 1 else 2 ** max(8, math.ceil(max(0, bright)).bit_length()) - 1
    if low >= -0.05 * white and (high - low >= white / 16 or low == high):
        return 0, white
    # Round outwards, to two or three digits of the span.
    digits = -math.floor(math.log10(((high - low) or abs(low)) / 4))
    black, top = math.floor(low * 10.0**digits), math.floor(high * 10.0**digits) + 1
    return round(black / 10.0**digits, digits), round(top / 10.0**digits, digits)
