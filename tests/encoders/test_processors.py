"""A photo's features, against those that transformers and timm give with the model's own preprocessing."""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import ssl_framework as sf
from ssl_framework.encoders import processors
from tests.helpers import photos
from tests.hub_models import assert_near, tiny_model, transformers

SQUARE = {"height": 32, "width": 32}
CROP = {"size": {"shortest_edge": 40}, "crop_size": SQUARE}
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
LARGER = {"size": {"height": 64, "width": 64}, "resample": 3, **STATISTICS}
PROCESSORS = {
    "bgr": ("mobilevit", "MobileViT", {"size": {"shortest_edge": 80}, "crop_size": {"height": 64, "width": 64}}),
    "normalised twice": ("efficientnet", "EfficientNet", LARGER),
    "offset": ("efficientnet", "EfficientNet", LARGER | {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    "not rescaled": (
        "vit",
        "ViT",
        {"size": SQUARE, "do_rescale": False, "image_mean": [120] * 3, "image_std": [60] * 3},
    ),
    "the class's statistics": ("dinov2", "Bit", CROP),
    "the class's crop": ("convnext", "ConvNext", {"size": {"shortest_edge": 56}}),
    "a crop of a squashed image": ("deit", "DeiT", {"size": {"height": 40, "width": 40}, "crop_size": SQUARE}),
    "two towers": ("clip", "CLIP", CROP),
    "patches": ("siglip2", "Siglip2", {"max_num_patches": 20, "patch_size": 8}),
    "a class token beside the map": ("cvt", "ConvNext", {"size": {"shortest_edge": 56}}),
}


@pytest.fixture
def photo():
    Path("photos").mkdir()
    (image := Image.fromarray(photos(1, 160, 160)[0].permute(1, 2, 0).numpy())).save("photos/a.png")
    return image


def write(name, content):
    Path("model").mkdir(exist_ok=True)
    Path("model", name).write_text(json.dumps(content))


def expected(model, inputs):
    if model.config.model_type == "siglip2":
        return model.vision_model(
            *(inputs[name] for name in ("pixel_values", "pixel_attention_mask", "spatial_shapes"))
        )[1]
    output = getattr(model, "vision_model", model)(**inputs)
    if model.config.model_type == "vit":
        return output.last_hidden_state[:, 0]
    return output.cls_token_value if model.config.model_type == "cvt" else output.pooler_output


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_photo_has_the_features_that_the_models_processor_gives(name, photo):
    kind, family, settings = PROCESSORS[name]
    model, processor = tiny_model(kind), getattr(transformers, f"{family}ImageProcessor")(**settings)
    if kind == "efficientnet":  # with new batch norms, its features hardly depend on the image
        torch.optim.swa_utils.update_bn([processor(photos(8, 64, 64), return_tensors="pt")["pixel_values"]], model)
    model.save_pretrained("model")
    write("preprocessor_config.json", settings | {"image_processor_type": f"{family}ImageProcessor"})
    inputs = processor(images=photo, return_tensors="pt")
    found, wanted = sf.embed("model", "photos").features, expected(model, inputs)
    assert_near(found, wanted, 0.02)  # we crop before we resize, which changes the outermost pixels
    if inputs["pixel_values"].ndim == 4:  # and without that difference
        side = inputs["pixel_values"].shape[-1]
        small = photos(1, side, side)
        inputs = processor(images=small, do_resize=False, return_tensors="pt")
        assert_near(sf.load_encoder("model")(small / 255), expected(model, inputs))


@pytest.mark.parametrize("size", [SQUARE, {"height": 32, "width": 48}])
def test_a_processor_that_stretches_an_oblong_photo_is_followed(size):
    model, processor = tiny_model("vit"), transformers.ViTImageProcessor(size=size)
    for part in (model, processor):
        part.save_pretrained("model")
    photo = Image.fromarray(photos(1, 120, 300)[0].permute(1, 2, 0).numpy())
    with torch.no_grad():
        wanted = model(**processor(images=photo, return_tensors="pt"), interpolate_pos_encoding=True).last_hidden_state
    assert_near(sf.embed("model", photo).features, wanted[:, 0], 0.01)


def test_transformers_5_saves_the_image_processor_inside_the_whole_processor():
    tiny_model("clip").save_pretrained("model")
    inner = transformers.CLIPImageProcessor(**CROP, **STATISTICS).to_dict()
    write("processor_config.json", {"processor_class": "CLIPProcessor", "image_processor": inner})
    encoder = sf.load_encoder("model")
    assert (encoder.image_size, encoder.framing.crop_share) == (32, 0.8)
    assert encoder.std.flatten().tolist() == pytest.approx(STATISTICS["image_std"])


@pytest.mark.parametrize(
    ("kind", "settings", "resizing"),
    [
        ("vit", {"size": 32}, ((32, 32), 1, "bilinear", True)),
        ("vit_mae", {"size": SQUARE, "resample": 3}, ((32, 32), 1, "bicubic", True)),
        ("dinov2", {"size": {"shortest_edge": 256}, "crop_size": 224}, ((224, 224), 0.875, "bicubic", False)),
        ("dinov2_with_registers", CROP | {"resample": 2}, ((32, 32), 0.8, "bilinear", False)),
    ],
)
def test_vit_and_dinov2_are_read_alike_without_transformers(kind, settings, resizing, monkeypatch):
    seen, decide = [], processors.size_and_framing
    monkeypatch.setattr(processors, "size_and_framing", lambda *args: seen.append(args[:4]) or decide(*args))
    with patch.object(processors, "_without_transformers", return_value=None):
        measured = processors.processing_of(settings | STATISTICS, {"model_type": kind}, "it")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert processors.processing_of(settings | STATISTICS, {"model_type": kind}, "it") == measured
    assert seen == [resizing] * 2
    with pytest.raises(sf.InputError, match="pip install transformers"):
        processors.processing_of(settings | STATISTICS | {"do_rescale": False}, {"model_type": kind}, "it")


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        ({"size": SQUARE, "resample": 0}, "resizes with nearest interpolation"),
        ({"do_resize": False}, "resized to 32 px"),
        (CROP | {"image_processor_type": "BitImageProcessor", "do_center_crop": False}, "keeps all of an oblong image"),
    ],
)
def test_resizing_that_we_do_otherwise_is_pointed_out(settings, note, capsys):
    processors.processing_of(settings, {"model_type": "vit", "image_size": 32}, "it")
    assert note in capsys.readouterr().err


