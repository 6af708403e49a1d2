"""What a model's image processor does to an image, as a size, statistics and a framing.

Each of transformers' processors has settings and defaults of its own, so we run it on test images and measure.
"""

import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssl_framework.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD
from ssl_framework.backbones.transformers_models import transformers_for
from ssl_framework.console import announce
from ssl_framework.encoders.download import CONFIG, PROCESSORS, read_json
from ssl_framework.errors import InputError, first_line, setting
from ssl_framework.types import USUAL_FRAMING, Framing, Size

Process = Callable[[np.ndarray], np.ndarray]  # (H, W, C) uint8 to (C, h, w) floats

_KERNELS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_SIDE, _RISE = 960, 247  # of the test images, in pixels and in grey levels
_USUAL = {"vit": "ViT", "vit_mae": "ViT", "dinov2": "Bit", "dinov2_with_registers": "Bit"}
_KIND = "image_processor_type"


class Processing(NamedTuple):
    """How a model's images are prepared. `mean` and `std` are in RGB order, even if the network takes BGR."""

    size: Size
    mean: list[float]
    std: list[float]
    framing: Framing = USUAL_FRAMING
    is_bgr: bool = False


def size_and_framing(
    shape: tuple[int, int], share: float, kernel: str, squashes: bool, title: str
) -> tuple[Size, Framing]:
    """The nearest that we can do to a published model's resizing.

    Args:
        shape: The height and width of the network's input.
        share: The share of a square image's side that the input shows.
        squashes: Whether an oblong image is resized to `shape` regardless of its proportions, and not cropped to them.
    """
    framing = Framing.published(share, kernel)
    if framing.interpolation != kernel:
        announce(f"{title} resizes with {kernel} interpolation, and gets {framing.interpolation} here.")
    return shape[0] if shape[0] == shape[1] else list(shape), framing._replace(whole=bool(squashes))


def processor_settings(folder: Path) -> dict[str, Any] | None:
    """transformers 5 saves an image processor inside the file of the whole processor, if the model has one."""
    whole, alone = (read_json(folder / name) if (folder / name).is_file() else {} for name in PROCESSORS)
    return whole.get("image_processor") or alone or None


def processing_of(settings: dict[str, Any] | None, config: Mapping[str, Any], title: str) -> Processing:
    """`settings` are those of the model's image processor, and `config` is its config.json."""
    tower = config.get("vision_config") or config
    size, channels = int(np.min(tower.get("image_size") or 224)), tower.get("num_channels", 3)
    if settings is None:
        announce(f"{title} has no {PROCESSORS[1]}, so it gets {size} px images with ImageNet's mean and deviation.")
        return Processing(size, list(IMAGENET_MEAN), list(IMAGENET_STD))
    if config["model_type"] in _USUAL and not (settings.get(_KIND) or settings.get("feature_extractor_type")):
        settings = settings | {_KIND: f"{_USUAL[config['model_type']]}ImageProcessor"}
    if plain := _without_transformers(settings, title):  # which takes seconds to import
        return plain
    with transformers_for(config["model_type"]) as library:
        try:
            return _measured(_open(library, settings, config), channels, size, title)
        except Exception as error:  # each processor fails in its own way
            raise InputError(
                f"Can't follow the image processor of {title}: {first_line(error)}. In a copy of its folder, delete "
                f"*processor_config.json. Then set {setting('image_size')}, and mean and std in "
                f"{setting('backbone_args')}."
            ) from error


