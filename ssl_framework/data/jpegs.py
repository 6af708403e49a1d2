"""Decoding a batch of JPEGs on the training device, with nvJPEG on a GPU. The workers only read and choose boxes."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from ssl_framework.augment import View
from ssl_framework.augment.spatial import Box, resized_crop, to_float
from ssl_framework.console import announce
from ssl_framework.data.files import UnreadableImage, read_pixels
from ssl_framework.data.photos import Crops, Uncut
from ssl_framework.data.pixels import Decoding
from ssl_framework.errors import InputError, first_line
from ssl_framework.types import Framing

_AT_ONCE = 16  # a decoded photo of 12 megapixels takes 36 MB
_MAX_SHRINKING = 32  # CUDA's antialiasing keeps its kernel in shared memory, and fails from about 47 times


def cut_on(device: torch.device, crops: Crops, views: Sequence[View], framing: Framing) -> Crops:
    """`crops` on `device`, with its `uncut` photos decoded and cut there. They come after the others."""
    # A stream of its own, so that the host waits for the decoding alone and not for the last training step.
    stream = _stream_of(device) if device.type == "cuda" else None
    indices, unreadable = crops.indices.tolist(), list(crops.unreadable)
    with torch.cuda.stream(stream) if stream else nullcontext():
        new: list[list[Tensor]] = []
        for start in range(0, len(crops.uncut), _AT_ONCE):
            photos = crops.uncut[start : start + _AT_ONCE]
            for photo, pixels in zip(photos, _decoded(photos, device), strict=True):
                if isinstance(pixels, UnreadableImage):
                    unreadable.append(pixels)
                    continue
                new.append([_cut(pixels, box, view, framing) for box, view in zip(photo.boxes, views, strict=True)])
                indices += [photo.index] if crops.stand_in is None else []
            if stream:  # the decoder has a stream too, and would write over photos that are still being cut
                stream.synchronize()
        parts = [[to_float(view.to(device)) for view in crops.views]] if crops.views else []
        parts += [[torch.cat(view).div_(255).clamp_(0, 1) for view in zip(*new, strict=True)]] if new else []
        if not parts:
            raise InputError(f"No image of a batch can be read. {unreadable[0]}")
        batches = [torch.cat(view) for view in zip(*parts, strict=True)]
    if stream:
        stream.synchronize()
        for batch in batches:
            batch.record_stream(torch.cuda.current_stream(device))
    return Crops(batches, torch.tensor(indices, dtype=torch.long), unreadable, crops.stand_in)


def _cut(pixels: Tensor, box: Box, view: View, framing: Framing) -> Tensor:
    """Cut before converting to floats, which are all that a GPU resizes."""
    assert view.size is not None
    top, left, height, width = box
    inside = pixels[None, :, top : top + height, left : left + width].float()
    while max(height, width) > (longest := _MAX_SHRINKING * view.size):
        height, width = (min(side, max(longest, side // _MAX_SHRINKING)) for side in (height, width))
        inside = torch.nn.functional.interpolate(inside, (height, width), mode="bilinear", antialias=True)
    return resized_crop(inside, (0, 0, height, width), framing.shape(view.size), view.interpolation)


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _decoded(photos: Sequence[Uncut], device: torch.device) -> Sequence[Tensor | UnreadableImage]:
    """uint8 (3, H, W) for each photo."""
    from torchvision.io import ImageReadMode, decode_jpeg

    files = [torch.frombuffer(photo.content, dtype=torch.uint8) for photo in photos]
    try:
        return decode_jpeg(files, ImageReadMode.RGB, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # one bad file fails the whole batch, so Pillow decodes each on its own
        _tell_of_refusal(first_line(error))
        return [_by_pillow(photo, device) for photo in photos]


@cache
def _tell_of_refusal(cause: str) -> None:
    announce(f"The device's decoder refused some JPEGs, so Pillow decodes those, more slowly: {cause}.")


def _by_pillow(photo: Uncut, device: torch.device) -> Tensor | UnreadableImage:
    try:
        return read_pixels(bytes(photo.content), Decoding()).to(device)
    except InputError as error:
        return UnreadableImage(photo.name, str(error))
