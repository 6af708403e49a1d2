"""Datasets with a known fault: copies of every kind, and the six causes that the audit must tell apart."""

import io
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageFilter, ImageOps

CAUSES = {
    "none": None,
    "leak": "leak",
    "shifted class": "shift",
    "shift hidden by a leak": "shift",
    "wrong labels": "labels",
    "few labels": "few_labels",
}
"""Each dataset, and the finding that should lead."""


def _saved(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(file).convert("RGB")


def _resized(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    scale, method = rng.uniform(0.5, 1.5), rng.choice(["BILINEAR", "BICUBIC", "LANCZOS"])
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling[method])


COPIES: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "exact": lambda image, _: image,
    "recompressed": lambda image, rng: _saved(image, int(rng.integers(30, 90))),
    "resized": lambda image, rng: _saved(_resized(image, rng), 75),
    "greyed": lambda image, _: _saved(image.convert("L"), 75),
    "flipped": lambda image, _: _saved(ImageOps.mirror(image), 75),
    "all four": lambda image, rng: _saved(_resized(ImageOps.mirror(image).convert("L"), rng), 60),
}


def copies_of(images: Sequence[Image.Image], rng: np.random.Generator) -> list[Image.Image]:
    """A copy of each image, of each kind in turn."""
    kinds = list(COPIES.values())
    return [kinds[number % len(kinds)](image, rng) for number, image in enumerate(images)]


def from_another_source(image: Image.Image) -> Image.Image:
    """As a poor camera might take it: blurred, with its tones reversed."""
    return ImageOps.invert(image.filter(ImageFilter.GaussianBlur(min(image.size) / 40)))
