"""Where to crop, and the operations that move or mix pixels. A batch takes one pass for each axis."""

import math
from collections.abc import Callable, Sequence
from random import Random

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.augment import operation
from ssl_framework.augment.operation import Operation, Params
from ssl_framework.types import USUAL_FRAMING, Framing

Box = tuple[int, int, int, int]  # top, left, height and width, in whole pixels

_ATTEMPTS = 10
_NEGLIGIBLE = 1e-7
_MAX_MATRIX_SIDE = 128  # resizing by matrix product is cubic in the side; above this, a CPU interpolates faster


def random_boxes(
    count: int,
    height: int,
    width: int,
    scale: Sequence[float],
    ratio: Sequence[float],
    device: torch.device | None = None,
) -> Tensor:
    """(count, 4) boxes, distributed as those of torchvision's `RandomResizedCrop`, with all attempts made at once."""
    pixels = height * width
    area = torch.empty(count, _ATTEMPTS, 1, device=device, dtype=torch.float32)
    area.uniform_(scale[0] * pixels, scale[1] * pixels)
    log_aspect = torch.empty_like(area).uniform_(math.log(ratio[0]), math.log(ratio[1]))
    sides = (log_aspect * _pair(-1, 1, device)).exp_().mul_(area).sqrt_().round_()  # (count, attempts, 2)
    limits = _pair(height, width, device)
    found, attempt = ((sides > 0) & (sides <= limits)).all(2, keepdim=True).max(1, keepdim=True)

    fallback = _pair(*_largest_allowed(height, width, ratio), device)
    sides = torch.where(found, sides.take_along_dim(attempt, 1), fallback)
    slack = limits - sides
    corner = torch.where(found, torch.rand_like(slack) * (slack + 1), slack / 2).floor_()
    return torch.cat([corner, sides], dim=2).view(count, 4)


def random_box(draws: Random, height: int, width: int, scale: Sequence[float], ratio: Sequence[float]) -> Box:
    """Draw one box as `random_boxes` does, in a loader's worker. On scalars, Python is many times faster than torch."""
    for _ in range(_ATTEMPTS):
        area, aspect = draws.uniform(*scale) * height * width, math.exp(draws.uniform(*map(math.log, ratio)))
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return draws.randint(0, height - h), draws.randint(0, width - w), h, w
    h, w = _largest_allowed(height, width, ratio)
    return (height - h) // 2, (width - w) // 2, h, w


def _largest_allowed(height: int, width: int, ratio: Sequence[float]) -> tuple[int, int]:
    """The sides of the central box that is taken where no attempt fits."""
    return max(1, min(height, round(width / ratio[0]))), max(1, min(width, round(height * ratio[1])))


def _pair(first: int, second: int, device: torch.device | None) -> Tensor:
    """The tensor [first, second], built on the device. `torch.tensor` would copy it from the host."""
    return torch.linspace(first, second, 2, device=device, dtype=torch.float32)


def center_box(height: int, width: int, size: int, framing: Framing) -> Box:
    """The part that evaluation sees. An image that has the view's shape already is taken whole."""
    if (height, width) == (shape := framing.shape(size)):
        return 0, 0, height, width
    tall, wide = (height, width) if framing.whole else (shape[0] / size, shape[1] / size)
    share = framing.crop_share or center_share(size)
    h, w = (max(1, round(min(height / tall, width / wide) * share * side)) for side in (tall, wide))
    return (height - h) // 2, (width - w) // 2, h, w


def center_share(size: int) -> float:
    """The usual crop's share of the shorter side. Above 96 px it drops a margin, as in "resize to 256, crop 224"."""
    return 0.875 if size > 96 else 1.0


def to_float(images: Tensor) -> Tensor:
    """uint8 images as float32 in [0, 1]. Floats are taken to be in that range already."""
    return images.float() if images.is_floating_point() else images.float().div_(255)


