"""One SimCLR view of images that are in memory, on one thread."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import kornia.augmentation as K
import torch
from PIL import Image
from torch import Tensor

from benchmarks.speed.clock import Clock, repeated
from benchmarks.speed.settings import BATCH, PHOTO_BATCH, Data
from ssl_framework.augment import Pipeline, View, center_view
from ssl_framework.data import read_image
from ssl_framework.nn.compiling import compiling


def _ours(images: Tensor, size: int, blur: float) -> Callable[[], Any]:
    pipeline = Pipeline([View(interpolation="bilinear", blur=blur)], size)
    return lambda: pipeline(images)


def _kornia(images: Tensor, size: int, blur: float) -> Callable[[], Any]:
    taps = size // 20 * 2 + 1
    chain = torch.nn.Sequential(
        K.RandomResizedCrop((size, size), (0.08, 1.0)),
        K.RandomHorizontalFlip(),
        K.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
        K.RandomGrayscale(p=0.2),
        *[K.RandomGaussianBlur(taps, (0.1, 2.0), p=blur)] * bool(blur),
    )
    return lambda: chain(images / 255)


def _lightly(images: Tensor, size: int, blur: float) -> Callable[[], Any]:
    from lightly.transforms.simclr_transform import SimCLRViewTransform

    transform = SimCLRViewTransform(size, gaussian_blur=blur, normalize=None)
    pictures = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
    return lambda: torch.stack([transform(picture) for picture in pictures])


MAKERS = {"ours": _ours, "kornia": _kornia, "lightly": _lightly}


def rate(data: Data, maker: str, size: int, steps: int, compiled: bool = False) -> dict[str, Any]:
    """At 32 px from the small images. At 224 px with blur, from the photos' centres at 256 px."""
    torch.set_num_threads(1)
    if size == 32:
        images = data.images(BATCH)[0]
    else:
        photos = (center_view(read_image(path)[None], 256) for path in data.photo_paths(PHOTO_BATCH))
        images = torch.cat([(photo * 255).round().byte() for photo in photos]).contiguous()
    work = MAKERS[maker](images, size, 0.0 if size == 32 else 0.5)
    with compiling(images.device, compiled):
        return Clock(len(images), steps).run(repeated(work)).result()


def calls(data: Data, maker: str, batch: int, blur: float) -> dict[str, Any]:
    """The top-level operations of a 32 px view as a GPU would make it, and those that would wait for the GPU."""
    work = MAKERS[maker](data.images(batch)[0], 32, blur)
    with patch("ssl_framework.augment.operation.may_branch", return_value=False):
        work()
        with torch.profiler.profile() as profile:
            work()
    events = profile.events() or []
    waits = sum(event.name in ("aten::_local_scalar_dense", "aten::nonzero") for event in events)
    return {"calls": sum(event.cpu_parent is None for event in events), "waits": waits}
