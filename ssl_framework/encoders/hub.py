"""Hugging Face models: `hf/OWNER/NAME`, and local folders with the same files."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ssl_framework.backbones import backbone_names
from ssl_framework.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD
from ssl_framework.backbones.transformers_models import transformers_for
from ssl_framework.console import announce
from ssl_framework.encoders.vits import HF_TYPES, Weights, from_transformers
from ssl_framework.encoders.weights import Trained, read_plain_data
from ssl_framework.errors import InputError, first_line
from ssl_framework.types import Framing

PREFIX = "hf/"
_CONFIG, _PROCESSOR = "config.json", "preprocessor_config.json"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # large models come in several files
_NOT_THE_NETWORK = ("model_type", "id2label", "label2id", "architectures", "dtype", "torch_dtype")
_BILINEAR = 2  # Pillow's number for it


def is_hub_name(source: object) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX) and not Path(source).exists()


def is_pretrained_backbone(name: object) -> bool:
    """Whether a method's `backbone` is a model on the hub or in a folder, and so brings its weights."""
    if not isinstance(name, str) or name in backbone_names():
        return False
    return is_hub_name(name) or Path(name, _CONFIG).expanduser().is_file()


def model_folder(source: str | os.PathLike[str]) -> Path | None:
    """The folder of a Hugging Face model, downloaded if need be. None if `source` is something else."""
    if is_hub_name(source):
        return _download(str(source).removeprefix(PREFIX))
    path = Path(source).expanduser()
    return path if (path / _CONFIG).is_file() and not (path / "last.ckpt").exists() else None


def read_model(folder: Path, title: str) -> Trained:
    config = _read_json(folder / _CONFIG)
    if not _weight_files(folder):
        raise InputError(f"{title} has no model.safetensors or pytorch_model.bin. Copy the whole model's folder.")
    if "architecture" in config:
        return _from_timm(config, _weights(folder))
    if "model_type" not in config:
        raise InputError(f"The {_CONFIG} of {title} is neither transformers' nor timm's. Give its weights' file.")
    size, statistics, framing = _preprocessing(folder, config.get("vision_config") or config, title)
    if config["model_type"] in HF_TYPES and config.get("hidden_act", "gelu") == "gelu":
        try:
            trained = from_transformers(config, _weights(folder), size)
        except KeyError as error:
            raise InputError(f"The weights of {title} lack {error}. Download the model again.") from error
    else:
        trained = _through_transformers(folder, config["model_type"], size, title)
    trained.args |= statistics
    trained.framing = framing
    return trained


