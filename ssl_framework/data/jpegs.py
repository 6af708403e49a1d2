"""Decoding a batch of JPEGs on the training device, with nvJPEG on a GPU. The workers only read and choose boxes."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from ssl_framework.augment import View
from ssl_framework.augment.spatial import resized_crop, to_float
from ssl_framework.data.files import UnreadableImage, as_picture, decode
from ssl_framework.data.photos import Crops, Uncut
from ssl_framework.data.pixels import Decoding, to_tensor
from ssl_framework.errors import InputError


def cut_on(device: torch.device, crops: Crops, views: Sequence[View]) -> Crops:
    """`crops` on `device`, with its `uncut` photos decoded and cut there. They come after the others."""
    # A stream of its own, so that the host waits for the decoding alone and not for the last training step.
    stream = _stream_of(device) if device.type == "cuda" else None
    with torch.cuda.stream(stream) if stream else nullcontext():
        decoded = list(zip(crops.uncut, _decoded(crops.uncut, device), strict=True))
        good = [(photo, pixels[None].float()) for photo, pixels in decoded if isinstance(pixels, Tensor)]
        if not (good or crops.views):
            raise InputError(f"No image of a batch can be read. {decoded[0][1]}")
        batches = []
        for number, view in enumerate(views):
            assert view.size is not None
            new = [resized_crop(pixels, photo.boxes[number], view.size, view.interpolation) for photo, pixels in good]
            parts = [to_float(crops.views[number].to(device))] if crops.views else []
            batches.append(torch.cat(parts + ([torch.cat(new).div_(255).clamp_(0, 1)] if new else [])))
    if stream:
        stream.synchronize()
        for batch in batches:
            batch.record_stream(torch.cuda.current_stream(device))
    added = [photo.index for photo, _ in good if crops.stand_in is None]
    indices = torch.cat([crops.indices, torch.tensor(added, dtype=torch.long)])
    unreadable = [pixels for _, pixels in decoded if isinstance(pixels, UnreadableImage)]
    return Crops(batches, indices, crops.unreadable + unreadable, crops.stand_in)


@cache
def _stream_of(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _decoded(photos: Sequence[Uncut], device: torch.device) -> Sequence[Tensor | UnreadableImage]:
    """uint8 (3, H, W) for each photo."""
    from torchvision.io import ImageReadMode, decode_jpeg

    files = [torch.frombuffer(photo.content, dtype=torch.uint8) for photo in photos]
    try:
        return decode_jpeg(files, ImageReadMode.RGB, device) if files else []
    except RuntimeError:  # one file fails the whole batch, and Pillow tells which
        return [_by_pillow(photo, device) for photo in photos]


def _by_pillow(photo: Uncut, device: torch.device) -> Tensor | UnreadableImage:
    try:
        return to_tensor([as_picture(decode(bytes(photo.content), Decoding()), Decoding())])[0].to(device)
    except InputError as error:
        return UnreadableImage(photo.name, str(error))
