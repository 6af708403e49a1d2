"""Masks that are image files."""

import numpy as np

from ssl_framework.data.masks.base import Masks, Shape
from ssl_framework.data.masks.class_lists import ClassList
from ssl_framework.data.masks.encodings import encoding_of
from ssl_framework.data.masks.pairing import Pairs
from ssl_framework.data.masks.pictures import survey_of
from ssl_framework.errors import InputError


class Painted(Masks):
    def __init__(self, pairs: Pairs, listed: ClassList | None) -> None:
        self._encoding = encoding = encoding_of(survey_of(file for files in pairs.values() for file in files), listed)
        is_named = listed and not set(encoding.classes).isdisjoint(listed.names.values())
        names = f", and the names in {listed.file.name}" if listed and is_named else ""
        super().__init__(pairs, encoding.classes, encoding.how + names)

    def _draw(self, image: str, shape: Shape) -> np.ndarray:
        masks = list(map(self._encoding.read, self._of_image[image]))
        if len({mask.shape for mask in masks}) > 1:
            raise InputError(f"The masks {self._file(image)} differ in size. Export them at the size of {image}.")
        return np.maximum.reduce(masks)

    def _file(self, image: str) -> str:
        return " and ".join(self._of_image[image])
