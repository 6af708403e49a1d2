"""Jigsaw, colourisation, denoising and inpainting, against loops over Python's float64."""

from math import dist, exp, log
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kornia.color import rgb_to_lab

from ssl_framework import Batch, InputError
from ssl_framework.augment.jigsaw import distant_permutations
from ssl_framework.backbones.color_spaces import color_bins
from ssl_framework.callbacks import HealthMonitor, Pictures
from ssl_framework.loggers import FolderLogger
from ssl_framework.losses import colorization_loss
from tests.helpers import fit, photos, tiny
from tests.losses import reference


def run(method, views=None):
    """The views, the backbone's last input, the head's output and the method's."""
    views, seen = views or method.views(photos(6)), {}
    method.backbone.normalize = lambda x, own=method.backbone.normalize: seen.setdefault("in", []).append(x) or own(x)
    head = getattr(method, "decoder", None) or method.head
    head.register_forward_hook(lambda *call: seen.update(out=call[2]))
    output = method.objective(Batch(None, torch.zeros(6), torch.arange(6), views=views))
    return views, seen["in"], seen["out"], output


@pytest.mark.parametrize(("count", "least"), [(9, 8), (100, 6), (2000, 4)])
def test_the_permutations_are_far_apart(count, least):
    orders = distant_permutations(count)
    assert torch.equal(orders.sort(1).values, torch.arange(9).expand(count, -1))
    assert ((orders[:, None] != orders).sum(2) + 9 * torch.eye(count)).min() >= least


def test_jigsaws_answer_is_the_order_in_which_the_encoder_saw_the_cells():
    method = tiny("jigsaw", normalize_pieces=False)
    cells = (torch.arange(9.0) / 10).view(3, 3).repeat_interleave(11, 0).repeat_interleave(11, 1).expand(6, 3, -1, -1)
    _, (_, pieces), logits, output = run(method, [photos(6, 28, 28) / 255, cells])
    answers = [method.orders.tolist().index(row) for row in (10 * pieces[:, 0, 0, 0]).round().view(6, 9).tolist()]
    assert len(set(answers)) > 1
    assert output.loss.item() == pytest.approx(fmean(map(reference.cross_entropy, logits.tolist(), answers)), rel=1e-5)
    assert method.backbone.net[0][1].num_batches_tracked == 1  # of the whole images alone


def test_a_normalised_piece_has_lost_its_brightness_and_colour():
    method = tiny("jigsaw")
    pieces = run(method)[1][1]
    torch.testing.assert_close(pieces.mean((2, 3)), method.backbone.mean.view(1, 3).expand(54, 3), atol=1e-4, rtol=0)


def colorization(logits, colors, bins, rebalancing):
    targets = []
    for color in colors:
        near = sorted(range(len(bins)), key=lambda k, color=color: dist(color, bins[k]))[:5]
        kernel = [exp(-(dist(color, bins[k]) ** 2) / 50) for k in near]
        targets.append({k: value / sum(kernel) for k, value in zip(near, kernel, strict=True)})
    priors = [fmean(target.get(next(iter(own)), 0) for target in targets) for own in targets]
    weights = [1 / (rebalancing * prior + (1 - rebalancing) / len(bins)) for prior in priors]
    shares = map(reference.softmax, logits)
    return fmean([-sum(t * log(p[k]) for k, t in own.items()) for own, p in zip(targets, shares, strict=True)], weights)


@given(st.integers(1, 9), st.sampled_from([0, 0.5, 1]), st.integers(0, 1000))
def test_the_colourisation_loss_follows_its_formula(pixels, rebalancing, seed):
    torch.manual_seed(seed)
    arguments = torch.randn(pixels, len(color_bins())), 12 * torch.randn(pixels, 2), color_bins()
    expected = colorization(*(x.tolist() for x in arguments), rebalancing)
    assert colorization_loss(*arguments, rebalancing).item() == pytest.approx(expected, rel=1e-4)


def test_colourisation_sees_the_lightness_alone_and_has_a_bin_near_every_colour():
    (view,), (seen,), logits, output = run(tiny("colorization"))
    lab = rgb_to_lab(view)
    torch.testing.assert_close(seen, (lab[:, :1] / 100).expand(-1, 3, -1, -1), atol=1e-3, rtol=0)
    colors = lab[:, 1:].unflatten(3, (4, 4)).unflatten(2, (4, 4)).mean((3, 5))
    rows = (x.permute(0, 2, 3, 1).reshape(96, -1).tolist() for x in (logits, colors))
    assert output.loss.item() == pytest.approx(colorization(*rows, color_bins().tolist(), 0.5), rel=2e-3)
    anywhere = rgb_to_lab(torch.rand(5000, 3, 1, 1))[:, 1:, 0, 0]
    assert torch.cdist(anywhere, color_bins(), p=float("inf")).amin(1).max() <= 5.01


