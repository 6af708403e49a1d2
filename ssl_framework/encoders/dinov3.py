"""The checkpoints of DINOv3's own code, as timm's networks."""

from pathlib import Path
from typing import Any

import torch

from ssl_framework.backbones import build_backbone
from ssl_framework.backbones.libraries import is_timm_model
from ssl_framework.encoders.vits import Weights
from ssl_framework.encoders.weights import FEATURES_FILE, Trained
from ssl_framework.errors import InputError, setting

# By width, and whether the MLP is gated.
_VITS = {
    (384, False): "small",
    (384, True): "small_plus",
    (768, False): "base",
    (1024, False): "large",
    (1280, True): "huge_plus",
    (4096, True): "7b",
}
# By width, and the blocks in the third stage.
_CONVNEXTS = {(96, 9): "tiny", (96, 27): "small", (128, 27): "base", (192, 27): "large"}
_ROPE_BASE = 100


def read_dinov3(theirs: Weights, title: str, backbone: str | None) -> Trained | None:
    """None if these aren't the keys of one of DINOv3's ViTs or ConvNeXts."""
    is_vit = {"storage_tokens", "patch_embed.proj.weight"} <= theirs.keys()
    if not (is_vit or {"downsample_layers.0.0.weight", "norms.3.weight"} <= theirs.keys()):
        return None
    if not is_timm_model("vit_small_patch16_dinov3"):
        raise InputError(f"{title} is a DINOv3 checkpoint, which needs a newer timm. Run: pip install -U timm")
    name = backbone or (_vit_name(theirs, title) if is_vit else _convnext_name(theirs))
    if not name or not name.startswith("timm/") or ("dinov3" if is_vit else "convnext") not in name:
        example = setting("backbone", "timm/vit_base_patch16_dinov3" if is_vit else "timm/convnext_base")
        raise InputError(
            f"{title} is a DINOv3 checkpoint. Name the network of timm that has its sizes, as in {example}."
        )
    from timm.models import convnext, eva

    # DINOv3's features are the class token, where timm would average the patches.
    args: dict[str, Any] = {"global_pool": "token", "qkv_bias": "blocks.0.attn.qkv.bias" in theirs} if is_vit else {}
    _, channels, _, patch = theirs["patch_embed.proj.weight" if is_vit else "downsample_layers.0.0.weight"].shape
    args |= ({} if channels == 3 else {"channels": channels}) | (
        {"patch_size": patch} if is_vit and patch != 16 else {}
    )
    with torch.device("meta"):
        net = build_backbone(name, **args).net
    if is_vit:
        weights = eva.checkpoint_filter_fn(_as_timm_computes(theirs, title), net)
    else:  # `norms.3` is `norm` again
        weights = convnext.checkpoint_filter_fn({k: v for k, v in theirs.items() if not k.startswith("norms.")}, net)
    return Trained(name, None, args, weights)


def _vit_name(weights: Weights, title: str) -> str | None:
    size = _VITS.get((len(weights["patch_embed.proj.weight"]), "blocks.0.mlp.w1.weight" in weights))
    # Satellite images have other statistics. Of the large models, only theirs has a norm for local crops.
    is_satellite = "sat493m" in Path(title).name.lower() or (size == "large" and "local_cls_norm.weight" in weights)
    tag = "sat493m" if is_satellite and size in ("large", "7b") else "lvd1689m"
    return size and f"timm/vit_{size}_patch16_dinov3.{tag}"


def _convnext_name(weights: Weights) -> str | None:
    blocks = len({key.split(".")[2] for key in weights if key.startswith("stages.2.")})
    size = _CONVNEXTS.get((len(weights["downsample_layers.0.0.weight"]), blocks))
    return size and f"timm/convnext_{size}.dinov3_lvd1689m"


def _as_timm_computes(theirs: Weights, title: str) -> Weights:
    """Apply the masks of the attention's biases, and refuse what timm's conversion would drop without a word."""
    biases = {key: value * theirs.get(f"{key}_mask", 1) for key, value in theirs.items() if key.endswith("qkv.bias")}
    periods = theirs.get("rope_embed.periods", torch.ones(1)).float()
    usual = _ROPE_BASE ** (torch.arange(len(periods)) / len(periods))
    if not torch.allclose(periods, usual, rtol=0.01):  # they are saved in bfloat16
        raise InputError(f"{title} has other rotary periods than DINOv3's, which isn't supported. {FEATURES_FILE}")
    if any(bias.chunk(3)[1].any() for bias in biases.values()):
        raise InputError(f"{title} has a bias on its attention's keys, which timm's DINOv3 lacks. {FEATURES_FILE}")
    return theirs | biases
