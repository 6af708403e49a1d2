"""Hugging Face models: `hf/OWNER/NAME`, and local folders with the same files."""

import json
import os
from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any

import torch

from ssl_framework.backbones import backbone_names
from ssl_framework.backbones.renaming import renamed_like
from ssl_framework.backbones.transformers_models import inputs_for, transformers_for
from ssl_framework.encoders.adapters import with_adapter
from ssl_framework.encoders.download import ADAPTER, ADAPTER_WEIGHTS, CONFIG, download, read_json, weight_files
from ssl_framework.encoders.processors import processing_of, processor_settings, size_and_framing
from ssl_framework.encoders.vits import HF_TYPES, Weights, from_transformers
from ssl_framework.encoders.weights import FEATURES_FILE, Trained, read_plain_data
from ssl_framework.errors import InputError, first_line
from ssl_framework.types import Size, shape_of

PREFIX = "hf/"
_NOT_THE_NETWORK = ("model_type", "id2label", "label2id", "architectures", "dtype", "torch_dtype")


def is_hub_name(source: object) -> bool:
    return isinstance(source, str) and source.startswith(PREFIX) and not Path(source).exists()


def is_pretrained_backbone(name: object) -> bool:
    """Whether a method's `backbone` is a model on the hub or in a folder, and so brings its weights."""
    if not isinstance(name, str) or name in backbone_names():
        return False
    return is_hub_name(name) or _holds_model(Path(name).expanduser())


def model_folder(source: str | os.PathLike[str]) -> Path | None:
    """The folder of a Hugging Face model, downloaded if need be. None if `source` is something else."""
    if is_hub_name(source):
        return download(str(source).removeprefix(PREFIX))
    path = Path(source).expanduser()
    path = path.parent if path.name in ADAPTER_WEIGHTS else path
    return path if _holds_model(path) and not (path / "last.ckpt").exists() else None


def _holds_model(folder: Path) -> bool:
    return (folder / CONFIG).is_file() or (folder / ADAPTER).is_file()


def read_model(folder: Path, title: str) -> Trained:
    has_adapter = (folder / ADAPTER).is_file()
    base = _base_of(folder, title) if has_adapter else folder
    config, weights = read_json(base / CONFIG), _weights(base, title)
    if has_adapter:
        weights = with_adapter(weights, folder, title)
    if "architecture" in config:
        return _from_timm(config, weights, title)
    if "model_type" not in config:
        raise InputError(f"The {CONFIG} of {title} is neither transformers' nor timm's. Give its weights' file.")
    processing = processing_of(processor_settings(folder) or processor_settings(base), config, title)
    if config["model_type"] in HF_TYPES and config.get("hidden_act", "gelu") == "gelu":
        try:
            trained = from_transformers(config, weights, processing.size)
        except KeyError as error:
            raise InputError(f"The weights of {title} lack {error}. Download the model again.") from error
    else:
        trained = _through_transformers(base, config["model_type"], weights, processing.size, title)
    if processing.is_bgr:
        _take_rgb(trained.weights, title)
    trained.args |= {"mean": processing.mean, "std": processing.std}
    trained.framing = processing.framing
    return trained


def _base_of(adapter: Path, title: str) -> Path:
    """The folder of the model that an adapter was trained on: the one beside it, or else the one that it names."""
    if (adapter / CONFIG).is_file() and weight_files(adapter):
        return adapter
    settings = read_json(adapter / ADAPTER)
    name = settings.get("base_model_name_or_path") or ""
    fix = f"Copy the base model's files beside the adapter, or set base_model_name_or_path in its {ADAPTER}."
    if not name:
        raise InputError(f"The adapter of {title} names no base model. {fix}")
    places = (Path(name).expanduser(), adapter / name, adapter.parent / name)
    try:
        base = next((place for place in places if (place / CONFIG).is_file()), None)
        base = base or download(f"{name}@{settings['revision']}" if settings.get("revision") else name)
    except InputError as error:
        cause = error if name.count("/") == 1 and name[0].isalnum() else fix
        raise InputError(f"The adapter of {title} needs the base model {name}, which isn't here. {cause}") from error
    return base


def _weights(folder: Path, title: str) -> Weights:
    if not (files := weight_files(folder)):
        raise InputError(f"{title} has no model.safetensors or pytorch_model.bin. Copy the whole model's folder.")
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"{title} lacks {missing[0]}. Copy the whole model's folder.")
    return {key: value for file in files for key, value in read_plain_data(file).items()}


