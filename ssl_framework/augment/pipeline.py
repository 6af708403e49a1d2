"""Turns descriptions of views into batches of augmented images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import kornia.augmentation as K
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.augment import operation
from ssl_framework.augment.color import ColorJitter, Grayscale, Intensity, Solarize
from ssl_framework.augment.operation import Operation
from ssl_framework.augment.randaugment import RandAugmentStep
from ssl_framework.augment.spatial import Flip, GaussianBlur, ResizedCrop, Rotation, Shift, center_box, to_float
from ssl_framework.augment.view import View
from ssl_framework.errors import InputError, first_line, require_known
from ssl_framework.nn.compiling import compilable
from ssl_framework.threads import one_thread
from ssl_framework.types import USUAL_FRAMING, Framing

CPU_CHUNK = 2**20  # a CPU augments this many pixel values at once, so that they stay in its cache


class Pipeline(Sequence[View]):
    """A sequence of views that, when called, makes them from a batch, on its device and in float32.

    It is deliberately not an `nn.Module`: some kornia operations have buffers, which would leak into checkpoints.
    """

    def __init__(self, views: Sequence[View], image_size: int, framing: Framing = USUAL_FRAMING) -> None:
        self._views = [replace(view, size=view.size or image_size) for view in views]
        self._chains = [_Chain(view, framing) for view in self._views]
        # After glibc has freed a block this large, it reuses smaller blocks, which avoids page faults in every batch.
        torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")

    def __len__(self) -> int:
        return len(self._views)

    def __getitem__(self, index: Any) -> Any:
        return self._views[index]

    @property
    def global_count(self) -> int:
        """For a multi-crop method: the number of global views, which come first and have one size."""
        large = [view for view in self._views if view.group == "global"]
        if len(self) < 2 or self._views[: len(large)] != large or len({view.size for view in large}) != 1:
            raise InputError("This method takes two or more views. The global ones come first, and have one size.")
        return len(large)

    @torch.no_grad()
    def __call__(self, images: Tensor | None, crops: Sequence[Tensor] = ()) -> list[Tensor]:
        """The views of whole `images`, or of `crops` where the workers have already cut one for each view."""
        source = crops[0] if crops else images
        if source is None:
            raise ValueError("Views need images or crops.")
        # Workers are busy on the other cores, and each small operation would wait for a thread that has none.
        threads = one_thread() if crops and operation.may_branch(source) else nullcontext()
        with threads, torch.autocast(source.device.type, enabled=False):
            for chain in self._chains:
                chain.move_to(source.device)
            coins = torch.rand(len(source), device=source.device)
            if crops:
                return [chain(crop, coins, is_cut=True) for chain, crop in zip(self._chains, crops, strict=True)]
            return [chain(source, coins, is_cut=False) for chain in self._chains]


class _Chain:
    """The kornia operations of one view."""

    def __init__(self, view: View, framing: Framing) -> None:
        assert view.size is not None
        self.view, self.size, self.framing, self.device = view, view.size, framing, torch.device("cpu")
        scale = view.crop_scale
        self.crop = ResizedCrop(view.size, scale, view.crop_ratio, view.interpolation, framing) if scale else None
        self.flip = Flip(p=view.flip)
        self.operations = list(_operations(view))
        self.extra = list(map(_kornia_operation, view.extra))

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.device = device
            for step in (self.crop, *self.operations, *self.extra):
                if step is not None:
                    step.to(device)

    def __call__(self, images: Tensor, shared_coins: Tensor, is_cut: bool) -> Tensor:
        shape = (len(images), images.shape[1], *self.framing.shape(self.size))
        at_once = max(1, CPU_CHUNK // math.prod(shape[1:]))
        if operation.may_branch(images) and len(images) > at_once:
            views = images.new_empty(shape, dtype=torch.float32)
            for out, some, coins in zip(*(x.split(at_once) for x in (views, images, shared_coins)), strict=True):
                out.copy_(self._make(some, coins, is_cut, out))
        else:
            views = (_Chain._make if operation.may_branch(images) else _made_whole)(self, images, shared_coins, is_cut)
        for step in self.extra:
            views = step(views)
        return views

    def _make(self, source: Tensor, shared_coins: Tensor, is_cut: bool, out: Tensor | None = None) -> Tensor:
        """The views, which may be made in `out`."""
        coins = shared_coins if self.view.shared_flip else None
        if is_cut and self.view.flip and source.dtype == torch.uint8:  # flipping bytes is cheaper than floats
            flipped = self.flip.run(source.clone(), coins)
            return self._finished(to_float(flipped) if out is None else out.copy_(flipped).div_(255))
        if is_cut:
            images = to_float(source)
        elif self.crop:
            images = self.crop.transform(source, self.crop.generate_parameters(source.shape))
        else:
            images = center_view(source, self.size, self.framing)
        if images is source:  # the operations overwrite it
            images = images.clone(memory_format=torch.contiguous_format)
        return self._finished(self.flip.run(images, coins) if self.view.flip else images)

    def _finished(self, images: Tensor) -> Tensor:
        for step in self.operations:
            images = step.run(images)
        return images


_made_whole = compilable()(_Chain._make)  # a CPU's shortcuts branch on the draws, which would break the graph


def _operations(view: View) -> Iterator[Operation]:
    if view.rotate:
        yield Rotation(view.rotation_step, p=view.rotate)
    if view.shift:
        yield Shift(view.shift_pixels, p=view.shift, fill=view.shift_fill)
    if view.jitter:
        brightness, contrast, saturation, hue = view.jitter_strength
        yield ColorJitter(brightness, contrast, saturation, hue, p=view.jitter)
    if view.grayscale:
        yield Grayscale(p=view.grayscale)
    if view.blur:
        yield GaussianBlur(view.blur_sigma, p=view.blur)
    if view.solarize:
        yield Solarize(p=view.solarize)
    if view.randaugment:
        yield from [RandAugmentStep(view.randaugment_magnitude, p=view.randaugment)] * view.randaugment_steps
    if view.intensity:
        yield Intensity(view.intensity_scale, p=view.intensity)


def _kornia_operation(description: Mapping[str, Any] | str) -> nn.Module:
    args = dict(description) if isinstance(description, Mapping) else {"name": description}
    name = args.pop("name", None)
    if name is None:
        raise InputError(f"An extra operation needs a name, as in {{name: RandomErasing, p: 0.5}}, not {description}.")
    known = {key: value for module in (K, K.auto) for key, value in vars(module).items() if isinstance(value, type)}
    require_known("kornia operation", name, known, "Any class of kornia.augmentation will do.")
    try:
        # YAML has no tuples, and kornia insists on them.
        return known[name](**{key: tuple(value) if isinstance(value, list) else value for key, value in args.items()})
    except Exception as error:  # kornia refuses arguments with many unrelated exception types
        raise InputError(f"kornia's {name} refused its arguments {args}: {first_line(error)}.") from error


def center_view(images: Tensor, size: int, framing: Framing = USUAL_FRAMING) -> Tensor:
    """The unaugmented view that evaluation uses. It is (B, C, size, size), unless the `framing` is oblong."""
    images = to_float(images)
    if images.shape[2:] == framing.shape(size):
        return images
    top, left, height, width = center_box(images.shape[2], images.shape[3], size, framing)
    center = images[:, :, top : top + height, left : left + width]
    return F.interpolate(center, framing.shape(size), mode=framing.interpolation, antialias=True).clamp(0, 1)
