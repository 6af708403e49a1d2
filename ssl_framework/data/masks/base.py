"""What all masks have in common, whether they are images or polygons."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import Tensor

from ssl_framework.data.pixels import turned
from ssl_framework.errors import InputError

IGNORED = 255
TWO_CLASSES = ("background", "foreground")

Shape = tuple[int, int]


class Masks:
    """The masks of a source's images. An image is named by its path, as in the source's catalog.

    Attributes:
        classes: From 2 to 255 names. In masks of class numbers, a class's index is its number.
        how: How the masks are read, in words.
    """

    def __init__(self, of_image: Mapping[str, Any], classes: Sequence[str], how: str) -> None:
        self._of_image, self.classes, self.how = of_image, list(classes), how
        if len(classes) > IGNORED:
            file = self._file(next(iter(of_image)))
            raise InputError(f"{file} and the other masks have {len(classes)} classes. Merge some, to 255 at most.")

    def __contains__(self, image: str) -> bool:
        return image in self._of_image

    def __len__(self) -> int:
        return len(self._of_image)

    def read(self, image: str, shape: Shape) -> Tensor:
        """The upright (H, W) uint8 indices into `classes`, or `IGNORED`. `shape` is that of the upright photo."""
        if image not in self:
            raise InputError(f"{image} has no mask. Add one, or remove the image.")
        mask, (orientation, _) = self._draw(image, shape := (shape[0], shape[1])), _header(image)
        fits_either_way = orientation < 5 or shape[0] == shape[1]
        is_as_stored = orientation > 1 and (self._ignore_exif if fits_either_way else mask.shape == shape[::-1])
        if (upright := turned(mask, orientation) if is_as_stored else mask).shape != shape:
            sizes = f"{mask.shape[1]} x {mask.shape[0]} pixels, but its image {image} is {shape[1]} x {shape[0]}"
            raise InputError(f"The mask in {self._file(image)} is {sizes}. Export it at the image's size.")
        return torch.from_numpy(upright.astype(np.uint8, order="C"))

    def _draw(self, image: str, shape: Shape) -> np.ndarray:
        """The indices as they are stored. `shape` serves formats that store no size."""
        raise NotImplementedError

    def _file(self, image: str) -> str:
        raise NotImplementedError

    @cached_property
    def _ignore_exif(self) -> bool:
        """Whether the masks were drawn on the photos as stored. Only a photo that is stored on its side shows that."""
        for image in self._of_image:
            orientation, stored = _header(image)
            if orientation > 4 and stored[0] != stored[1]:
                return self._draw(image, (stored[1], stored[0])).shape == stored
        return False


def _header(photo: str) -> tuple[int, Shape]:
    """A photo's EXIF orientation and its stored shape."""
    with warnings.catch_warnings(action="ignore"), suppress(Exception), Image.open(photo) as image:
        # The method of PNG files would decode the whole photo.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)), (image.height, image.width)
    return 1, (0, 0)  # a format that Pillow doesn't read, or damaged metadata
