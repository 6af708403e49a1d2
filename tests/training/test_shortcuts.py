"""`start_scale`, `drop_patches`, and the work that a ViT skips in its last block."""

import pytest
import torch

from ssl_framework import InputError
from ssl_framework.backbones import build_backbone
from tests.helpers import VARIANTS, Hook, data, fit, photos, ready, tiny

NEED_EVERY_PATCH = {"amdim", "amdim-cnn", "colorization", "denoising", "inpainting", "mae", "ijepa", "cpc", "rotnet"}
NEED_EVERY_PATCH |= {"distill-patches"}


def seen_by(layer, method):
    """The shape of its first input in each of ten steps, and then in validation."""
    shapes = {}

    def note(module, inputs):
        shapes.setdefault((method.global_step, method.training), tuple(inputs[0].shape))

    watch = Hook(on_train_start=lambda *_: layer.register_forward_pre_hook(note))
    fit(method, watch, datamodule=data(80))
    return list(shapes.values())


def test_images_grow_to_their_full_size():
    method = tiny("simclr", start_scale=0.5)
    assert [shape[-1] for shape in seen_by(method.backbone.net, method)] == [8] * 5 + [12] * 3 + [16] * 3


def test_patches_come_back_and_a_target_sees_them_all():
    method, other = (tiny("moco-v3-vit", drop_patches=0.5) for _ in range(2))
    assert [shape[1] - 1 for shape in seen_by(method.backbone.net.blocks[0], method)] == [8] * 5 + [12] * 3 + [16] * 3
    assert {shape[1] - 1 for shape in seen_by(other.target.of(other.backbone).net.blocks[0], other)} == {16}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_method_saves_work_or_refuses(variant):
    if variant in NEED_EVERY_PATCH:
        with pytest.raises(InputError, match="needs every patch"):
            tiny(variant, start_scale=0.5)
        return
    options = {"views": {"local": {"size": 16}}} if variant in ("ibot", "dinov2") else {}
    method, sides = ready(variant, start_scale=0.5, **options), []
    first = next(part for part in method.backbone.modules() if isinstance(part, torch.nn.Conv2d))
    first.register_forward_pre_hook(lambda part, inputs: sides.append(inputs[0].shape[-1]) if part.training else None)
    fit(method, max_steps=1, limit_val_batches=0, datamodule=data(16))
    assert method.image_size // 2 in sides or variant in ("jigsaw", "linear")  # on small pieces, and a frozen network


def test_only_a_transformer_has_patches_to_drop():
    with pytest.raises(InputError, match="needs a plain timm ViT"):
        tiny("simclr", drop_patches=0.5)


@pytest.mark.parametrize(
    "args",
    [{}, {"init_values": 0.5, "reg_tokens": 2}, {"drop_path_rate": 0.5}, {"global_pool": "avg"}, {"fc_norm": True}],
)
def test_a_vit_in_training_gives_timms_features_and_gradients(args):
    backbone, found = build_backbone("timm/test_vit", 32, depth=2, **args).double().train(), []
    images, weights = photos(4).double() / 255, torch.randn(backbone.dim)
    for forward in (backbone, lambda x: backbone.net(backbone.normalize(x))):
        torch.manual_seed(0)
        features = forward(images)
        found.append([features, *torch.autograd.grad((features * weights).sum(), backbone.parameters())])
    torch.testing.assert_close(*found)
