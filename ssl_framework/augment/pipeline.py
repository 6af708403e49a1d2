"""From descriptions of views to batches of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import kornia.augmentation as K
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.augment.boxes import center_box
from ssl_framework.augment.color import ColorJitter, Grayscale, Solarize
from ssl_framework.augment.spatial import GaussianBlur, ResizedCrop, Shift
from ssl_framework.augment.view import View
from ssl_framework.errors import InputError, first_line, require_known


class Pipeline(Sequence[View]):
    """A sequence of views that, when called, makes them from a batch, on its device and in float32.

    It is no `nn.Module` on purpose: some kornia operations have buffers, which would leak into checkpoints.
    """

    def __init__(self, views: Sequence[View], image_size: int) -> None:
        self._views = [replace(view, size=view.size or image_size) for view in views]
        self._chains = [_Chain(view) for view in self._views]

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: Any) -> Any:
        return self._views[index]

    @torch.no_grad()
    def __call__(self, images: Tensor | None, crops: Sequence[Tensor] = ()) -> list[Tensor]:
        """The views of whole `images`, or of `crops` where the workers have already cut one for each view."""
        source = crops[0] if crops else images
        if source is None:
            raise ValueError("Views need images or crops.")
        with torch.autocast(source.device.type, enabled=False):
            for chain in self._chains:
                chain.move_to(source.device)
            if crops:
                cut = [to_float(crop) for crop in crops]
            else:
                source = to_float(source)
                cut = [chain.cut(source) for chain in self._chains]
            coins = torch.rand(len(source), device=source.device)
            return [chain.finish(crop, coins) for chain, crop in zip(self._chains, cut, strict=True)]


class _Chain:
    """The kornia operations of one view."""

    def __init__(self, view: View) -> None:
        assert view.size is not None
        self.view, self.size, self.device = view, view.size, torch.device("cpu")
        self.crop = (
            ResizedCrop(view.size, view.crop_scale, view.crop_ratio, view.interpolation) if view.crop_scale else None
        )
        self.operations = list(_operations(view))

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.device = device
            for operation in (self.crop, *self.operations):
                if operation is not None:
                    operation.to(device)

    def cut(self, images: Tensor) -> Tensor:
        return self.crop(images) if self.crop else center_view(images, self.size)

    def finish(self, images: Tensor, shared_coins: Tensor) -> Tensor:
        if self.view.flip:
            coins = shared_coins if self.view.shared_flip else torch.rand_like(shared_coins)
            images = torch.where(coins[:, None, None, None] < self.view.flip, images.flip(3), images)
        for operation in self.operations:
            images = operation(images)
        return images


def _operations(view: View) -> Iterator[nn.Module]:
    if view.shift:
        yield Shift(view.shift_pixels, p=view.shift)
    if view.jitter:
        brightness, contrast, saturation, hue = view.jitter_strength
        yield ColorJitter(brightness, contrast, saturation, hue, p=view.jitter)
    if view.grayscale:
        yield Grayscale(p=view.grayscale)
    if view.blur:
        yield GaussianBlur(view.blur_sigma, p=view.blur)
    if view.solarize:
        yield Solarize(p=view.solarize)
    yield from map(_kornia_operation, view.extra)


def _kornia_operation(description: Mapping[str, Any] | str) -> nn.Module:
    args = dict(description) if isinstance(description, Mapping) else {"name": description}
    name = args.pop("name", None)
    if name is None:
        raise InputError(
            f"An extra operation needs a name, as in {{name: RandomErasing, p: 0.5}}, but is {description}."
        )
    known = {key: value for module in (K, K.auto) for key, value in vars(module).items() if isinstance(value, type)}
    require_known("kornia operation", name, known, "Any class of kornia.augmentation will do.")
    try:
        # YAML has no tuples, and kornia insists on them.
        return known[name](**{key: tuple(value) if isinstance(value, list) else value for key, value in args.items()})
    except Exception as error:  # kornia refuses arguments with many unrelated exception types
        raise InputError(f"kornia's {name} refused its arguments {args}: {first_line(error)}.") from error


def to_float(images: Tensor) -> Tensor:
    """uint8 images as float32 in [0, 1]. Floats are taken to be in that range already."""
    return images.float() if images.is_floating_point() else images.float().div_(255)


def center_view(images: Tensor, size: int) -> Tensor:
    """The unaugmented (B, C, size, size) view that evaluation uses."""
    images = to_float(images)
    if images.shape[2:] == (size, size):
        return images
    top, left, height, width = center_box(images.shape[2], images.shape[3], size)
    center = images[:, :, top : top + height, left : left + width]
    return F.interpolate(center, (size, size), mode="bicubic", antialias=True).clamp(0, 1)
