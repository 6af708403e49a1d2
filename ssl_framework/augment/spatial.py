"""Operations that mix pixels. Each is separable, so a whole batch is two matrix products: rows @ x @ columns."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.augment.boxes import random_boxes
from ssl_framework.augment.operation import Operation


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(distance: Tensor) -> Tensor:
    d = distance.clamp(max=2)  # Keys' kernel with a = -0.5, as in Pillow
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2)


KERNELS: dict[str, Callable[[Tensor], Tensor]] = {"bilinear": _triangle, "bicubic": _cubic}


class ResizedCrop(Operation):
    """A random crop for each image, resized to `size` with antialiasing, like torchvision's `RandomResizedCrop`."""

    def __init__(
        self,
        size: int,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: str = "bicubic",
    ) -> None:
        super().__init__(p=1.0)
        self.size, self.scale, self.ratio, self.kernel = size, scale, ratio, KERNELS[interpolation]

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> dict[str, Tensor]:
        batch, _, height, width = batch_shape
        boxes = random_boxes(1 if self.same_on_batch else batch, height, width, self.scale, self.ratio, self.device)
        return {"boxes": boxes.expand(batch, 4)}

    def transform(self, images: Tensor, params: dict[str, Tensor]) -> Tensor:
        top, left, height, width = params["boxes"].to(images.device)[:, :, None, None].unbind(1)
        rows, columns = self._weights(top, height, images.shape[2]), self._weights(left, width, images.shape[3])
        return _mix(rows, images, columns).clamp(0, 1)

    def _weights(self, start: Tensor, length: Tensor, side: int) -> Tensor:
        """(B, size, side): how much each input pixel adds to each output pixel."""
        inputs = torch.arange(side, device=start.device) + 0.5 - start
        step = length / self.size
        outputs = (torch.arange(self.size, device=start.device)[:, None] + 0.5) * step
        # Widening the kernel when the image shrinks is what antialiases.
        weights = self.kernel((inputs - outputs).abs() / step.clamp(min=1)) * ((inputs > 0) & (inputs < length))
        return weights / weights.sum(2, keepdim=True)


class GaussianBlur(Operation):
    """A blur with its own sigma for each image. The kernel spans a tenth of the side: 23 taps at 224 px."""

    def __init__(self, sigma: Sequence[float] = (0.1, 2.0), p: float = 0.5) -> None:
        super().__init__(p=p)
        self.sigma = sigma

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> dict[str, Tensor]:
        return {"sigma": self.uniform(self.sigma[0], self.sigma[1], batch_shape[0])}

    def transform(self, images: Tensor, params: dict[str, Tensor]) -> Tensor:
        height, width = images.shape[2:]
        radius = max(1, min(height, width) // 20)
        offsets = torch.arange(-radius, radius + 1, device=images.device)
        exponents = -0.5 * (offsets / params["sigma"].to(images.device)[:, None]) ** 2
        # Taps too small to matter would be denormal numbers, which slow a CPU's matrix product many times over.
        taps = exponents.masked_fill(exponents < -20, -torch.inf).softmax(1)

        def band(side: int) -> Tensor:
            sources = _reflect(torch.arange(side, device=images.device)[:, None] + offsets, side)
            shape = (len(images), side, len(offsets))
            return taps.new_zeros(len(images), side, side).scatter_add(
                2, sources.expand(shape), taps[:, None].expand(shape)
            )

        return _mix(band(height), images, band(width)).clamp(0, 1)


class Shift(Operation):
    """Moves each image by up to `pixels` along each axis, and fills the gap with its reflection."""

    def __init__(self, pixels: int = 4, p: float = 0.8) -> None:
        super().__init__(p=p)
        self.pixels = pixels

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> dict[str, Tensor]:
        return {"offsets": self.uniform(0, 2 * self.pixels + 1, batch_shape[0], 2).long() - self.pixels}

    def transform(self, images: Tensor, params: dict[str, Tensor]) -> Tensor:
        rows, columns = (
            F.one_hot(_reflect(torch.arange(side, device=images.device) + offset[:, None], side), side)
            for offset, side in zip(params["offsets"].to(images.device).T, images.shape[2:], strict=True)
        )
        return _mix(rows, images, columns)


def _mix(rows: Tensor, images: Tensor, columns: Tensor) -> Tensor:
    """(B, h, H), (B, C, H, W), (B, w, W) -> (B, C, h, w)."""
    return rows.to(images.dtype)[:, None] @ images @ columns.to(images.dtype).mT[:, None]


def _reflect(positions: Tensor, side: int) -> Tensor:
    last = side - 1
    return last - (positions % max(2 * last, 1) - last).abs()
