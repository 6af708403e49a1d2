"""Where other projects keep the backbone in their checkpoints."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ssl_framework.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD
from ssl_framework.console import announce
from ssl_framework.encoders.architectures import read_amdim, recognise, recognise_cmc
from ssl_framework.encoders.weights import FEATURES_FILE, Trained
from ssl_framework.errors import InputError

Weights = dict[str, Tensor]

_CONTAINERS = (
    "state_dict",
    "model",
    "teacher",
    "student",
    "model_state_dict",
    "classy_state_dict.base_model.model.trunk",
)
# The first prefix that matches is used. A momentum encoder has a different prefix, so it is never chosen.
_PREFIXES = {
    "encoder_q.": "MoCo",
    "base_encoder.": "MoCo v3",
    "_feature_blocks.": "VISSL",
    "trunk._feature_blocks.": "VISSL",
    "trunk.base_model._feature_blocks.": "VISSL",
    "backbone.vit.": "lightly",
    "backbone.": "solo-learn, lightly or DINO",
    "teacher_backbone.": "lightly",
    "encoder.": "PyContrast or solo-learn",
    "model.backbone.": "Lightning",
    "model.": "Lightning",
    "": "bare",
}
_HEADS = ("fc.", "head.", "classifier.", "heads.")
_SOLO_LEARN_CIFAR = {  # solo-learn's mean and standard deviation, by the number of classes
    10: {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2470, 0.2435, 0.2616]},
    100: {"mean": [0.5071, 0.4865, 0.4409], "std": [0.2673, 0.2564, 0.2762]},
}


def read_foreign(content: dict[str, Any], title: str, backbone: str | None) -> Trained:
    state = next(_states(content), None)
    if state is None:
        raise InputError(f"{title} wasn't written by ssl-framework, or by a project that it knows. {FEATURES_FILE}")
    if any(key.startswith("encoder1.") for key in state):
        layout, trained = "PyContrast", recognise_cmc(state, title)
    elif "hyperparams" in content and any(key.startswith("encoder.module.") for key in state):
        layout, trained = "AMDIM", read_amdim(_under("encoder.module.", state), content["hyperparams"], title)
    else:
        prefix = next(prefix for prefix in _PREFIXES if _under(prefix, state))
        layout, weights = _PREFIXES[prefix], _under(prefix, state)
        weights = {key: value for key, value in weights.items() if backbone or not key.startswith(_HEADS)}
        trained = recognise(weights if backbone else _with_resnet_names(weights), title, backbone)
        # Set what changes the features but can't be told from the weights' shapes.
        if "channels" not in trained.args:  # timm's default statistics for this network may not be ImageNet's
            trained.args |= {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}
        if layout == "MoCo v3" and trained.name.startswith("timm/vit_small"):
            trained.args["num_heads"] = 12
        if not backbone and "solo-learn" in layout and "state_dict" in content:
            _apply_solo_learns_stem(trained, state)
    shown = {name: v if isinstance(v, str) else np.round(v, 3).tolist() for name, v in trained.args.items()}
    announce(f"Reading {title} ({layout} layout) as {trained.name}{f' with {shown}' if shown else ''}.")
    return trained


def _states(content: dict[str, Any]) -> Iterator[Weights]:
    for path in (*_CONTAINERS, ""):
        inner: Any = content
        for key in filter(None, path.split(".")):
            inner = inner.get(key) if isinstance(inner, Mapping) else None
        if isinstance(inner, Mapping):
            wrappers = r"^module\.|_orig_mod\."  # prefixes that DDP and torch.compile add
            if state := {re.sub(wrappers, "", str(k)): v for k, v in inner.items() if isinstance(v, Tensor)}:
                yield state


def _under(prefix: str, state: Weights) -> Weights:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _with_resnet_names(weights: Weights) -> Weights:
    """Restore a ResNet's layer names. lightly's examples put the layers in a `Sequential`, which numbers them."""
    firsts = {key.partition(".")[0] for key in weights}
    if len(firsts) != 6 or not all(map(str.isdecimal, firsts)):
        return weights
    names = dict(zip(sorted(firsts, key=int), ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4"), strict=True))
    return {re.sub(r"^\d+", lambda number: names[number[0]], key): value for key, value in weights.items()}


def _apply_solo_learns_stem(trained: Trained, state: Weights) -> None:
    is_lightly = any(key.startswith(("projection_head.", "online_classifier.", "backbone.0.")) for key in state)
    if trained.name.endswith("_cifar") and not is_lightly:
        trained.args |= {"stem_padding": 2, **_SOLO_LEARN_CIFAR.get(len(state.get("classifier.weight", ())), {})}
