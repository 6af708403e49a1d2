"""Reading one image file as the picture that a person sees."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ssl_framework.errors import InputError, first_line


def read_image(path: str | os.PathLike[str]) -> Tensor:
    """The upright picture in a file, as uint8 (3, H, W)."""
    return to_tensor([open_image(path)])[0]


def open_image(path: str | os.PathLike[str]) -> Image.Image:
    try:
        with Image.open(path) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Can't read the image {path}: {first_line(error)}. Replace or remove it.") from error


def to_tensor(images: Sequence[Image.Image]) -> Tensor:
    """RGB images of one size as uint8 (B, 3, H, W)."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2).contiguous()


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        if image.mode == "F":  # floats carry no scale, so take the usual one that holds them
            white = next((scale for scale in (1, 255) if values.max() <= 1.5 * scale), 65535)
        else:
            white = 65535
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
