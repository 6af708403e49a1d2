"""Other projects' checkpoints: where they keep the backbone, and which network its weights belong to."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ssl_framework.backbones import build_backbone
from ssl_framework.backbones.amdim import AMDIMEncoder
from ssl_framework.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD
from ssl_framework.backbones.libraries import timm_framing
from ssl_framework.backbones.scaled_resnet import STAGES
from ssl_framework.console import announce
from ssl_framework.encoders.dinov3 import read_dinov3
from ssl_framework.encoders.vits import Weights, has_fixed_positions, recognise_vit, with_timms_names
from ssl_framework.encoders.weights import FEATURES_FILE, Trained
from ssl_framework.errors import InputError, setting

_VISSL_TRUNK = "classy_state_dict.base_model.model.trunk"
_CONTAINERS = ("state_dict", "model", "teacher", "student", "model_state_dict", _VISSL_TRUNK)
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
_NARROW_VITS = ("timm/vit_tiny_patch16", "timm/vit_small_patch16")
_WIDE_VITS = ("timm/vit_base_patch16", "timm/vit_large_patch16")
_MAX_DEPTH = 4
_SOLO_LEARN_CIFAR = {  # solo-learn's mean and standard deviation, by the number of classes
    10: {"mean": [0.4914, 0.4822, 0.4465], "std": [0.2470, 0.2435, 0.2616]},
    100: {"mean": [0.5071, 0.4865, 0.4409], "std": [0.2673, 0.2564, 0.2762]},
}
# The key is (blocks in the third stage, whether they are bottlenecks, output and input channels of layer1.0.conv2).
_RESNETS = {
    (2, False, 64, 64): "resnet18",
    (6, False, 64, 64): "resnet34",
    (6, True, 64, 64): "resnet50",
    (23, True, 64, 64): "resnet101",
    (36, True, 64, 64): "resnet152",
    (6, True, 128, 128): "wide_resnet50_2",
    (23, True, 128, 128): "wide_resnet101_2",
    (6, True, 128, 4): "torchvision/resnext50_32x4d",
    (23, True, 256, 8): "torchvision/resnext101_32x8d",
}
_SIZES = {"width": "ndf", "dim": "n_rkhs", "depth": "n_depth", "batch_norm": "use_bn"}
_STATISTICS = {  # AMDIM's normalisation by image size: CIFAR's, STL-10's and ImageNet's
    32: {"mean": [125.3 / 255, 123.0 / 255, 113.9 / 255], "std": [63.0 / 255, 62.1 / 255, 66.7 / 255]},
    64: {"mean": [0.43, 0.42, 0.39], "std": [0.27, 0.26, 0.27]},
    128: {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)},
}
_UNIT = {"residual.0": "conv1", "residual.1": "bn1.bn", "residual.3": "conv2"}


class UndeterminedError(InputError):
    """A checkpoint fits several networks, and the user has to say which it is."""


def read_foreign(content: dict[str, Any], title: str, backbone: str | None, given: Mapping[str, Any]) -> Trained:
    """Read another project's checkpoint, and say how. `given` are the user's arguments of the backbone."""
    place, state = _state(content, title)
    if any(key.startswith("encoder1.") for key in state):
        layout, trained = "PyContrast", recognise_cmc(state, title)
    elif "hyperparams" in content and any(key.startswith("encoder.module.") for key in state):
        layout, trained = "AMDIM", read_amdim(_under("encoder.module.", state), content["hyperparams"], title)
    else:
        prefix = next(prefix for prefix in _PREFIXES if _under(prefix, state))
        layout, weights = _PREFIXES[prefix], _under(prefix, state)
        dinov3 = read_dinov3(weights, title, backbone)
        trained = dinov3 or recognise(weights if backbone else _with_resnet_names(weights), title, backbone)
        # Set what changes the features but can't be told from the weights' shapes.
        if trained.name.startswith("timm/") and "." in trained.name:  # a tag names weights, and so their statistics
            trained.framing = timm_framing(trained.name.removeprefix("timm/"))
        elif "channels" not in trained.args:  # timm's default statistics for this network may not be ImageNet's
            trained.args |= {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)}
        layout = "DINOv3" if dinov3 else _project(layout, place, content, state)
        if "num_heads" not in given and "." not in trained.name and trained.name.startswith(_NARROW_VITS):
            trained.args |= _heads(trained, layout, has_fixed_positions(weights), bool(backbone), title)
        if not backbone and trained.name.endswith("_cifar") and "stem_padding" not in given:
            trained.args |= _stem(trained.name, layout, state, title)
        is_dino = "_dinov2" in trained.name or (layout == "DINO" and trained.name.startswith("timm/vit_"))
        if is_dino and "reg_token" not in trained.weights:  # with registers, DINOv2 resamples as timm does
            trained.args["resampling"] = "dino"
    trained.args |= given
    trained.is_foreign = True
    shown = {name: np.round(v, 3).tolist() if name in ("mean", "std") else v for name, v in trained.args.items()}
    source = f"{place!r} of {title}" if place else title
    announce(f"Reading {source} ({layout} layout) as {trained.name}{f' with {shown}' if shown else ''}.")
    if trained.name.startswith(_WIDE_VITS) and not backbone and "num_heads" not in given:
        fix = f"If it has another number, set num_heads in {setting('backbone_args')}."
        announce(f"It gets one attention head for each 64 features, as in every project's ViT of this size. {fix}")
    return trained


def _project(layout: str, place: str, content: Mapping[str, Any], state: Weights) -> str:
    """The project that wrote a checkpoint, if more than its prefix shows it. Otherwise `layout`."""
    parts = {key.partition(".")[0] for key in state}
    optimisers = content.get("optimizer_states") or [{}]
    groups = {group.get("name") for group in optimisers[0].get("param_groups", ())}
    if place in ("teacher", "student"):
        return "DINO"
    if str(content.get("arch")) == "vit_small":
        return "MoCo v3"
    if parts & {"projection_head", "online_classifier"} or any(key.startswith("backbone.0.") for key in state):
        return "lightly"
    if "solo-learn" in layout and "state_dict" in content:
        has_momentum = bool(parts & {"momentum_backbone", "momentum_encoder"})
        is_solo = "classifier" in parts and (has_momentum or {"backbone", "classifier"} <= groups)
        return "solo-learn" if is_solo else "Lightning"
    return "PyContrast" if layout.startswith("PyContrast") and place == "model" else layout


def _heads(trained: Trained, layout: str, has_fixed_positions: bool, is_named: bool, title: str) -> dict[str, int]:
    """A tiny or small ViT has 12 heads in MoCo v3 and in solo-learn's MAE, and one for each 64 features elsewhere."""
    if layout == "MoCo v3" or (layout == "solo-learn" and has_fixed_positions):
        return {"num_heads": 12}
    if layout in ("DINO", "lightly") or (is_named and not has_fixed_positions):
        return {}
    usual = 3 if "tiny" in trained.name else 6
    raise UndeterminedError(
        f"The weights of {title} don't show how many attention heads its ViT has. {_answer('num_heads')}: {usual} "
        "for timm, DINO and DeiT, or 12 for MoCo v3 and for solo-learn's MAE."
    )