@pytest.mark.parametrize(("noise", "drop_share"), [(0.2, 0), (0, 0.3)])
def test_denoising_restores_the_clean_image(noise, drop_share):
    method = tiny("denoising", noise=noise, drop_share=drop_share)
    (view,), (seen, _), restored, output = run(method)
    assert (seen == 0)[view > 0].float().mean() == pytest.approx(drop_share, abs=0.03)
    assert (seen - view)[seen != 0].std() == pytest.approx(noise, abs=0.01)
    pairs = zip(restored.flatten().tolist(), method.backbone.normalize(view).flatten().tolist(), strict=True)
    assert output.loss.item() == pytest.approx(fmean((a - b) ** 2 for a, b in pairs), rel=1e-5)


def test_inpainting_is_scored_on_the_holes_alone():
    method = tiny("inpainting")
    (view,), (seen, _), painted, output = run(method)
    holes = (seen == method.backbone.mean).all(1, keepdim=True).expand_as(view)
    assert holes.float().mean((1, 2, 3)).tolist() == [0.25] * 6
    assert torch.equal(seen[~holes], view[~holes])
    pairs = zip(painted[holes].tolist(), method.backbone.normalize(view)[holes].tolist(), strict=True)
    assert output.loss.item() == pytest.approx(fmean((a - b) ** 2 for a, b in pairs), rel=1e-5)


@pytest.mark.parametrize("backbone", ["resnet18", "timm/test_vit", "timm/test_convnext"])
def test_every_parameter_of_other_backbones_gets_a_gradient(backbone):
    method = tiny("inpainting", backbone=backbone, backbone_args={}, image_size=64)
    run(method)[3].loss.backward()
    assert [name for name, parameter in method.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("variant", ["colorization", "denoising", "inpainting"])
def test_the_decoder_fits_a_view_at_whose_size_the_last_feature_map_is_another(variant):
    method = tiny(variant, backbone="torchvision/resnet18", backbone_args={}, image_size=64, views={"size": 32})
    assert method.backbone.patch_shape(32)[2] != method.backbone.patch_shape()[2]
    assert run(method)[3].loss.isfinite()
    assert method.own_pictures(torch.rand(2, 3, 64, 64)) == {}


@pytest.mark.parametrize("variant", ["jigsaw", "pirl", "infomin"])
def test_a_vit_need_only_take_a_puzzles_pieces(variant):
    vit = {"backbone": "timm/test_vit", "backbone_args": {}}
    assert tiny(variant, image_size=224, **vit).views[-1].size == 255
    with pytest.raises(InputError, match="can't take 18 px"):
        tiny(variant, image_size=64, **vit)


@pytest.mark.parametrize(
    ("variant", "name", "value"),
    [("inpainting", "mask_share", 0), ("inpainting", "mask_share", 25), ("denoising", "noise", 25)],
)
def test_a_share_out_of_range_is_refused_as_one_number(variant, name, value):
    with pytest.raises(InputError, match=f"{name} must be a (positive )?number"):
        tiny(variant, **{name: value})


@pytest.mark.parametrize("variant", ["colorization", "denoising", "inpainting", "bigbigan"])
def test_what_the_decoder_makes_is_drawn(variant, tmp_path, plots):
    fit(tiny(variant), Pictures(), logger=FolderLogger(tmp_path, variant))
    assert list(tmp_path.rglob("reconstructions.png"))


def test_colourising_grey_images_gets_a_warning():
    with pytest.warns(UserWarning, match="no colour to predict"):
        fit(tiny("colorization"), HealthMonitor())


def test_signs_of_collapse_wait_for_batch_norms_statistics_or_the_end(monkeypatch):
    monkeypatch.setattr("ssl_framework.callbacks.monitors._SETTLING_STEPS", 16)
    for epochs, expected in ((3, [12]), (5, [16, 20])):
        method, steps = tiny("denoising"), []
        method.collapse_sign = lambda _, method=method, steps=steps: steps.append(method.global_step)
        fit(method, HealthMonitor(), max_epochs=epochs)
        assert steps == expected
