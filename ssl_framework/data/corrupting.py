"""The corruptions of ImageNet-C, generated on the fly from any test images."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssl_framework import corruptions
from ssl_framework.augment.boxes import center_box
from ssl_framework.corruptions import SEVERITIES, Cell
from ssl_framework.data.corrupted import Cells
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.pixels import Picture
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Store
from ssl_framework.errors import InputError, first_line
from ssl_framework.seeding import derive_seed

_MIN_SIDE = 32  # of the imagecorruptions package


def generated(clean: Split, size: int, seed: int) -> Cells:
    """All 95 corruptions of `clean`, each applied to the `size` px view that evaluation would see."""
    _library()
    if clean.store.decoding.channels not in (1, 3):
        raise InputError("Corruptions can only be generated for grey and RGB images. Give a downloaded set instead.")

    def corrupted(name: str, severity: int) -> Split:
        rows, cell = torch.arange(len(clean)), (name, severity)
        return replace(clean, images=Corrupted(clean=clean.store, cell=cell, size=size, seed=seed, rows=rows))

    return {(name, severity): partial(corrupted, name, severity) for name in corruptions.ALL for severity in SEVERITIES}


@dataclass(frozen=True, eq=False, kw_only=True)
class Corrupted(Store):
    clean: Store
    cell: Cell
    size: int
    seed: int

    def name_of(self, row: int) -> str:
        return self.clean.name(row)

    def reader(self, positions: Tensor) -> Callable[[int], Picture | UnreadableImage]:
        read_clean = self.clean.reader(self.rows[positions])

        def read(position: int) -> Picture | UnreadableImage:
            picture = read_clean(row := int(self.rows[position]))
            return picture if isinstance(picture, UnreadableImage) else [self._corrupt(picture[0], row)]

        return read

    def _corrupt(self, image: Image.Image, row: int) -> Image.Image:
        top, left, height, width = center_box(image.height, image.width, self.size)
        side, (name, severity) = max(self.size, _MIN_SIDE), self.cell
        view = image.crop((left, top, left + width, top + height)).resize((side, side), Image.Resampling.BICUBIC)
        seed, state = derive_seed(self.seed, row, list(corruptions.ALL).index(name), severity), np.random.get_state()
        np.random.seed(seed)  # most of its corruptions draw from the global generator, and these two from their own
        try:
            own = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
            return Image.fromarray(_library().corrupt(np.asarray(view), severity, name, **own)).convert(image.mode)
        finally:
            np.random.set_state(state)


def _library() -> Any:
    try:
        import imagecorruptions
    except ImportError as error:
        raise InputError(
            f"Can't generate corruptions: {first_line(error)}. Run: pip install imagecorruptions-imaug"
        ) from error
    return imagecorruptions
