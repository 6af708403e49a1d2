"""Colour operations, with torchvision's arithmetic and parameters drawn for each image."""

from functools import partial

import torch
from torch import Tensor

from ssl_framework.augment.operation import Operation, Params, in_place
from ssl_framework.nn.compiling import compilable

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_LUMA = (0.2989, 0.587, 0.114)


class ColorJitter(Operation):
    """Changes brightness, contrast, saturation and hue, with random factors and a random order for each image.

    The first three each blend the image with something: black, its mean grey or its grey version. So any order can be
    batched as three blends, the hue shift, and three more blends, where the blends that an image skips have factor 1.
    """

    def __init__(
        self, brightness: float = 0.8, contrast: float = 0.8, saturation: float = 0.8, hue: float = 0.2, p: float = 0.8
    ) -> None:
        super().__init__(p=p)
        self.ranges = [(max(0.0, 1 - s), 1 + s) for s in (brightness, contrast, saturation)] + [(-hue, hue)]

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        batch = batch_shape[0]
        return {"factors": self.uniform(self.ranges, batch), "order": self.uniform([(0, 1)] * 4, batch).argsort(1)}

    def transform(self, images: Tensor, params: Params) -> Tensor:
        factors, kinds, early, hue = _plan(params["factors"], params["order"])
        slots = torch.cat([factors.where(early, 1.0), factors.masked_fill(early, 1.0)], dim=1)
        return _jitter(images, _shares(slots, kinds.repeat(1, 2)), hue, 3, luma(self, images))

    def transform_chosen(self, images: Tensor, params: Params, chosen: Tensor) -> Tensor:
        """Group the images by where the hue shift comes in their order, so that each needs three blends, not six."""
        factors, kinds, early, hue = _plan(params["factors"], params["order"])
        shares, hue_turns, weights = _shares(factors, kinds), early.sum(1), luma(self, images)
        for turn in range(4):
            jitter = partial(_jitter, hue_turn=turn, weights=weights)
            in_place(images, chosen & (hue_turns == turn), jitter, shares, hue)
        return images

    def transform_one(self, image: Tensor, params: Params) -> None:
        factors, weights = params["factors"][0].tolist(), luma(self, image).flatten()
        planes = image[0]
        for kind in params["order"][0].tolist():
            factor = factors[kind]
            if kind == BRIGHTNESS:
                planes.mul_(factor).clamp_(0, 1)
            elif kind != HUE:
                other = planes.mean((1, 2)) @ weights if kind == CONTRAST else torch.tensordot(weights, planes, 1)
                planes.lerp_(other, 1 - factor).clamp_(0, 1)
            elif len(planes) == 3:
                _rotate_hue(image, image.new_full((1, 1, 1, 1), factor), out=image)


class Grayscale(Operation):
    """Replaces every channel with the luma."""

    def __init__(self, p: float = 0.2) -> None:
        super().__init__(p=p)

    def transform(self, images: Tensor, params: Params) -> Tensor:
        return grey(images, luma(self, images)).expand_as(images)


class Solarize(Operation):
    """Inverts values of 0.5 and above."""

    def __init__(self, p: float = 0.2) -> None:
        super().__init__(p=p)

    def transform(self, images: Tensor, params: Params) -> Tensor:
        return torch.minimum(images, 1 - images)


class Intensity(Operation):
    """Multiplies each image by 1 + `scale` x a normal draw clipped to [-2, 2]. As in DrQ, values may then pass 1."""

    def __init__(self, scale: float = 0.1, p: float = 1.0) -> None:
        super().__init__(p=p)
        self.scale = scale

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        normal = 2**0.5 * (2 * self.uniform([(0, 1)], batch_shape[0]) - 1).erfinv()  # Apple's GPUs have no ndtri
        return {"factor": 1 + self.scale * normal.clamp(-2, 2)}

    def transform(self, images: Tensor, params: Params) -> Tensor:
        return images * params["factor"][..., None, None]


def _plan(factors: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the (B, 3) factors, kinds and before-the-hue flags of each image's ordered blends, and its hue shift."""
    blend_turns, hue_turn = order.argsort(1).split(3, dim=1)
    blend_turns, kinds = blend_turns.sort(1)
    return factors.gather(1, kinds), kinds, blend_turns < hue_turn, factors.select(1, HUE).view(-1, 1, 1, 1)


def _shares(factors: Tensor, kinds: Tensor) -> Tensor:
    """(B, 3 x blends, 1, 1): for each blend in turn, the weights of the image, of its grey and of its mean."""
    rest = 1 - factors
    shares = torch.stack([factors, rest * (kinds == SATURATION), rest * (kinds == CONTRAST)], dim=2)
    return shares.view(len(factors), 3 * factors.shape[1], 1, 1)


def _jitter(images: Tensor, shares: Tensor, hue: Tensor, hue_turn: int, weights: Tensor) -> Tensor:
    columns, blends = shares.split(1, dim=1), shares.shape[1] // 3
    for turn in range(blends + 1):
        if turn == hue_turn and images.shape[1] == 3:
            images = _rotate_hue(images, hue)
        if turn < blends:
            images = _blend(images, weights, *columns[3 * turn : 3 * turn + 3])
    return images


# A CPU compiles `_blend` and `_rotate_hue` separately. If fused, they would be recomputed for every later mean.
@compilable(any_shape=True)
def _blend(images: Tensor, weights: Tensor, of_image: Tensor, of_grey: Tensor, of_mean: Tensor) -> Tensor:
    shade = grey(images, weights)
    other = torch.addcmul(shade.mean((2, 3), keepdim=True) * of_mean, shade, of_grey)
    return torch.addcmul(other, images, of_image).clamp_(0, 1)


@compilable(any_shape=True)
def _rotate_hue(images: Tensor, turn: Tensor, out: Tensor | None = None) -> Tensor:
    """A hue shift keeps each pixel's largest and smallest value, and moves it along the hexagon between them."""
    red, green, blue = images.split(1, dim=1)
    least = images.amin(1, keepdim=True)
    chroma = images.amax(1, keepdim=True) - least
    # Going from red to cyan, green rises, red falls and blue rises, each by the chroma. The other way round mirrors it.
    path = (chroma - red).add_(green).add_(blue).sub_(least).copysign_(green - blue)
    turns = torch.addcdiv(turn, path, chroma.clamp(min=1e-6), value=1 / 6)
    primaries = torch.linspace(0, 2 / 3, 3, device=images.device, dtype=images.dtype)  # the hues of R, G and B
    away = turns - primaries.view(3, 1, 1)
    levels = torch.rsub(away.sub_(away.round()).abs_(), 2, alpha=6).clamp_(0, 1)
    return torch.addcmul(least, levels, chroma, out=out)


def luma(operation: Operation, images: Tensor) -> Tensor:
    """Each channel's weight in grey."""
    channels = images.shape[1]
    return operation.per_channel(_LUMA if channels == 3 else (1 / channels,) * channels, images)


def grey(images: Tensor, weights: Tensor) -> Tensor:
    return (images * weights).sum(1, keepdim=True)
