"""Datasets with a known fault: copies of every kind, and the six causes that the audit must tell apart."""

import io
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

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


def _cropped(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Anywhere, keeping 60 to 95% of each side."""
    size = (rng.uniform(0.6, 0.95, 2) * image.size).astype(int)
    corner = rng.integers(0, image.size - size + 1)
    return image.crop((*corner.tolist(), *(corner + size).tolist()))


def _marked(
    image: Image.Image, rng: np.random.Generator, size: tuple[int, int], change: int | list[int]
) -> Image.Image:
    """With one small rectangle changed by this many grey levels, away from the nearer of black and white."""
    pixels, (left, top) = np.array(image, int), rng.integers(0, np.subtract(image.size, size) + 1)
    patch = pixels[top : top + size[1], left : left + size[0]]
    patch += np.multiply(change, 1 if patch.mean() < 128 else -1)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _numbered(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    ImageDraw.Draw(image := image.copy()).text((5, 5), str(rng.integers(100)), "white", stroke_width=1, stroke_fill=0)
    return image


Changes = Mapping[str, Callable[[Image.Image, np.random.Generator], Image.Image]]

COPIES: Changes = {
    "exact": lambda image, _: image,
    "recompressed": lambda image, rng: _saved(image, int(rng.integers(30, 90))),
    "resized": lambda image, rng: _saved(_resized(image, rng), 75),
    "greyed": lambda image, _: _saved(image.convert("L"), 75),
    "flipped": lambda image, _: _saved(ImageOps.mirror(image), 75),
    "all four": lambda image, rng: _saved(_resized(ImageOps.mirror(image).convert("L"), rng), 60),
}
EVERY_COPY: Changes = {
    **COPIES,
    "turned": lambda image, _: _saved(image.rotate(90, expand=True), 75),
    "cropped": lambda image, rng: _saved(_cropped(image, rng), 75),
    "cropped and resized": lambda image, rng: _saved(_cropped(image, rng).resize(image.size), 75),
}
VARIANTS: Changes = {
    "scratched": lambda image, rng: _saved(_marked(image, rng, (20, 1), 60), 90),
    "spotted": lambda image, rng: _saved(_marked(image, rng, (3, 3), 60), 90),
    "tinted": lambda image, rng: _saved(_marked(image, rng, (24, 24), [30, -15, 0]), 90),
    "numbered": lambda image, rng: _saved(_numbered(image, rng), 90),
}
"""Small changes after which an image is no copy."""


def copies_of(images: Sequence[Image.Image], rng: np.random.Generator, changes: Changes = COPIES) -> list[Image.Image]:
    """A copy of each image, of each kind in turn."""
    kinds = list(changes.values())
    return [kinds[number % len(kinds)](image, rng) for number, image in enumerate(images)]


def from_another_source(image: Image.Image) -> Image.Image:
    """As a poor camera might take it: blurred, with its tones reversed."""
    return ImageOps.invert(image.filter(ImageFilter.GaussianBlur(min(image.size) / 40)))