def _download(repository: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    def fetch(**options: Any) -> Path:
        for weights in _WEIGHTS:
            folder = Path(snapshot_download(repository, allow_patterns=[_CONFIG, _PROCESSOR, weights], **options))
            if _weight_files(folder):
                break
        return folder

    with suppress(OSError, ValueError):  # a complete copy in the cache needs no network
        if _weight_files(folder := fetch(local_files_only=True)) and (folder / _CONFIG).is_file():
            return folder
    try:
        return fetch()
    except errors.HFValidationError as error:
        raise InputError(f"{PREFIX}{repository} isn't of the form hf/OWNER/NAME. Check its spelling.") from error
    except Exception as error:  # the hub's client raises the types of whichever HTTP library it uses
        is_refused = isinstance(error, errors.HfHubHTTPError)
        cause = "it doesn't exist, or needs `hf auth login`" if is_refused else "huggingface.co can't be reached"
        cause = first_line(error) if isinstance(error, OSError) and error.filename else cause
        raise InputError(
            f"Can't download {PREFIX}{repository}: {cause}. To use a local copy, download it on a machine that can, "
            f"with `huggingface_hub.snapshot_download('{repository}', local_dir='FOLDER')`, and give FOLDER in place "
            "of the name."
        ) from error


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Can't read {file}: {first_line(error)}. Download the model again.") from error


def _weight_files(folder: Path) -> list[Path]:
    return next((files for pattern in _WEIGHTS if (files := sorted(folder.glob(pattern)))), [])


def _weights(folder: Path) -> Weights:
    return {key: value for file in _weight_files(folder) for key, value in read_plain_data(file).items()}


def _from_timm(config: Mapping[str, Any], weights: Weights) -> Trained:
    own = config.get("pretrained_cfg", config)
    heads = own.get("classifier") or ()
    heads = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))
    weights = {key: value for key, value in weights.items() if not key.startswith(heads)}
    channels, _, size = own.get("input_size", (3, None, None))
    args = config.get("model_args", {}) | {name: list(own[name]) for name in ("mean", "std") if name in own}
    args |= {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    args |= {} if channels == 3 else {"channels": channels}
    framing = Framing.published(own.get("crop_pct", 0.875), own.get("interpolation", "bicubic"))
    return Trained(f"timm/{config['architecture']}", size, args, weights, framing=framing, is_foreign=True)


def _preprocessing(folder: Path, config: Mapping[str, Any], title: str) -> tuple[int, dict[str, list[float]], Framing]:
    """The image size, the mean and deviation, and the framing that the model's image processor uses."""
    size, usual = _side(config.get("image_size", 224)), {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    if not (folder / _PROCESSOR).is_file():
        announce(f"{title} has no {_PROCESSOR}, so it gets {size} px images with ImageNet's mean and deviation.")
        return size, {name: list(values) for name, values in usual.items()}, Framing()
    own = _read_json(folder / _PROCESSOR)
    resized = size = _side(own.get("size") or size)
    share = own.get("crop_pct") or 1.0
    if own.get("crop_pct") and resized >= 384:  # ConvNeXt's processor doesn't crop large images
        share = 1.0
    elif own.get("do_center_crop") and own.get("crop_size"):
        size = _side(own["crop_size"])
        share = size / resized
    statistics = {name: own.get(f"image_{name}") or values for name, values in usual.items()}
    if not own.get("do_normalize", True):
        statistics = {"mean": [0.0], "std": [1.0]}
    listed = {name: list(v) if isinstance(v, list | tuple) else [v] for name, v in statistics.items()}
    return size, listed, Framing.published(share, "bilinear" if own.get("resample", _BILINEAR) == _BILINEAR else "")


def _side(size: int | list[int] | Mapping[str, int]) -> int:
    """A side from any of the ways in which transformers writes a size."""
    if isinstance(size, Mapping):
        return size.get("shortest_edge") or size.get("height") or 224
    return min(size) if isinstance(size, list) else size


def _through_transformers(folder: Path, model_type: str, size: int, title: str) -> Trained:
    with transformers_for(model_type) as library:
        try:
            model, report = library.AutoModel.from_pretrained(folder, output_loading_info=True, trust_remote_code=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"transformers can't open {title}: {first_line(error)}.") from error
        tower = getattr(getattr(model, "config", None), "vision_config", None)
        if tower is not None and hasattr(model, "vision_model"):  # CLIP and its kind also have a text model
            model, report = library.AutoModel.from_pretrained(folder, config=tower, output_loading_info=True)
    if model.main_input_name != "pixel_values":
        raise InputError(f"{title} is a {model_type} model, which doesn't take images. Choose a vision model.")
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if needed := [key for key in missing if not key.startswith("pooler.")]:
        raise InputError(f"The weights of {title} lack {len(needed)} tensors, such as {needed[0]}. Download it again.")
    weights = {f"model.{key}": value for key, value in model.state_dict().items() if key not in missing}
    config = json.loads(model.config.to_json_string(use_diff=False))
    config = {key: value for key, value in config.items() if key not in _NOT_THE_NETWORK and not key.startswith("_")}
    args = {"config": config} | ({"pooler": False} if missing else {})
    return Trained(f"transformers/{model.config.model_type}", size, args, weights)
