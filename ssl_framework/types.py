"""What passes between the data, a method and the callbacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Final, Literal, NamedTuple, cast

import torch
from torch import Tensor

from ssl_framework.errors import InputError, require_between, require_positive

CPU = torch.device("cpu")

NO_GROUP = 0
UNLABELLED = -1
PADDING = -1

BY_TYPE: Final = "by type"
ChosenRange = Sequence[float] | Literal["by type"] | None
"""The (black, white) that was chosen from deep images. Files from before there was a choice have `BY_TYPE`."""


Size = int | Sequence[int]
"""The side of a square image, or a height and a width."""


def shape_of(size: Size) -> tuple[int, int]:
    sides: list[Any] = list(size) if isinstance(size, list | tuple) else [size]
    if len(sides) not in (1, 2) or not all(isinstance(side, Integral) for side in sides):
        raise InputError(f"image_size is a side in pixels, or a height and a width, but is {size!r}.")
    require_positive(image_size=min(sides))
    return int(sides[0]), int(sides[-1])


def in_pixels(size: Size) -> str:
    height, width = shape_of(size)
    return f"{height} px" if height == width else f"{height} x {width} px"


class Framing(NamedTuple):
    """How an image is cut and resized for an encoder.

    Attributes:
        crop_share: The central crop's share of the shorter side. None is 0.875 above 96 px, and otherwise 1.
        interpolation: "bicubic" or "bilinear".
        whole: Stretch the image to the encoder's shape. A published model may still keep only `crop_share` of it.
        oblong: The encoder's height and width, if they differ.
    """

    crop_share: float | None = None
    interpolation: str = "bicubic"
    whole: bool = False
    oblong: tuple[int, int] | None = None

    @classmethod
    def published(cls, crop_share: float, interpolation: str) -> "Framing":
        """The nearest that we can do to what a pretrained model's configuration asks for."""
        return cls(min(1.0, float(crop_share)), "bilinear" if interpolation == "bilinear" else "bicubic")

    def with_share(self, crop_share: float | None, whole_image: bool | None = None) -> "Framing":
        """With what the user has chosen. A `crop_share` asks for a crop, whatever `whole_image` says."""
        require_positive(crop_share=crop_share)
        require_between(0, 1, crop_share=crop_share)
        if crop_share is not None:
            return self._replace(crop_share=float(crop_share), whole=False)
        if whole_image:
            return self._replace(crop_share=1.0, whole=True)
        return self if whole_image is None else self._replace(whole=False)

    def shape(self, size: int) -> tuple[int, int]:
        """The height and width of a view of this `size`. A view of another size than the encoder's is square."""
        return self.oblong if self.oblong and min(self.oblong) == size else (size, size)

    def ratios(self, ratios: Sequence[float], height: int, width: int, size: int) -> tuple[float, float]:
        """The range of a random crop's width over its height, at which it is stretched as the unaugmented view is."""
        height, width = (height, width) if self.whole else self.shape(size)
        return ratios[0] * (width / height), ratios[1] * (width / height)


USUAL_FRAMING = Framing()


class Tokens(NamedTuple):
    """A backbone's (B, dim) `pooled` features, and its (B, rows x columns, width) `patches` row by row."""

    pooled: Tensor
    patches: Tensor
    grid: tuple[int, int]


class Batch(NamedTuple):
    """A batch on its way from a loader to `Method.objective`.

    Attributes:
        images: Whole images, (B, C, H, W) uint8, or floats in [0, 1] if they have more than 8 bits. None in training
            on photos, where only `crops` are loaded.
        labels: (B,), with `UNLABELLED` where there is no label.
        indices: (B,) positions in the split. `PADDING` marks a repeat that evens out the ranks' last batches.
        crops: For photos, one such (B, C, S, S) tensor per view, cut by the workers.
        views: One float (B, C, S, S) tensor in [0, 1] per view. The method fills these in.
    """

    images: Tensor | None
    labels: Tensor
    indices: Tensor
    crops: Sequence[Tensor] = ()
    views: Sequence[Tensor] = ()


def as_batch(batch: object, channels: int = 3, check_range: bool = False) -> Batch:
    """Also accept what a plain `DataLoader` gives: images, (images, labels) or (images, labels, indices).

    `check_range` synchronises with the device, so use it only on the first batch.
    """
    if isinstance(batch, Batch):
        return batch
    images, *rest = cast(Sequence[Tensor], batch if isinstance(batch, list | tuple) else [batch])
    if not isinstance(images, Tensor) or images.ndim != 4 or images.shape[1] not in (1, channels):
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"A loader must give a (B, {channels}, H, W) image tensor and optionally labels, not {found}.")
    if check_range and images.is_floating_point() and (images.min() < -0.01 or images.max() > 1.01):
        raise InputError(
            f"Images must be uint8, or floats in [0, 1], but these run from {images.min():.3g} to {images.max():.3g}. "
            "Remove any Normalize: the backbone does that."
        )
    positions = torch.arange(len(images), device=images.device)
    labels = rest[0].long() if rest else torch.full_like(positions, UNLABELLED)
    return Batch(images.expand(-1, channels, -1, -1), labels, rest[1] if len(rest) > 1 else positions)


@dataclass
class Output:
    """What `Method.objective` returns.

    Attributes:
        loss: The scalar to minimise.
        features: The backbone's (B, dim) output for one view. The online probe trains on it.
        terms: Scalars to log beside the loss, as `train/NAME` and `val/NAME`.
    """

    loss: Tensor
    features: Tensor
    terms: Mapping[str, Tensor] = field(default_factory=dict)

    def scalars(self, stage: str) -> dict[str, Tensor]:
        return {f"{stage}/{name}": value for name, value in {"loss": self.loss, **self.terms}.items()}


StepOutputs = dict[str, Tensor]
"""What a step returns: detached `features`, `labels` and `indices`, and in training the `loss`."""


def for_callbacks(batch: Batch, features: Tensor) -> StepOutputs:
    return {"features": features.detach(), "labels": batch.labels, "indices": batch.indices}
