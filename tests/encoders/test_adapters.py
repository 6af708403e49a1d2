"""PEFT's adapters, against the features of peft's own wrapped model."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import ssl_framework as sf
from tests.helpers import photos
from tests.hub_models import assert_near, tiny_model, with_visible_weights

peft = pytest.importorskip("peft")

IMAGES = photos(2) / 255
VALUES = r".*(\.value|v_proj)"
WEIGHTS = Path("adapter/adapter_model.safetensors")


def adapt(model, config):
    """Train an adapter, as it were, on the model in base/, and save it in adapter/."""
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        weight.data += 0.2 * torch.randn_like(weight) * weight.requires_grad
    adapted.peft_config["default"].base_model_name_or_path = "base"
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    return adapted.eval()


def features(source):
    return sf.load_encoder(source, mean=[0], std=[1])(IMAGES)


def lora(**settings):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": VALUES} | settings)


@pytest.mark.parametrize(
    ("kind", "settings", "config"),
    [
        ("dinov2", {}, lora(use_rslora=True, rank_pattern={"value": 3, "v_proj": 3}, bias="all")),
        ("dinov2", {"use_swiglu_ffn": True}, lora(target_modules="all-linear", use_dora=True)),
        ("deit", {}, lora(target_modules=["projection", "dense"], modules_to_save=["layernorm"])),
        ("swin", {}, peft.LoHaConfig(r=2, target_modules=VALUES)),
        ("clip", {}, lora()),
    ],
)
def test_an_adapter_is_applied_alone_and_beside_its_base(kind, settings, config):
    (model := tiny_model(kind, **settings)).save_pretrained("base")
    adapted = adapt(model, config)
    expected = getattr(adapted, "vision_model", adapted)(pixel_values=IMAGES).pooler_output
    assert not torch.allclose(features("base"), expected, atol=0.01)
    assert_near(features("adapter"), expected)
    assert_near(features(WEIGHTS), expected)
    shutil.move("base", "moved")
    with pytest.raises(sf.InputError, match=r"needs the base model base, .* Copy"):
        features("adapter")
    shutil.copytree("moved", "adapter", dirs_exist_ok=True)
    assert_near(features("adapter"), expected)


@pytest.mark.parametrize("base_has_head", [False, True])
def test_an_adapter_of_a_classifier_with_the_names_of_transformers_4(base_has_head):
    model = tiny_model("vit", "AutoModelForImageClassification")
    (model if base_has_head else model.vit).save_pretrained("base")
    expected = adapt(model, lora(modules_to_save=["classifier"])).vit(IMAGES).last_hidden_state[:, 0]
    assert_near(features("adapter"), expected)
    early = {"vit.layers.": "vit.encoder.layer.", "v_proj": "attention.value"}
    for new, old in early.items():
        save_file({key.replace(new, old): value.clone() for key, value in load_file(WEIGHTS).items()}, "renamed")
        Path("renamed").replace(WEIGHTS)
    assert_near(features("adapter"), expected)
    assert_near(sf.SimCLR(backbone="adapter", backbone_args={"mean": [0], "std": [1]}).eval()(IMAGES), expected)


def test_an_adapter_of_a_timm_model():
    model = with_visible_weights(timm.create_model("test_vit", num_classes=0, img_size=32))
    timm.models._hub.save_for_hf(model, "base", model_args={"img_size": 32}, safe_serialization=True)
    expected = adapt(model, lora(target_modules=["qkv"]))(IMAGES)
    assert_near(features("adapter"), expected)


def test_an_adapter_that_does_not_fit_is_refused():
    (model := tiny_model("dinov2")).save_pretrained("base")
    adapt(model, lora())
    settings = json.loads((file := Path("adapter/adapter_config.json")).read_text())
    file.write_text(json.dumps(settings | {"target_modules": r".*\.0\..*(value|v_proj)"}))
    with pytest.raises(sf.InputError, match="its tensors and its settings disagree"):
        features("adapter")
    tiny_model("dinov2", num_hidden_layers=1).save_pretrained("base")
    with pytest.raises(sf.InputError, match=r"has no layer for encoder\.layer\.1"):
        features("adapter")
