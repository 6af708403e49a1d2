"""Files with the keys of DINO's, DINOv2's and DINOv3's own code, against those projects' arithmetic."""

import re

import pytest
import timm
import torch
from torch.nn import functional as F

import ssl_framework as sf
from ssl_framework.encoders.load import copy_encoder
from tests.helpers import assert_identical, photos
from tests.hub_models import assert_near, tiny_model

RAW = {"mean": [0], "std": [1]}
TO_META = {
    r"^(model\.)?layer\.": "blocks.",
    r"embeddings\.patch_embeddings": "patch_embed.proj",
    r"embeddings\.register": "storage",
    r"embeddings\.": "",
    r"attention\.o_proj": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
MLPS = {False: {"up_proj": "fc1", "down_proj": "fc2"}, True: {"gate_proj": "w1", "up_proj": "w2", "down_proj": "w3"}}


def renamed(model, patterns):
    state = model.state_dict()
    for pattern, replacement in patterns.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def dinov3(gated=False, depth=12):
    """transformers' network, and its weights as Meta saves them."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "num_hidden_layers": depth, "intermediate_size": 1536}
    mlp = {"use_gated_mlp": gated, "hidden_act": "silu" if gated else "gelu"}
    model = tiny_model("dinov3_vit", patch_size=16, num_register_tokens=4, **sizes, **mlp)
    state = renamed(model, TO_META | MLPS[gated])
    for block in (f"blocks.{n}" for n in range(depth)):
        parts = [state.pop(f"{block}.attention.{role}_proj.weight") for role in "qkv"]
        first, last = (state.pop(f"{block}.attention.{role}_proj.bias") for role in "qv")
        state[f"{block}.attn.qkv.weight"] = torch.cat(parts)
        state[f"{block}.attn.qkv.bias"] = torch.cat([first, torch.randn(384), last])
        state[f"{block}.attn.qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(384)
    return model, state | {"rope_embed.periods": (100 ** (torch.arange(16) / 16)).bfloat16()}


def test_dinov3_is_recognised_and_survives_an_export():
    (model, state), images = dinov3(), photos(2) / 255
    torch.save(state, "theirs.pth")
    encoder = sf.load_encoder("theirs.pth", image_size=32, **RAW)
    assert_near(encoder(images), model(images).pooler_output)
    sf.export_encoder(encoder, "export")
    assert_identical(sf.load_encoder("export")(images), encoder(images))


def test_a_gated_dinov3_teacher_by_name_and_what_timm_would_drop():
    (model, state), images = dinov3(gated=True, depth=1), photos(2) / 255

    def load(state):
        torch.save({"teacher": {f"backbone.{key}": value for key, value in state.items()}}, "theirs.pth")
        return sf.load_encoder("theirs.pth", 32, "timm/vit_small_plus_patch16_dinov3", depth=1, **RAW)

    assert_near(load(state)(images), model(images).pooler_output)
    with pytest.raises(sf.InputError, match="other rotary periods"):
        load(state | {"rope_embed.periods": state["rope_embed.periods"] ** 2})
    with pytest.raises(sf.InputError, match="bias on its attention's keys"):
        load({key: value for key, value in state.items() if "bias_mask" not in key})


def test_dinov3s_convnext():
    model = tiny_model("dinov3_convnext", hidden_sizes=[96, 192, 384, 768], depths=[3, 3, 9, 3])
    names = {r"^model\.": "", r"stages\.(\d)\.downsample_layers": r"downsample_layers.\1", r"\.layers\.": "."}
    state = renamed(model, names | {"depthwise_": "dw", "pointwise_": "pw", "layer_norm": "norm"})
    torch.save(state | {f"norms.3.{role}": state[f"norm.{role}"] for role in ("weight", "bias")}, "theirs.pth")
    images = photos(2) / 255
    assert_near(sf.load_encoder("theirs.pth", image_size=32, **RAW)(images), model(images).pooler_output)


def test_dinov2s_positions_are_resized_as_in_its_own_code_also_after_an_export():
    net = timm.create_model("vit_small_patch14_dinov2", img_size=98, depth=1)
    torch.save(net.state_dict() | {"mask_token": torch.zeros(1, 384)}, "theirs.pth")
    # It samples the 7 x 7 table as if for a grid of 3.1 x 3.1, without antialiasing.
    places = 2 * (torch.arange(3) + 0.5) / 3.1 - 1
    grid = torch.stack(torch.meshgrid(places, places, indexing="xy"), 2)[None]
    table = net.pos_embed[:, 1:].mT.unflatten(2, (7, 7))
    expected = F.grid_sample(table, grid, "bicubic", "border", align_corners=False).flatten(2).mT
    options = {"backbone": "timm/vit_small_patch14_dinov2", "depth": 1}
    sf.export_encoder(whole := sf.load_encoder("theirs.pth", 98, **options), "export")
    for encoder in (
        sf.load_encoder("theirs.pth", 42, **options),
        sf.load_encoder("export", 42),
        copy_encoder(whole, 42),
    ):
        torch.testing.assert_close(encoder.net.pos_embed, torch.cat([net.pos_embed[:, :1], expected], 1))