def _take_rgb(weights: Weights, title: str) -> None:
    """Reverse the first layer's filters, so that a network that was trained on BGR takes RGB."""
    stems = [key for key, value in weights.items() if value.ndim == 4 and value.shape[1] == 3 and "weight" in key]
    if len(stems) != 1:
        raise InputError(f"{title} takes BGR images, and has no single first layer to turn to RGB. {FEATURES_FILE}")
    weights[stems[0]] = weights[stems[0]].flip(1)


def _from_timm(config: Mapping[str, Any], weights: Weights, title: str) -> Trained:
    from timm.data import resolve_data_config

    own = config.get("pretrained_cfg") or config
    heads = own.get("classifier") or ()
    heads = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))
    weights = {key.removeprefix("timm_model."): value for key, value in weights.items()}  # transformers' wrapper
    weights = {key: value for key, value in weights.items() if not key.startswith(heads)}
    args = {"global_pool": config["global_pool"]} if config.get("global_pool") else {}
    args |= {name: value for name, value in (config.get("model_args") or {}).items() if name != "num_classes"}
    # We pass these two ourselves, so that they can be changed.
    sizes = {name: args.pop(name) for name in ("img_size", "in_chans") if name in args}
    channels, *shape = own.get("input_size") or (3, 224, 224)
    channels, shape = sizes.get("in_chans") or channels, sizes.get("img_size") or shape
    height, width = (shape, shape) if isinstance(shape, int) else shape
    data = resolve_data_config(pretrained_cfg=dict(own))
    args |= {name: list(data[name]) for name in ("mean", "std") if len(data[name]) in (1, channels)}
    args |= {} if channels == 3 else {"channels": channels}
    squashes = data["crop_mode"] == "squash"
    size, framing = size_and_framing((height, width), data["crop_pct"], data["interpolation"], squashes, title)
    return Trained(f"timm/{config['architecture']}", size, args, weights, framing=framing, is_foreign=True)


def _through_transformers(folder: Path, model_type: str, weights: Weights, size: Size, title: str) -> Trained:
    with transformers_for(model_type) as library:
        if model_type not in library.CONFIG_MAPPING:
            raise InputError(
                f"{title} is a {model_type} model, which transformers {library.__version__} doesn't have. Run: pip "
                "install -U transformers. A model's own code is never run."
            )
        try:
            model, missing = _load(library, folder, weights)
        except (KeyError, OSError, ValueError, RuntimeError) as error:
            raise InputError(f"transformers can't open {title}: {first_line(error)}.") from error
    if model.main_input_name != "pixel_values":
        raise InputError(f"{title} is a {model_type} model, which doesn't take images. Choose a vision model.")
    if needed := [key for key in missing if not key.startswith("pooler.")]:
        raise InputError(f"The weights of {title} lack {len(needed)} tensors, such as {needed[0]}. Download it again.")
    args: dict[str, Any] = {"config": _settings(model.config)} | ({"pooler": False} if missing else {})
    args |= {"output": "cls_token_value"} if model_type == "cvt" else {}
    try:
        with torch.no_grad():
            inputs = inputs_for(model, signature(model.forward).parameters, torch.zeros(1, 3, *shape_of(size)))
            model(**inputs)["last_hidden_state"]
    except Exception as error:  # whatever the model makes of an input that it wasn't written for
        problem = f"{title} is a {model_type} model, which isn't supported, as it fails on a plain {size} px image"
        raise InputError(f"{problem}: {first_line(error)}. {FEATURES_FILE}") from error
    weights = {f"model.{key}": value for key, value in model.state_dict().items() if key not in missing}
    return Trained(f"transformers/{model.config.model_type}", size, args, weights)


def _load(library: Any, folder: Path, weights: Weights) -> tuple[Any, list[str]]:
    """The model without its head, in float32, and the keys that `weights` lack."""
    config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if hasattr(config, "vision_config") and any(key.startswith("vision_model.") for key in weights):
        config = config.vision_config  # CLIP and its kind also have a text model
    config = library.AutoConfig.for_model(config.model_type, **_settings(config))
    kind = library.MODEL_MAPPING[type(config)]
    weights = {key: value.float() if value.is_floating_point() else value for key, value in weights.items()}
    model, report = kind.from_pretrained(None, config=config, state_dict=weights, output_loading_info=True)
    missing = {key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")}
    later = renamed_like(weights, "", model.state_dict())  # transformers can't read the names of a later version
    model.load_state_dict({key: later[key] for key in missing & later.keys()}, strict=False)
    return model, sorted(missing - later.keys())


def _settings(config: Any) -> dict[str, Any]:
    settings = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in settings.items() if key not in _NOT_THE_NETWORK and not key.startswith("_")}
