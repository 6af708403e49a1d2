"""Tells masks from the photos that they lie beside."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from ssl_framework.data.files import read_image
from ssl_framework.errors import InputError

MARK = re.compile(r"[-_. ](mask|seg|segmentation|gt|label)([-_]?\d+)?$", re.IGNORECASE)
_LOSSLESS = ("png", "bmp", "gif", "tif", "tiff")
_SAMPLED = 5
_FLAT = 0.9  # the share of a mask's pixels that equal their neighbour, at the least
_COPY = 4  # the mean difference in grey levels that compression leaves, at the most


def masks_among(paths: Sequence[str]) -> dict[str, str]:
    """The files such as 1.png or 1_mask.png, and their 1.jpg. A sample of each kind of pair must look like masks."""
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[path.rpartition(".")[0]].append(path)
    kinds = defaultdict(list)
    for stem, files in by_stem.items():
        if stem and (photos := by_stem.get(plain := MARK.sub("", stem))) and (plain != stem or len(files) > 1):
            for mask, photo in ((mask, photo) for mask in files for photo in photos if mask != photo):
                if mask.lower().endswith(_LOSSLESS):
                    kinds[re.sub(r"\d", "", mask[len(plain) :]), photo[len(plain) :]].append((mask, photo))
    found = [pair for pairs in kinds.values() if _are_masks(pairs) for pair in pairs]
    masks = dict(found)
    return masks | {mask: photo for mask, photo in found if photo not in masks}


def _are_masks(pairs: Sequence[tuple[str, str]]) -> bool:
    sample = pairs[:: max(1, len(pairs) // _SAMPLED)]
    return 2 * sum(_is_mask(*pair) for pair in sample) > len(sample)


def _is_mask(file: str, of_photo: str) -> bool:
    """A mask consists of flat areas. A drawing does too, but looks the same in both files."""
    try:
        mask, photo = (read_image(Path(path), channels=1).float() for path in (file, of_photo))
    except InputError:  # it is reported when it is needed
        return False
    difference = (F.interpolate(mask[None], photo.shape[1:])[0] - photo).abs().mean()
    return _flatness(mask) >= _FLAT and _flatness(mask) > _flatness(photo) and float(difference) > _COPY


def _flatness(image: Tensor) -> float:
    return float((image.diff() == 0).float().mean())
