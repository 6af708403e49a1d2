"""Hugging Face models, against transformers' own features: tiny ones saved here, and real ones from the hub."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import ssl_framework as sf
from ssl_framework import InputError, load_encoder
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.encoders.hub import model_folder
from ssl_framework.types import Framing
from tests.commands import command
from tests.helpers import assert_identical, fit, photos, require_hub, tiny

transformers = pytest.importorskip("transformers")

VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 32, "patch_size": 8}
MODELS = {
    "dinov2": ("dinov2", VIT),
    "gated": ("dinov2", VIT | {"use_swiglu_ffn": True}),
    "registers": ("dinov2_with_registers", VIT | {"num_register_tokens": 2}),
    "vit": ("vit", VIT | {"intermediate_size": 48}),
    "mae": ("vit_mae", VIT | {"intermediate_size": 48, "mask_ratio": 0.0}),
    "resnet": ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
}
PROCESSOR = {"size": {"shortest_edge": 40}, "do_center_crop": True, "crop_size": {"height": 32, "width": 32}}
PROCESSOR |= {"resample": 2, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
PROCESSOR |= {"image_processor_type": "BitImageProcessor"}


def saved(name):
    kind, settings = MODELS[name]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()
    for parameter in model.parameters():  # so that no scale is 1 and no bias 0
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(name)
    Path(name, "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return model


@torch.no_grad()
def theirs(model, pixels):
    output = model(pixel_values=pixels)
    return output.last_hidden_state[:, 0] if output.last_hidden_state.ndim == 3 else output.pooler_output.flatten(1)


def normalised(images):
    mean, std = (torch.tensor(PROCESSOR[f"image_{name}"])[:, None, None] for name in ("mean", "std"))
    return (images - mean) / std


@pytest.mark.parametrize("name", MODELS)
def test_a_local_folder_gives_transformers_features_and_survives_an_export(name):
    model, images = saved(name), photos(2) / 255
    encoder = load_encoder(name)
    assert isinstance(encoder.net, timm.models.VisionTransformer) == (name != "resnet")
    assert encoder.framing == Framing(0.8, "bilinear")
    torch.testing.assert_close(encoder(images), theirs(model, normalised(images)), atol=1e-4, rtol=0)
    sf.export_encoder(encoder, "export", program=False)
    assert_identical(load_encoder("export")(images), encoder(images))
    assert load_encoder("export").framing == encoder.framing


@pytest.mark.parametrize("name", ["dinov2", "registers"])
def test_patches_at_another_size_are_transformers(name):
    model, images = saved(name), photos(2, 24, 24) / 255
    tokens = load_encoder(name, image_size=24).forward_tokens(images)
    assert tokens.grid == (3, 3)
    torch.testing.assert_close(tokens.patches, model(normalised(images)).last_hidden_state[:, -9:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["dinov2", "resnet"])
def test_a_run_from_a_model_opens_without_it_and_keeps_its_framing(name):
    saved(name)
    method, images = tiny("simclr", init_from=name, image_size=32), photos(2) / 255
    fit(method, LastCheckpoint(), max_steps=1)
    Path(name).rename("gone")
    for encoder in (load_encoder("last.ckpt"), sf.SimCLR.load_from_checkpoint("last.ckpt").eval().backbone):
        assert encoder.framing == Framing(0.8, "bilinear")
        assert_identical(encoder(images), method.eval()(images))


def test_local_folders_serve_as_student_and_teacher_and_the_run_outlives_the_students(cli, small_folder):
    saved("resnet"), saved("dinov2")
    models = "--model.backbone resnet --model.teacher dinov2 --model.teacher_size 32 --model.image_size 32"
    assert "Starting from" in cli(f"fit --data.source {small_folder} {models} --trainer.max_epochs 1")
    Path("resnet").rename("gone")
    printed = cli("validate --ckpt_path runs/distill/version_0")
    assert "Online probe" in printed
    assert "Please add" not in printed


def test_a_command_takes_a_crop_share_and_statistics(cli):
    model, photo = saved("vit"), Image.fromarray(photos(1, 200, 200)[0].permute(1, 2, 0).numpy())
    Path("photos").mkdir()
    photo.save("photos/a.png")
    options = {"": (20, 180), "--crop_share 1 --backbone_args '{mean: [0], std: [1]}'": (0, 200)}
    for flags, (start, end) in options.items():
        cli(f"embed --encoder vit --data photos --out f.npz {flags}")
        cut = photo.crop((start, start, end, end)).resize((32, 32), Image.Resampling.BILINEAR)
        pixels = torch.tensor(np.array(cut)).permute(2, 0, 1)[None] / 255
        expected = theirs(model, pixels if flags else normalised(pixels))
        torch.testing.assert_close(torch.tensor(np.load("f.npz")["features"]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["dinov2", "resnet"])
def test_a_missing_weight_is_an_error(name):
    saved(name)
    weights = load_file(file := Path(name, "model.safetensors"))
    del weights[next(key for key in weights if "layer" in key and key.endswith("weight"))]
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"lack|missing"):
        load_encoder(name)


def test_a_bare_name_gets_the_right_spelling(refusal, small_folder):
    assert "write hf/facebook/dinov2-small" in refusal(
        f"evaluate --encoder facebook/dinov2-small --data {small_folder}"
    )


@pytest.mark.slow
def test_without_a_network_one_line_says_how_to_give_a_folder(small_folder):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        offline = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": "hub", "NO_PROXY": "*"}
        result = command(f"fit -c distill/folder --data.source {small_folder}", fresh=True, **offline)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "can't be reached" in line
    assert "local_dir='FOLDER'" in line


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_a_published_model_gives_transformers_features(name):
    require_hub(name)
    folder = model_folder(f"hf/{name}")
    encoder, images = load_encoder(f"hf/{name}"), photos(2, 224, 224) / 255
    own = json.loads((folder / "preprocessor_config.json").read_text())
    mean, std = (torch.tensor(own[f"image_{part}"])[:, None, None] for part in ("mean", "std"))
    expected = theirs(transformers.AutoModel.from_pretrained(folder).eval(), (images - mean) / std)
    with torch.no_grad():
        torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=0)
    assert encoder.framing[:3] == ((1.0, "bilinear", True) if name.startswith("google") else (0.875, "bicubic", False))
