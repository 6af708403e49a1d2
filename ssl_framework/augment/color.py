"""Colour operations, with torchvision's arithmetic and parameters drawn for each image."""

import torch
from torch import Tensor

from ssl_framework.augment.operation import Operation

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


class ColorJitter(Operation):
    """Brightness, contrast, saturation and hue, with factors and an order of its own for each image.

    The first three are one formula, a blend with black, the mean grey or the grey image. So any order is at most
    three blends, the hue, and at most three more, and a blend that an image doesn't need has the factor 1.
    """

    def __init__(
        self, brightness: float = 0.8, contrast: float = 0.8, saturation: float = 0.8, hue: float = 0.2, p: float = 0.8
    ) -> None:
        super().__init__(p=p)
        self.ranges = [(max(0.0, 1 - s), 1 + s) for s in (brightness, contrast, saturation)] + [(-hue, hue)]

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> dict[str, Tensor]:
        batch = batch_shape[0]
        factors = torch.stack([self.uniform(low, high, batch) for low, high in self.ranges], dim=1)
        return {"factors": factors, "order": self.uniform(0, 1, batch, 4).argsort(1)}

    def transform(self, images: Tensor, params: dict[str, Tensor]) -> Tensor:
        factors, order = params["factors"].to(images), params["order"].to(images.device)
        turns = order.argsort(1)
        blend_turns, kinds = turns[:, :HUE].sort(1)  # (B, 3): the blends, in each image's order
        early, ordered = blend_turns < turns[:, HUE:], factors.gather(1, kinds)
        images = _blend_in_turn(images, kinds, ordered.where(early, 1.0))
        if images.shape[1] == 3:
            images = _rotate_hue(images, factors[:, HUE, None, None, None])
        return _blend_in_turn(images, kinds, ordered.where(~early, 1.0))


class Grayscale(Operation):
    """Replaces every channel with the luma."""

    def __init__(self, p: float = 0.2) -> None:
        super().__init__(p=p)

    def transform(self, images: Tensor, params: dict[str, Tensor]) -> Tensor:
        return _grey(images).expand_as(images)


class Solarize(Operation):
    """Inverts values of 0.5 and above."""

    def __init__(self, p: float = 0.2) -> None:
        super().__init__(p=p)

    def transform(self, images: Tensor, params: dict[str, Tensor]) -> Tensor:
        return torch.minimum(images, 1 - images)


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend_in_turn(images: Tensor, kinds: Tensor, factors: Tensor) -> Tensor:
    shares = torch.stack([factors, (1 - factors) * (kinds == SATURATION), (1 - factors) * (kinds == CONTRAST)])
    for of_image, of_grey, of_mean in shares.permute(2, 0, 1)[..., None, None, None]:
        grey = _grey(images)
        other = (grey * of_grey).add_(grey.mean((2, 3), keepdim=True) * of_mean)
        images = (images * of_image).add_(other).clamp_(0, 1)
    return images


def _rotate_hue(images: Tensor, turn: Tensor) -> Tensor:
    """A hue shift keeps each pixel's largest and smallest value, so only the angle needs computing."""
    red, green, blue = images.split(1, dim=1)
    largest = red.maximum(green).maximum(blue)
    chroma = largest - red.minimum(green).minimum(blue)
    arc = torch.where(green == largest, blue - red + 2 * chroma, red - green + 4 * chroma)
    angle = torch.where(red == largest, green - blue, arc) / chroma.clamp(min=1e-6) + 6 * turn  # in sixths of a turn
    away = angle - torch.arange(0, 6, 2, device=images.device, dtype=images.dtype)[:, None, None]  # from R, G and B
    distance = away.sub((away / 6).round_(), alpha=6).abs_()
    return largest - chroma * (distance - 1).clamp_(0, 1)