def _open(library: Any, settings: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
    with tempfile.TemporaryDirectory() as folder:  # laid out as every version reads it
        Path(folder, CONFIG).write_text(json.dumps(config))
        Path(folder, PROCESSORS[1]).write_text(json.dumps(settings))
        return library.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def _measured(processor: Any, channels: int, usual_size: int, title: str) -> Processing:
    def process(image: np.ndarray) -> np.ndarray:
        output = processor(images=image, input_data_format="channels_last", return_tensors="pt")
        pixels = output["pixel_values"][0].double().numpy()
        if "spatial_shapes" in output:  # NaFlex's row of patches
            (rows, columns), side = output["spatial_shapes"][0].tolist(), processor.patch_size
            patches = pixels[: rows * columns].reshape(rows, columns, side, side, channels)
            pixels = patches.transpose(4, 0, 2, 1, 3).reshape(channels, rows * side, columns * side)
        if pixels.ndim != 3 or len(pixels) != channels:
            raise ValueError(f"it gives a tensor of shape {pixels.shape}, which isn't one image")
        return pixels

    mean, std, is_bgr = _colours(process, channels)
    first = -1 if is_bgr else 0
    square, wide = (process(_ramp(width, channels))[first] * std[0] + mean[0] for width in (_SIDE, 2 * _SIDE))
    height, width = square.shape
    if not getattr(processor, "do_resize", True) or width == _SIDE:
        side = usual_size if width == _SIDE else height
        announce(f"The processor of {title} leaves an image's scale as it is. Here images are resized to {side} px.")
        return Processing(side, mean, std, Framing(1.0), is_bgr)
    share = width / round(width / _shown(square))  # it was resized to a whole number of pixels
    keeps_proportions = wide.shape != square.shape or np.ptp(wide, axis=0).max() > 0.05  # or pads
    if keeps_proportions:
        announce(f"The processor of {title} keeps all of an oblong image, in its proportions. Here it is stretched.")
    squashes = keeps_proportions or _shown(wide) > 0.75 * share
    kernel = getattr(processor, "resample", 2)
    kernel = _KERNELS[kernel] if isinstance(kernel, int) else str(getattr(kernel, "value", kernel))
    size, framing = size_and_framing((height, width), share, kernel, squashes, title)
    return Processing(size, mean, std, framing, is_bgr)


def _colours(process: Process, channels: int) -> tuple[list[float], list[float], bool]:
    """The mean, the deviation and whether the channels are reversed, from images of one colour."""

    def response(colour: np.ndarray) -> np.ndarray:
        pixels = process(np.full((64, 64, channels), 255 * colour).round().astype(np.uint8))
        return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]

    black, grey = response(np.zeros(channels)), response(np.full(channels, 0.4))
    gains = np.stack([response(colour) - black for colour in np.eye(channels)])  # (in, out)
    if is_bgr := channels > 1 and abs(gains[0, -1]) > abs(gains[0, 0]):
        black, grey, gains = black[::-1], grey[::-1], gains[:, ::-1]
    gain = gains.diagonal()
    if not (gain > 0).all() or np.abs([*(gains - np.diag(gain)), grey - black - 0.4 * gain] / gain).max() > 1e-3:
        raise ValueError("it does more to the colours than to shift and scale each channel")
    return _tidy(-black / gain), _tidy(1 / gain), bool(is_bgr)


def _tidy(values: np.ndarray) -> list[float]:
    """Without the rounding errors of float32."""
    return [float(f"{value:.6g}") + 0.0 for value in values]


def _ramp(width: int, channels: int) -> np.ndarray:
    """An image that brightens from left to right. Its rows differ a little, so that their rounding errors cancel."""
    levels = _RISE * np.arange(width) / width + np.linspace(0, 255 - _RISE, _SIDE)[:, None]
    return levels.round().astype(np.uint8)[..., None].repeat(channels, 2)


def _shown(ramp: np.ndarray) -> float:
    """The share of a ramp's width that is left after processing. Resizing distorts the outermost pixels."""
    row = ramp.mean(0) * 255 / _RISE
    return np.polyfit(np.arange(len(row))[2:-2], row[2:-2], 1)[0] * len(row)


def _without_transformers(settings: Mapping[str, Any], title: str) -> Processing | None:
    """The processors of ViT and DINOv2, which load without transformers. None for any other, or for unusual steps."""
    kind = settings.get(_KIND) or settings.get("feature_extractor_type") or ""
    crops, size, crop = kind.startswith("Bit"), settings.get("size"), settings.get("crop_size")
    steps = {"do_resize": True, "do_center_crop": crops, "do_rescale": True, "rescale_factor": 1 / 255}
    is_usual = all(settings.get(name) in (None, value) for name, value in (steps | {"do_normalize": True}).items())
    mean, std = settings.get("image_mean"), settings.get("image_std")
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") if crops else _square(size)
    crop = _square(crop) if crops else size
    if not (is_usual and kind.startswith(("ViTImage", "ViTFeature", "BitImage"))):
        return None
    if not (size and crop and isinstance(mean, list) and isinstance(std, list)):
        return None
    kernel = _KERNELS[settings.get("resample", 3 if crops else 2)]
    size, framing = size_and_framing((crop, crop), crop / size, kernel, not crops, title)
    return Processing(size, _tidy(np.array(mean)), _tidy(np.array(std)), framing)


def _square(size: Any) -> int | None:
    if isinstance(size, Mapping):
        return size.get("height") if size.get("height") == size.get("width") else None
    return size
