"""The workers' share of a batch of photos: decode each once, and cut every view's crop at full resolution."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from ssl_framework.augment import View
from ssl_framework.augment.boxes import center_box, random_boxes
from ssl_framework.data.files import open_image, to_tensor
from ssl_framework.errors import InputError
from ssl_framework.seeding import seeded


class PhotoCrops(torch.utils.data.Dataset[list[Tensor] | InputError]):
    """Maps (indices, epoch) to one uint8 (B, 3, S, S) tensor per view."""

    def __init__(self, paths: Sequence[str], views: Sequence[View], seed: int) -> None:
        self.paths, self.views, self.seed = paths, views, seed

    def __getitem__(self, request: tuple[list[int], int]) -> list[Tensor] | InputError:
        indices, epoch = request
        try:
            crops = [self._crops(index, epoch) for index in indices]
        except InputError as error:
            return error  # raised in a worker, its message would arrive inside a traceback
        return [to_tensor(view) for view in zip(*crops, strict=True)]

    def _crops(self, index: int, epoch: int) -> list[Image.Image]:
        photo = open_image(self.paths[index])
        with seeded(self.seed, epoch, index):  # the same crops whichever worker or rank cuts them
            return [_cut(photo, view) for view in self.views]


def _cut(photo: Image.Image, view: View) -> Image.Image:
    assert view.size is not None
    if view.crop_scale is None:
        top, left, height, width = center_box(photo.height, photo.width, view.size)
    else:
        box = random_boxes(1, photo.height, photo.width, view.crop_scale, view.crop_ratio)
        top, left, height, width = box[0].int().tolist()
    crop = photo.crop((left, top, left + width, top + height))
    return crop.resize((view.size, view.size), Image.Resampling[view.interpolation.upper()])