def resized_crop(image: Tensor, box: Sequence[int], shape: tuple[int, int], interpolation: str) -> Tensor:
    """Crop and resize one (1, C, H, W) image, keeping its dtype."""
    top, left, height, width = box
    inside = image[:, :, top : top + height, left : left + width]
    return F.interpolate(inside, shape, mode=interpolation, antialias=True)


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp_(min=0)


def _cubic(distance: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5, as in Pillow, written without a branch."""
    far, near = (2 - distance).clamp_(min=0), (1 - distance).clamp_(min=0)
    return torch.addcmul(far.square_().mul_(1 - distance), near.square(), distance - 0.5, value=4).div_(2)


KERNELS: dict[str, Callable[[Tensor], Tensor]] = {"bilinear": _triangle, "bicubic": _cubic}


class ResizedCrop(Operation):
    """A random crop for each image, resized to `size` with antialiasing, like torchvision's `RandomResizedCrop`."""

    def __init__(
        self,
        size: int,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: str = "bicubic",
        framing: Framing = USUAL_FRAMING,
    ) -> None:
        super().__init__(p=1.0)
        self.size, self.scale, self.ratio, self.interpolation = size, scale, ratio, interpolation
        self.framing, self.shape = framing, framing.shape(size)

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        batch, _, height, width = batch_shape
        ratio = self.framing.ratios(self.ratio, height, width, self.size)
        boxes = random_boxes(1 if self.same_on_batch else batch, height, width, self.scale, ratio, self.device)
        return {"boxes": boxes.expand(batch, 4) if self.same_on_batch else boxes}

    def transform(self, images: Tensor, params: Params) -> Tensor:
        """Crop and resize uint8 or float images. The result is floats in [0, 1]."""
        height, width = images.shape[2:]
        if operation.may_branch(images) and max(height, width) > _MAX_MATRIX_SIDE:
            images = images if images.dtype == torch.uint8 else to_float(images)
            pairs = zip(images.split(1), params["boxes"].int().tolist(), strict=True)
            crops = [resized_crop(image, box, self.shape, self.interpolation) for image, box in pairs]
            return to_float(torch.cat(crops).contiguous()).clamp_(0, 1)
        starts, lengths = params["boxes"].view(-1, 2, 2, 1, 1).unbind(1)
        rows, columns = self._weights(starts, lengths, max(height, width)).unbind(1)
        rows, columns = rows[:, : self.shape[0], :height], columns[:, : self.shape[1], :width]
        return _mix(rows, to_float(images), columns).clamp_(0, 1)

    def _weights(self, start: Tensor, length: Tensor, side: int) -> Tensor:
        """(B, 2, outputs, side): how much each input pixel adds to each output pixel, along each axis."""
        inputs = torch.arange(0.5, side, device=start.device, dtype=start.dtype) - start
        is_square = self.shape[0] == self.shape[1]
        step = length / (self.size if is_square else _pair(*self.shape, start.device).view(2, 1, 1))
        outputs = torch.arange(0.5, max(self.shape), device=start.device, dtype=start.dtype).view(-1, 1) * step
        reach = step.clamp(min=1)  # widening the kernel when the image shrinks is what antialiases
        inputs = inputs.where((inputs > 0) & (inputs < length), -4.0 * side)  # out of reach of any output
        weights = KERNELS[self.interpolation]((inputs / reach - outputs / reach).abs_())
        return weights.div_(weights.sum(3, keepdim=True))


class Flip(Operation):
    """Mirrors left and right."""

    def transform(self, images: Tensor, params: Params) -> Tensor:
        return images.flip(3)


class Rotation(Operation):
    """Turns each image by a random multiple of `step` degrees, or by any angle, and reflects at the edges."""

    def __init__(self, step: float = 0.0, p: float = 1.0) -> None:
        super().__init__(p=p)
        self.step = step

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        degrees = self.uniform([(0, 360)], batch_shape[0])[:, 0]
        return {"degrees": degrees - degrees % self.step if self.step else degrees}

    def transform(self, images: Tensor, params: Params) -> Tensor:
        angles = params["degrees"].deg2rad()[:, None, None]
        y, x = (torch.arange(0.5, side, device=images.device) * (2 / side) - 1 for side in images.shape[2:])
        y, cos, sin, aspect = y[:, None], angles.cos(), angles.sin(), images.shape[3] / images.shape[2]
        grid = torch.stack([cos * x - sin / aspect * y, sin * aspect * x + cos * y], 3)
        return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False).clamp_(0, 1)


