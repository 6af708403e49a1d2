"""Plain vision transformers of other libraries and projects, as timm's `VisionTransformer`."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ssl_framework.backbones.renaming import with_gates_as_in
from ssl_framework.encoders.weights import Trained
from ssl_framework.types import Size

Weights = dict[str, Tensor]

HF_TYPES = ("vit", "vit_mae", "dinov2", "dinov2_with_registers")
_SIZES = {192: ("tiny", 12), 384: ("small", 12), 768: ("base", 12), 1024: ("large", 24), 1536: ("giant", 40)}
_HEAD_WIDTH, _TIMM_EPS = 64, 1e-6
_FROM_TRANSFORMERS = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.": r".attn.\1.",
    r"\.(intermediate\.dense|mlp\.weights_in)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}
_FROM_DINOV2 = {r"^blocks\.\d+\.(?=\d)": "blocks.", r"\.mlp\.w12\.": ".mlp.fc1.", r"\.mlp\.w3\.": ".mlp.fc2."}


def from_transformers(config: Mapping[str, Any], theirs: Weights, image_size: Size) -> Trained:
    """A model of one of the `HF_TYPES`. Its features are the class token after the last norm."""
    weights = _renamed(with_gates_as_in([".weights_in."], theirs), _FROM_TRANSFORMERS)
    for key in [key for key in weights if key.startswith("blocks.") and ".attn.q." in key]:
        parts = [key.replace(".q.", f".{role}.") for role in "qkv"]
        if all(part in weights for part in parts):
            weights[key.replace(".q.", ".qkv.")] = torch.cat([weights.pop(part) for part in parts])
    unused = ("pooler.", "classifier.", "decoder.", "mask_token")
    weights = with_timms_names({key: value for key, value in weights.items() if not key.startswith(unused)})
    is_gated, heads = config.get("use_swiglu_ffn", False), config.get("num_attention_heads", 12)
    name, args = _network(weights, config.get("num_hidden_layers", 12), heads, is_gated)
    if (eps := config.get("layer_norm_eps", _TIMM_EPS if "dinov2" in name else 1e-12)) != _TIMM_EPS:
        args["norm_eps"] = eps
    if "reg_token" not in weights:  # transformers antialiases only DINOv2 with registers
        args["resampling"] = "plain"
    return Trained(name, image_size, args, weights)


def recognise_vit(theirs: Weights) -> Trained | None:
    """One of the usual sizes of ViT or DINOv2, with the usual number of heads. Shapes can't reveal that number."""
    weights = with_timms_names(theirs)
    patches, positions = weights.get("patch_embed.proj.weight"), weights.get("pos_embed")
    if patches is None or positions is None or len(patches) not in _SIZES:
        return None
    depth = 1 + max((int(key.split(".")[1]) for key in weights if key.startswith("blocks.")), default=0)
    if depth != _SIZES[len(patches)][1]:
        return None
    is_gated = any(".mlp.w12." in key for key in theirs)
    name, args = _network(weights, depth, len(patches) // _HEAD_WIDTH, is_gated)
    return Trained(name, patches.shape[-1] * math.isqrt(positions.shape[1]), args, weights)


def with_timms_names(weights: Weights) -> Weights:
    """Convert what DINOv2's own code names or stores differently. Other weights come back unchanged."""
    if "cls_token" not in weights or "pos_embed" not in weights:
        return weights
    weights = _renamed(weights, _FROM_DINOV2)
    if "register_tokens" in weights:  # with registers, timm keeps no position for the class token
        weights["reg_token"], positions = weights.pop("register_tokens"), weights["pos_embed"]
        weights["cls_token"], weights["pos_embed"] = weights["cls_token"] + positions[:, :1], positions[:, 1:]
    return weights


def has_fixed_positions(weights: Weights) -> bool:
    """Whether the positions are the fixed sines and cosines of MoCo v3 and MAE: 0 and 1 at the first patch."""
    positions = weights.get("pos_embed")
    if positions is None or positions.ndim != 3 or positions.shape[1] < 2:
        return False
    return not positions[0, 0].any() and set(positions[0, 1].tolist()) == {0, 1}


def _network(weights: Weights, depth: int, heads: int, is_gated: bool) -> tuple[str, dict[str, Any]]:
    """The nearest timm model, and the arguments in which these weights differ from it."""
    width, channels, patch, _ = weights["patch_embed.proj.weight"].shape
    size, usual_depth = _SIZES.get(width, ("base", 12))
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    is_dinov2 = "blocks.0.ls1.gamma" in weights
    if is_gated or size == "giant" or (is_dinov2 and size == "tiny"):  # only timm's giant has the gated MLP
        size, usual_depth = ("giant", 40) if is_gated else ("base", 12)
    usual_width = next(each for each, (name, _) in _SIZES.items() if name == size)
    hidden = len(weights.get("blocks.0.mlp.fc1.weight", range(4 * width)))
    found_and_usual = {
        "patch_size": (patch, 14 if is_dinov2 else 16),
        "embed_dim": (width, usual_width),
        "depth": (depth, usual_depth),
        "num_heads": (heads, usual_width // _HEAD_WIDTH),
        "mlp_ratio": (4 if hidden == 4 * width else (hidden + 0.5) / width, None if is_gated else 4),  # timm truncates
        "qkv_bias": ("blocks.0.attn.qkv.bias" in weights, True),
        "reg_tokens": (registers, 4 if registers else 0),
        "channels": (channels, 3),
    }
    name = f"vit_{size}_patch14{'_reg4' * bool(registers)}_dinov2" if is_dinov2 else f"vit_{size}_patch16_224"
    return f"timm/{name}", {key: found for key, (found, usual) in found_and_usual.items() if found != usual}


def _renamed(weights: Weights, patterns: Mapping[str, str]) -> Weights:
    def rename(key: str) -> str:
        for pattern, replacement in patterns.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): value for key, value in weights.items()}
