"""Whole images and oblong sizes mean the same in training, in scoring and in exports."""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F

import ssl_framework as sf
from ssl_framework.augment import CROP_AND_FLIP, Pipeline
from ssl_framework.augment.spatial import ResizedCrop, Rotation, center_box
from ssl_framework.backbones import build_backbone
from ssl_framework.runs.recipes import recipes
from ssl_framework.types import Framing
from tests.encoders.test_preprocessing import readme
from tests.helpers import TEACHER, TINY, VARIANTS, fit, photos, tiny

WIDTHS = TINY["backbone_args"]


def network(size=24):
    torch.manual_seed(0)
    return build_backbone("small_cnn", size, **WIDTHS).eval()


@pytest.fixture
def strips():
    """Long photos whose class shows only at the left end."""
    for number, pixels in enumerate(photos(40, 110, 330)):
        pixels = pixels.clone()
        pixels[:, :, :80] = 255 * (number % 2)
        (path := Path("strips", str(number % 2), f"{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path)
    return "strips"


def stretched(paths, height, width):
    images = [np.array(Image.open(path).resize((width, height), Image.Resampling.BICUBIC)) for path in paths]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def test_the_whole_image_shows_what_the_crop_cuts_off(strips):
    cropped, whole = (sf.evaluate(network(), strips, whole_image=flag, checks=False) for flag in (False, True))
    assert cropped.headline["linear_top1"] < 0.75 < 0.95 < whole.headline["linear_top1"]


@pytest.mark.parametrize("shape", [(24, 24), (16, 40), (40, 16)])
def test_embed_stretches_the_whole_image(strips, shape):
    found = sf.embed(network(), strips, whole_image=True, image_size=shape)
    torch.testing.assert_close(torch.tensor(found.features), network()(stretched(found.paths, *shape)))


def test_arrays_are_framed_as_files_are(strips):
    for options in ({"whole_image": True}, {"image_size": (16, 32)}):
        files = sf.embed(network(), strips, **options)
        arrays = sf.embed(network(), np.stack([Image.open(path) for path in files.paths]), **options)
        np.testing.assert_allclose(arrays.features, files.features, atol=2e-3)


@given(*[st.integers(1, 500)] * 2, *[st.integers(8, 64)] * 2)
def test_a_crop_is_the_largest_central_box_with_the_views_proportions(height, width, tall, wide):
    top, left, h, w = center_box(height, width, min(tall, wide), Framing(1.0, oblong=(tall, wide)))
    assert (h == height and w <= width) or (w == width and h <= height)
    assert abs(h * wide - w * tall) <= max(tall, wide)
    assert (top, left) == ((height - h) // 2, (width - w) // 2)


@pytest.mark.parametrize("size", [(40, 100), (150, 400)])
def test_random_crops_are_stretched_as_the_whole_image_is(size):
    images, framing = photos(2, *size), Framing(whole=True, oblong=(24, 16))
    (view,) = Pipeline([CROP_AND_FLIP.edit({"crop_scale": (1, 1), "crop_ratio": (1, 1), "flip": 0})], 16, framing)(
        images
    )
    expected = F.interpolate(images / 255, (24, 16), mode="bicubic", antialias=True).clamp(0, 1)
    torch.testing.assert_close(view, expected, atol=0.01, rtol=0)
    boxes = ResizedCrop(16, (0.2, 0.5), (1, 1), framing=framing).generate_parameters((50, 3, *size))["boxes"]
    torch.testing.assert_close(boxes[:, 3] / boxes[:, 2], torch.full((50,), size[1] / size[0]), atol=0.15, rtol=0)


def test_a_rotation_keeps_an_oblong_images_proportions():
    images = photos(1, 16, 32) / 255
    turned = Rotation().transform(images, {"degrees": torch.tensor([90.0])})
    torch.testing.assert_close(turned[..., 8:24], images[..., 8:24].rot90(1, (2, 3)), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_method_takes_an_oblong_size_or_refuses_it(variant):
    side = tiny(variant).image_size
    options = {"image_size": [side * 3 // 2, side], "whole_image": True}
    if variant == "rotnet":
        with pytest.raises(sf.InputError, match="needs square images"):
            tiny(variant, **options)
        return
    fit(method := tiny(variant, **options), limit_train_batches=1, max_epochs=1)
    assert method.views(photos(2))[0].shape[2:] == (side * 3 // 2, side)


@pytest.mark.parametrize("framing", ["--whole_image true", "--crop_share 0.9"])
@pytest.mark.needs("onnx", "onnxscript", "onnxruntime")
def test_a_run_keeps_its_framing_through_to_onnx(cli, strips, framing):
    model = f"--model.backbone small_cnn --model.backbone_args '{WIDTHS}' --model.image_size [16,40] {framing}"
    cli(f"fit -c simclr/folder --data.source {strips} {model} --data.batch_size 8 --trainer.max_steps 1 --name a")
    encoder = sf.load_encoder("runs/a/version_0")
    assert (encoder.shape, encoder.framing.whole) == ((16, 40), "whole" in framing)
    sf.evaluate("runs/a/version_0", strips, out="scores", checks=False)
    found, folder = sf.predict("scores", strips), sf.export(classifier="scores", out="out", onnx=True).folder
    images = torch.stack(list(map(readme(folder)["preprocess"], found.paths)))
    assert torch.equal(images, stretched(found.paths, 16, 40)) == ("whole" in framing)
    session = pytest.importorskip("onnxruntime").InferenceSession(folder / "model.onnx")
    logits = session.run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(torch.tensor(logits).softmax(1).amax(1), found.confidences, atol=2e-3)


@pytest.mark.needs("onnx", "onnxscript", "onnxruntime")
def test_a_transformer_is_exported_at_an_oblong_size_and_resized_again():
    square = build_backbone("timm/test_vit", 32, patch_size=8, embed_dim=16, depth=1)
    folder = sf.export(square, "out", image_size=(16, 48), onnx=True).folder
    oblong, images = sf.load_encoder(folder), photos(2, 16, 48) / 255
    assert oblong.patch_shape() == (2, 6, 16)
    session = pytest.importorskip("onnxruntime").InferenceSession(folder / "model.onnx")
    features = session.run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(features, oblong(images).detach(), atol=1e-4)
    assert sf.load_encoder(folder, image_size=24).patch_shape() == (3, 3, 16)


def test_the_flag_takes_a_side_or_a_height_and_a_width(cli, refusal, strips):
    sf.export(network(), "net")
    assert "at 16 x 40 px" in cli(f"diagnose --encoder net --data {strips} --image_size 16 40 --whole_image true")
    assert "a height and a width" in refusal(f"embed --encoder net --data {strips} --image_size 8 8 8 --out f.npz")


def test_the_recipes_for_a_users_images_see_them_whole():
    own = [yaml.safe_load(path.read_text()) for name, path in recipes().items() if name.endswith("/folder")]
    assert {recipe["model"]["init_args"]["whole_image"] for recipe in own} == {True}


def test_a_teacher_sees_all_that_its_student_does():
    teachers = [
        sf.Distillation(TEACHER, teacher_args=args, whole_image=True, **TINY).teacher.encoder
        for args in (None, {"crop_share": 0.5})
    ]
    assert [teacher.framing.whole for teacher in teachers] == [True, False]
