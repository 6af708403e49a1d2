"""The metrics and the heads of the tasks, against independent references."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn import linear_model, metrics
from torch import nn
from torchmetrics.functional.classification import multiclass_jaccard_index

from ssl_framework.backbones.patch_maps import PatchMaps
from ssl_framework.evaluation.anomaly_metrics import aupro, auroc, pixel_counts, regions_of
from ssl_framework.evaluation.folds import Folds, Rows
from ssl_framework.evaluation.heads.base import conformal_bound
from ssl_framework.evaluation.heads.regressor import fit_regressor
from ssl_framework.evaluation.heads.segmenter import guided_filter, likeliest, resized_mask
from ssl_framework.evaluation.left_out import LeftOutRidge
from ssl_framework.evaluation.tasks import task_named
from ssl_framework.evaluation.tasks.segment import _windows, overlaps

SEEDS = st.integers(0, 10_000)


def all_tested(count):
    return Folds.as_split(Rows.plain(torch.zeros(count, dtype=torch.long), count))


def score(task, predicted, targets):
    return task_named(task).score(predicted, targets, all_tested(len(targets)), 0)


@given(SEEDS)
def test_r_squared_and_the_absolute_error_are_scikit_learns(seed):
    truth, noise = torch.from_numpy(np.random.default_rng(seed).lognormal(size=(2, 30)))
    found = score("regress", torch.stack([guess := truth * noise, guess - 1, guess + 1], 1), truth)
    assert found.value == pytest.approx(metrics.r2_score(truth, guess))
    assert found.more["mean_absolute_error"] == pytest.approx(metrics.mean_absolute_error(truth, guess))
    assert found.more["coverage"] == pytest.approx(np.mean((truth - guess).abs().numpy() <= 1))
    assert found.interval[0] < found.value < found.interval[1]


def test_the_interval_of_r_squared_covers_the_true_one():
    truth, noise = torch.randn(2, 100, 80).double()
    found = [
        score("regress", (y + e / 2)[:, None].expand(-1, 3), y).interval for y, e in zip(truth, noise, strict=True)
    ]
    assert 88 <= sum(low <= 0.75 <= high for low, high in found) <= 99


@given(SEEDS)
def test_mean_iou_is_that_of_one_pooled_confusion_matrix(seed):
    draws = np.random.default_rng(seed)
    truths = [torch.from_numpy(draws.choice([0, 1, 2, 255], (side, 9)).astype("uint8")) for side in (4, 30, 11)]
    guesses = [each.clamp(max=2).where(torch.rand(each.shape) < n / 2, 0) for n, each in enumerate(truths)]
    found = score(
        "segment", torch.stack([overlaps(*pair, 3) for pair in zip(guesses, truths, strict=True)]), torch.zeros(3)
    )
    pooled = [torch.cat([each.flatten() for each in side]).long() for side in (guesses, truths)]
    expected = multiclass_jaccard_index(*pooled, 3, "none", ignore_index=255)
    assert found.more["class_iou"] == pytest.approx(expected.tolist(), abs=1e-6)
    assert found.value == pytest.approx(expected.mean().item(), abs=1e-6)


def test_a_class_that_no_true_mask_has_stays_out_of_the_mean():
    mask = torch.tensor([[0, 0, 0, 2]], dtype=torch.uint8)
    found = score("segment", overlaps(mask, mask, 5)[None], torch.zeros(1))
    assert (found.value, found.baseline) == (1, 0.75 / 2)
    assert [math.isnan(each) for each in found.more["class_iou"]] == [False, True, False, True, True]


def test_resizing_a_mask_does_not_shift_it():
    mask = torch.zeros(30, 30, dtype=torch.uint8)
    mask[10:20, 10:20] = 1
    for each in (resized_mask(mask, (10, 10)), likeliest(torch.stack([1 - mask, mask]).float(), (77, 41))):
        assert each.any()
        assert torch.equal(each, each.flip(0, 1))


def test_the_guided_filter_moves_a_blurred_edge_onto_the_images():
    grey = (torch.arange(96) >= 45).float().expand(1, 1, 16, 96)
    coarse = ((torch.arange(12) * 8 + 3.5 - 48) / 16).sigmoid().expand(1, 1, 2, 12)
    steps = guided_filter(coarse, grey)[0, 0, 8].diff()
    assert steps.argmax() == 44
    assert steps.max() > 3 * nn.functional.interpolate(coarse, (16, 96), mode="bilinear")[0, 0, 8].diff().max()


@given(st.integers(1, 500), st.integers(1, 100))
def test_windows_cover_a_side(side, tile):
    reached = 0
    for start, end, first in _windows(side, tile):
        assert 0 <= start <= first <= reached < end == start + min(side, tile)
        reached = end
    assert reached == side


@given(st.integers(1, 3))
def test_stitched_tiles_give_the_map_of_the_whole_image(tiles):
    encoder, images = nn.Sequential(nn.Conv2d(3, 2, 4, 4)), torch.rand(2, 3, 28 * tiles + 4, 56 * tiles + 8)
    assert torch.allclose(PatchMaps(encoder, (32, 64), [0], tiles)(images), encoder(images), atol=1e-6)


@given(SEEDS)
def test_image_auroc_is_scikit_learns_with_ties(seed):
    draws = np.random.default_rng(seed)
    truth = torch.from_numpy(draws.permutation(np.arange(24) % 3 == 0)).double()
    scores = torch.from_numpy(draws.integers(0, 4, 24) + truth.numpy()).float() / 2
    found = score("anomaly", torch.cat([scores[:, None], torch.zeros(24, 3)], 1), truth)
    assert found.value == pytest.approx(metrics.roc_auc_score(truth, scores))
    assert found.more["false_alarms"] == pytest.approx((scores[truth == 0] > 1).double().mean().item())
    assert found.interval[0] < found.value <= found.interval[1]


@given(SEEDS)
def test_pixel_auroc_and_aupro_match_a_sweep_of_every_threshold(seed):
    draws = np.random.default_rng(seed)
    truth = ndimage.uniform_filter(draws.random((24, 31)), 3) > 0.6
    truth[0, 0] = True
    heat = (0.5 + 0.3 * draws.random(truth.shape) + 0.15 * truth).astype("float32")
    regions, count = ndimage.label(truth, np.ones((3, 3)))
    assert metrics.adjusted_rand_score(regions[truth], regions_of(torch.from_numpy(truth))) == 1

    sound, defective, shares = pixel_counts(*map(torch.from_numpy, (heat, truth, ~truth))).double()
    assert auroc(sound, defective).item() == pytest.approx(metrics.roc_auc_score(truth.ravel(), heat.ravel()), abs=2e-3)
    thresholds = np.sort(heat[~truth])[::-1][: round(0.3 * (~truth).sum())]
    recalls = [(heat[regions == n][:, None] > thresholds).mean() for n in range(1, count + 1)]
    assert aupro(sound, shares) == pytest.approx(np.mean(recalls), abs=0.01)


@pytest.mark.parametrize("groups", [6, 16, 100])
def test_new_groups_exceed_a_conformal_bound_at_about_its_rate(groups):
    scores = torch.randn(400, groups + 50, 1).mul(0.3).exp() + 0.05 * torch.randn(400, groups + 50, 3)
    owners = torch.arange(groups).repeat_interleave(3)
    rates = [(each[groups:] > conformal_bound(each[:groups].flatten(), owners, 0.05)).float().mean() for each in scores]
    assert 0.03 < torch.stack(rates).mean() < (0.065 if groups > 6 else 0.1)


@pytest.mark.parametrize("width", [1, 4, 40])
def test_left_out_residuals_are_those_of_refitting_without_each_group(width):
    x, y, groups = torch.randn(24, width).double(), torch.randn(24, 1).double(), torch.arange(24) % 7
    found = LeftOutRidge(x - x.mean(0), torch.ones_like(y), groups).residuals(y - y.mean(), 0.1)
    for own in (groups == group for group in range(7)):
        refitted = linear_model.Ridge(0.1 * 24).fit(x[~own].numpy(), y[~own, 0].numpy())
        assert found[own, 0].numpy() == pytest.approx(y[own, 0].numpy() - refitted.predict(x[own].numpy()))


@pytest.mark.parametrize(("link", "kind"), [(torch.exp, "logarithm"), (lambda z: 3 * z - 1, "regression")])
def test_a_regression_fits_skewed_and_plain_amounts_and_its_intervals_cover(link, kind):
    x = torch.randn(4400, 8)
    amounts = 1e5 * link(x[:, :3].sum(1) / 2 + 0.2 * torch.randn(len(x))).double()
    head = fit_regressor(x[:400], amounts[:400], torch.arange(400))
    values, low, high = head(x[400:]).T
    assert head.kind.endswith(kind)
    assert metrics.r2_score(amounts[400:], values) > 0.88
    assert ((low <= amounts[400:]) & (amounts[400:] <= high)).double().mean() == pytest.approx(0.9, abs=0.04)


def test_repeated_shots_do_not_narrow_a_regressions_intervals():
    objects = torch.randn(1060, 100)
    amounts = (objects[:, 0] + torch.randn(1060)).double()
    head = fit_regressor(objects[:60].repeat(5, 1), amounts[:60].repeat(5), torch.arange(60).repeat(5))
    _, low, high = head(objects[60:]).T
    assert ((low <= amounts[60:]) & (amounts[60:] <= high)).double().mean() > 0.8


def test_a_feature_that_is_nearly_silent_in_training_does_not_wreck_a_regression():
    values = torch.randn(260, 10, dtype=torch.float64)
    amounts = values[:, :5].sum(1) + 0.3 * torch.randn(260)
    values[:60, 5:8] *= 1e-4
    errors = fit_regressor(values[:60], amounts[:60], torch.arange(60))(values[60:])[:, 0] - amounts[60:]
    assert errors.square().mean() < 0.1 * amounts.var()