def _stem(name: str, layout: str, state: Weights, title: str) -> dict[str, Any]:
    """A ResNet's 3x3 stem has a padding of 2 in solo-learn, and of 1 elsewhere."""
    if layout == "solo-learn":
        return {"stem_padding": 2, **_SOLO_LEARN_CIFAR.get(len(state.get("classifier.weight", ())), {})}
    if layout in ("bare", "Lightning") or "solo-learn" in layout:
        raise UndeterminedError(
            f"{title} fits {name}, but doesn't show the padding of its 3x3 stem. {_answer('stem_padding')}: 2 for "
            "solo-learn, and 1 for most other projects."
        )
    return {}


def _answer(argument: str) -> str:
    return f"Set {argument} in {setting('backbone_args')} (for a run, in init_from_args or teacher_args)"


def _state(content: dict[str, Any], title: str) -> tuple[str, Weights]:
    """The state dict in a place that projects are known to use, or else the only one in the file, and its place."""
    states = dict(_states(content))
    if place := next((place for place in _CONTAINERS if place in states), None):
        return place, states[place]
    # An optimiser's state is tensors too, but has no weights among its names.
    networks = [place for place, state in states.items() if any(key.endswith("weight") for key in state)]
    if len(networks) > 1 and "" not in networks:
        raise InputError(
            f"{title} holds {len(networks)} state dicts: {', '.join(networks[:6])}. Save the one that you mean by "
            "itself, with torch.save(torch.load(FILE)[KEY], NEW_FILE)."
        )
    if not networks:
        raise InputError(f"{title} wasn't written by ssl-framework, or by a project that it knows. {FEATURES_FILE}")
    return networks[0], states[networks[0]]


def _states(content: Mapping[Any, Any], place: str = "", depth: int = 0) -> Iterator[tuple[str, Weights]]:
    """Every dict of tensors, outermost first, with the dotted path of its keys."""
    wrappers = r"^module\.|_orig_mod\."  # prefixes that DDP and torch.compile add
    if state := {re.sub(wrappers, "", str(k)): v for k, v in content.items() if isinstance(v, Tensor)}:
        yield place, state
    for key, inner in content.items():
        if isinstance(inner, Mapping) and depth < _MAX_DEPTH:
            yield from _states(inner, f"{place}.{key}" if place else str(key), depth + 1)