class GaussianBlur(Operation):
    """A blur with its own sigma for each image. The kernel spans a tenth of the side: 23 taps at 224 px."""

    def __init__(self, sigma: Sequence[float] = (0.1, 2.0), p: float = 0.5) -> None:
        super().__init__(p=p)
        self.sigma = sigma

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        return {"sigma": self.uniform([self.sigma], batch_shape[0])}

    def transform(self, images: Tensor, params: Params) -> Tensor:
        (batch, channels, height, width), taps = images.shape, self._taps(images, params)
        if not (radius := taps.shape[1] // 2):
            return images
        taps = taps.repeat_interleave(channels, 0, output_size=batch * channels)
        planes = F.pad(images.reshape(1, -1, height, width), [radius] * 4, mode="reflect")
        for shape in ((1, -1), (-1, 1)):
            planes = F.conv2d(planes, taps.view(len(taps), 1, *shape), groups=len(taps))
        return planes.view_as(images).clamp_(0, 1)

    def transform_one(self, image: Tensor, params: Params) -> None:
        """As a sum of shifted copies, of which a narrow blur needs few."""
        taps = [tap for tap in self._taps(image, params)[0].tolist() if tap > _NEGLIGIBLE]
        blurred = F.pad(image, [len(taps) // 2] * 4, mode="reflect")
        for axis in (2, 3):
            first, *others = (blurred.narrow(axis, start, image.shape[axis]) for start in range(len(taps)))
            blurred = first * taps[0]
            for shifted, tap in zip(others, taps[1:], strict=True):
                blurred.add_(shifted, alpha=tap)
        torch.clamp(blurred, 0, 1, out=image)

    def _taps(self, images: Tensor, params: Params) -> Tensor:
        height, width = images.shape[2:]
        radius = min(max(1, min(height, width) // 20), height - 1, width - 1)
        exponents = (torch.arange(-radius, radius + 1, device=images.device) / params["sigma"]).square_().mul_(-0.5)
        # Taps too small to matter would be denormal numbers, which slow a CPU many times over.
        return F.threshold(exponents, -20, -torch.inf).softmax(1)


class Shift(Operation):
    """Moves each image by up to `pixels` along each axis, and fills the gap as `fill` says: reflect or edge."""

    def __init__(self, pixels: int = 4, p: float = 0.8, fill: str = "reflect") -> None:
        super().__init__(p=p)
        self.pixels, self.fill = pixels, FILLS[fill]

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        return {"offsets": self.uniform([(0, 2 * self.pixels + 1)] * 2, batch_shape[0]).long() - self.pixels}

    def transform(self, images: Tensor, params: Params) -> Tensor:
        places = [torch.arange(side, device=images.device) for side in images.shape[2:]]
        rows, columns = (
            self.fill(own + offset[:, None], len(own))[..., None] == own
            for offset, own in zip(params["offsets"].T, places, strict=True)
        )
        return _mix(rows.to(images.dtype), images, columns.to(images.dtype))


def _mix(rows: Tensor, images: Tensor, columns: Tensor) -> Tensor:
    """(B, h, H), (B, C, H, W), (B, w, W) -> (B, C, h, w)."""
    batch, channels, height, _ = images.shape
    narrow = torch.bmm(images.flatten(1, 2), columns.mT)
    return rows.unsqueeze(1) @ narrow.view(batch, channels, height, columns.shape[1])


def _reflect(positions: Tensor, side: int) -> Tensor:
    last = side - 1
    return last - (positions % max(2 * last, 1) - last).abs()


def _edge(positions: Tensor, side: int) -> Tensor:
    return positions.clamp(0, side - 1)


FILLS = {"reflect": _reflect, "edge": _edge}
