"""Masks that are drawn from polygons and other regions, by pycocotools."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ssl_framework.data.masks.base import IGNORED, TWO_CLASSES, Masks, Shape
from ssl_framework.data.sources.coco import reading
from ssl_framework.errors import import_extra

UNSURE = "__ignore__"
"""The class of a region whose pixels are ignored. LabelMe calls it so."""


class Stamp(NamedTuple):
    """A small PNG in base64, and its place."""

    png: str
    left: int
    top: int


Region = list[Any] | dict[str, Any] | Stamp
"""Polygons as x, y, x, y..., or COCO's run lengths, or a stamp."""


@dataclass(frozen=True)
class Drawing:
    """An image's regions, each after the name of its class. Without a `shape`, the coordinates run from 0 to 1."""

    file: str
    shape: Shape | None
    regions: list[tuple[str, Region]] = field(default_factory=list)


class Outlined(Masks):
    """Smaller regions lie on larger ones, because the formats have no order. What no region covers is background."""

    def __init__(self, drawings: Mapping[str, Drawing], names: Sequence[str], how: str) -> None:
        _library()
        backgrounds = [name for name in names if name.strip("_").lower() == TWO_CLASSES[0]]
        others = [name for name in dict.fromkeys(names) if name not in (*backgrounds, UNSURE)]
        super().__init__(drawings, [TWO_CLASSES[0], *(others or TWO_CLASSES[1:])], how)
        self._numbers = dict.fromkeys(backgrounds, 0) | {name: n for n, name in enumerate(others, 1)}

    def _draw(self, image: str, shape: Shape) -> np.ndarray:
        drawing = self._of_image[image]
        with reading(drawing.file), warnings.catch_warnings(action="ignore"):  # pycocotools calls NumPy in an old way
            size = drawing.shape or shape
            if sorted(size) != sorted(shape):  # the caller refuses it, so a damaged size needs no memory
                return np.broadcast_to(np.uint8(0), size)
            mask, scale = np.zeros(size, np.uint8), (1, 1) if drawing.shape else size[::-1]
            areas = [(np.flatnonzero(_area(region, size, scale)), name) for name, region in drawing.regions]
            for pixels, name in sorted(areas, key=lambda area: -len(area[0])):
                mask.flat[pixels] = self._numbers.get(name, IGNORED)
            return mask

    def _file(self, image: str) -> str:
        return self._of_image[image].file


def box(left: float, top: float, right: float, bottom: float) -> Region:
    return [[left, top, right, top, right, bottom, left, bottom]]


def _area(region: Region, shape: Shape, scale: tuple[int, ...]) -> np.ndarray:
    coco = _library()
    if isinstance(region, Stamp):
        canvas = Image.new("L", shape[::-1])
        canvas.paste(Image.open(io.BytesIO(base64.b64decode(region.png)), formats=["PNG"]), (region.left, region.top))
        return np.asarray(canvas) > 0
    if isinstance(region, dict):
        is_listed = isinstance(region["counts"], list)
        if tuple(region["size"]) != shape or (is_listed and sum(region["counts"]) != shape[0] * shape[1]):
            raise ValueError(f"some run lengths don't fit their image of {shape[1]} x {shape[0]} pixels")
        return coco.decode(coco.frPyObjects(region, *shape) if is_listed else region) > 0
    # The library takes four numbers for a box, and its memory grows with the coordinates.
    rings = [np.asarray_chkfinite(ring, float).reshape(-1, 2) * scale for ring in region if len(ring) > 4]
    rings = [ring.clip(-4 * max(shape), 5 * max(shape)) for ring in rings]
    parts = [coco.decode(coco.frPyObjects([ring.ravel().tolist()], *shape))[..., 0] > 0 for ring in rings]
    area, last = np.zeros(shape, bool), None
    for part in sorted(parts, key=np.count_nonzero, reverse=True):
        if last is None or (part != last).any():  # a polygon that lies within another of its object is a hole
            area, last = area & ~part if area[part].all() else area | part, part
    return area


def _library() -> ModuleType:
    return import_extra("pycocotools.mask", "Reading polygons", "pycocotools")