def _under(prefix: str, state: Weights) -> Weights:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _with_resnet_names(weights: Weights) -> Weights:
    """Restore a ResNet's layer names. lightly's examples put the layers in a `Sequential`, which numbers them."""
    firsts = {first for key in weights if (first := key.partition(".")[0]).isdecimal()}
    if len(firsts) != 6:
        return weights
    names = dict(zip(sorted(firsts, key=int), ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4"), strict=True))
    return {re.sub(r"^\d+", lambda number: names[number[0]], key): value for key, value in weights.items()}


def recognise(weights: Weights, title: str, backbone: str | None) -> Trained:
    if backbone:
        with torch.device("meta"):
            own = build_backbone(backbone).net.state_dict()
        kept = with_timms_names(weights) if backbone.startswith("timm/") else weights
        stem = next((key for key, value in own.items() if value.ndim == 4 and value.shape[1] == 3), "")
        channels = kept[stem].shape[1] if stem in kept and kept[stem].ndim == 4 else 3
        return Trained(backbone, None, {} if channels == 3 else {"channels": channels}, kept)
    if trained := _resnet(weights) or recognise_vit(weights):
        return trained
    found = f"such as {next(iter(weights))}" if weights else "of which there are none"
    raise InputError(
        f"The backbone weights of {title}, {found}, aren't those of a whole ResNet or ViT. If they are of another "
        f"network, name it, as in {setting('backbone', 'timm/NAME')}. {FEATURES_FILE}"
    )


def recognise_cmc(state: Weights, title: str) -> Trained:
    weights = {key: value for key, value in state.items() if key.startswith(("encoder1.", "encoder2."))}
    blocks = len({key.split(".")[2] for key in weights if key.startswith("encoder1.layer3.")})
    depth = next((depth for depth, stages in STAGES.items() if stages[2] == blocks), None)
    stem, inner = weights.get("encoder1.conv1.weight"), weights.get("encoder1.layer1.0.conv2.weight")
    if depth is None or stem is None or inner is None:
        raise InputError(f"{title} is a CMC checkpoint, but its encoders aren't ResNet-50, 101 or 152. {FEATURES_FILE}")
    args = {"color_space": "ydbdr", "width": len(inner) / 64, "stem_width": len(stem)}
    return Trained(f"cmc/scaled_resnet{depth}", None, args, weights)


def _resnet(weights: Weights) -> Trained | None:
    stem, inner = weights.get("conv1.weight"), weights.get("layer1.0.conv2.weight")
    if stem is None or inner is None:
        return None
    blocks = len({key.split(".")[1] for key in weights if key.startswith("layer3.")})
    is_bottleneck = any(key.startswith("layer") and ".conv3." in key for key in weights)
    if (name := _RESNETS.get((blocks, is_bottleneck, inner.shape[0], inner.shape[1]))) is None:
        return None
    args = {} if stem.shape[1] == 3 else {"channels": stem.shape[1]}
    return Trained(f"{name}_cifar" if stem.shape[-1] == 3 and "/" not in name else name, None, args, weights)


def read_amdim(theirs: Weights, sizes: Mapping[str, Any], title: str) -> Trained:
    if missing := {"encoder_size", *_SIZES.values()} - sizes.keys():
        raise InputError(f"The hyperparams of {title} lack {', '.join(sorted(missing))}. Add them to it.")
    side, args = sizes["encoder_size"], {ours: int(sizes[name]) for ours, name in _SIZES.items()}
    with torch.device("meta"):
        net = AMDIMEncoder(side, **args)  # type: ignore[arg-type]
    names = dict(_module_names(net))
    pairs = ((key, f"{names[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}") for key in net.state_dict())
    return Trained("amdim", side, args | _STATISTICS[side], {ours: theirs[key] for ours, key in pairs if key in theirs})


def _module_names(net: AMDIMEncoder) -> Iterator[tuple[str, str]]:
    """Yield (our name, the name in AMDIM's own code) for each module with weights."""
    layers = [
        *((f"to_7.{name}", layer) for name, layer in net.to_7.named_children() if not isinstance(layer, nn.ReLU)),
        ("to_5", net.to_5),
        *((f"to_1.{name}", layer) for name, layer in net.to_1.named_children()),
    ]
    for place, (ours, layer) in enumerate(layers):
        theirs = f"layer_list.{place}"
        yield ours, f"{theirs}.conv" if isinstance(layer, nn.Conv2d) else f"{theirs}.bn"
        units = [(ours, theirs)]
        if isinstance(layer, nn.Sequential):
            units = [(f"{ours}.{n}", f"{theirs}.layer_list.{n}") for n, _ in layer.named_children()]
        yield from ((f"{a}.{own}", f"{b}.{name}") for a, b in units for own, name in _UNIT.items())
