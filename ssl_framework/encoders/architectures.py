"""Recognises a network from its weights: a ResNet, a ViT, CMC's pair of encoders, or AMDIM's encoder."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.backbones import build_backbone
from ssl_framework.backbones.amdim import AMDIMEncoder
from ssl_framework.backbones.scaled_resnet import STAGES
from ssl_framework.encoders.weights import FEATURES_FILE, Trained
from ssl_framework.errors import InputError, setting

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
_VIT_WIDTHS = {192: "tiny", 384: "small", 768: "base", 1024: "large"}
_SIZES = {"width": "ndf", "dim": "n_rkhs", "depth": "n_depth", "batch_norm": "use_bn"}
_STATISTICS = {  # AMDIM's normalisation by image size: CIFAR's, STL-10's and ImageNet's
    32: {"mean": [125.3 / 255, 123.0 / 255, 113.9 / 255], "std": [63.0 / 255, 62.1 / 255, 66.7 / 255]},
    64: {"mean": [0.43, 0.42, 0.39], "std": [0.27, 0.26, 0.27]},
    128: {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
}
_UNIT = {"residual.0": "conv1", "residual.1": "bn1.bn", "residual.3": "conv2"}


def recognise(weights: dict[str, Tensor], title: str, backbone: str | None) -> Trained:
    if backbone:
        with torch.device("meta"):
            own = build_backbone(backbone).net.state_dict()
        modules = {key.rpartition(".")[0] for key in own}
        is_head = re.compile(r"(fc|heads?|classifier)\.").match
        kept = {key: value for key, value in weights.items() if key.rpartition(".")[0] in modules or not is_head(key)}
        stem = next((key for key, value in own.items() if value.ndim == 4 and value.shape[1] == 3), "")
        channels = kept[stem].shape[1] if stem in kept and kept[stem].ndim == 4 else 3
        return Trained(backbone, None, {} if channels == 3 else {"channels": channels}, kept)
    if trained := _resnet(weights) or _vit(weights):
        return trained
    found = f"such as {next(iter(weights))}" if weights else "of which there are none"
    raise InputError(
        f"The backbone weights of {title}, {found}, aren't those of a whole ResNet or ViT. If they are of another "
        f"network, name it, as in {setting('backbone', 'timm/NAME')}. {FEATURES_FILE}"
    )


def recognise_cmc(state: dict[str, Tensor], title: str) -> Trained:
    weights = {key: value for key, value in state.items() if key.startswith(("encoder1.", "encoder2."))}
    blocks = len({key.split(".")[2] for key in weights if key.startswith("encoder1.layer3.")})
    depth = next((depth for depth, stages in STAGES.items() if stages[2] == blocks), None)
    stem, inner = weights.get("encoder1.conv1.weight"), weights.get("encoder1.layer1.0.conv2.weight")
    if depth is None or stem is None or inner is None:
        raise InputError(f"{title} is of CMC, but its encoders aren't ResNet-50, 101 or 152. {FEATURES_FILE}")
    args = {"color_space": "ydbdr", "width": len(inner) / 64, "stem_width": len(stem)}
    return Trained(f"cmc/scaled_resnet{depth}", None, args, weights)


def _resnet(weights: dict[str, Tensor]) -> Trained | None:
    stem, inner = weights.get("conv1.weight"), weights.get("layer1.0.conv2.weight")
    if stem is None or inner is None:
        return None
    blocks = len({key.split(".")[1] for key in weights if key.startswith("layer3.")})
    is_bottleneck = any(key.startswith("layer") and ".conv3." in key for key in weights)
    if (name := _RESNETS.get((blocks, is_bottleneck, inner.shape[0], inner.shape[1]))) is None:
        return None
    args = {} if stem.shape[1] == 3 else {"channels": stem.shape[1]}
    return Trained(f"{name}_cifar" if stem.shape[-1] == 3 and "/" not in name else name, None, args, weights)


def _vit(weights: dict[str, Tensor]) -> Trained | None:
    patches, positions = weights.get("patch_embed.proj.weight"), weights.get("pos_embed")
    if patches is None or positions is None or len(patches) not in _VIT_WIDTHS:
        return None
    patch, size = patches.shape[-1], _VIT_WIDTHS[len(patches)]
    depth = 1 + max((int(key.split(".")[1]) for key in weights if key.startswith("blocks.")), default=0)
    if depth != (24 if size == "large" else 12):
        return None
    args = {} if patch == 16 else {"patch_size": patch}
    return Trained(f"timm/vit_{size}_patch16_224", patch * math.isqrt(positions.shape[1]), args, weights)


def read_amdim(theirs: dict[str, Tensor], sizes: Mapping[str, Any], title: str) -> Trained:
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