def test_what_is_not_supported_is_refused_as_such():
    tiny_model("videomae", num_frames=2).save_pretrained("model")
    with pytest.raises(sf.InputError, match="videomae model, which isn't supported") as refusal:
        sf.load_encoder("model")
    assert "backbone_args" not in str(refusal.value)
    write("preprocessor_config.json", {"image_processor_type": "TheirOwnProcessor"})
    with pytest.raises(sf.InputError, match="Can't follow the image processor"):
        sf.load_encoder("model")
    Path("model/preprocessor_config.json").unlink()
    write("config.json", {"model_type": "from_the_future"})
    with pytest.raises(sf.InputError, match="install -U transformers"):
        sf.load_encoder("model")


@pytest.mark.parametrize(
    ("name", "model_args", "prefix"),
    [("test_resnet", None, "timm_model."), ("test_vit", {"img_size": 160, "num_classes": 5, "depth": 1}, "")],
)
def test_a_timm_folder_has_the_features_of_timms_transform(name, model_args, prefix, photo):
    model = timm.create_model(name, **model_args or {}).eval()
    own = model.pretrained_cfg | {"crop_pct": 0.8, "mean": [0.4, 0.5, 0.6]}
    write("config.json", {"architecture": name, "model_args": model_args, "pretrained_cfg": own})
    save_file({prefix + key: value for key, value in model.state_dict().items()}, "model/model.safetensors")
    (photo := photo.resize((200, 200))).save("photos/a.png")
    pixels = timm.data.create_transform(**timm.data.resolve_data_config(own))(photo)[None]
    with torch.no_grad():
        assert_near(sf.embed("model", "photos").features, model.forward_head(model.forward_features(pixels), True))
