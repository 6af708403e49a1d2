from dataclasses import replace
from functools import reduce
from statistics import fmean

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.preprocessing import StandardScaler

from ssl_framework.evaluation import Features
from ssl_framework.evaluation.comparison import Choice, _tuned, probe_hits, tuned_ridge
from ssl_framework.evaluation.folds import Rows, folds
from ssl_framework.evaluation.imbalance import probe_weights
from ssl_framework.evaluation.intervals import accuracy
from ssl_framework.evaluation.judge import Judge
from ssl_framework.evaluation.ranking import ranked
from ssl_framework.evaluation.tasks import DEFAULT
from tests.helpers import pixel_features


@pytest.mark.parametrize("count", [60, 400], ids=["fewer images than features", "more"])
def test_the_probe_is_scikit_learns_ridge_with_its_leave_one_out_penalty(count):
    train, labels, test, _ = pixel_features(count, 200)
    scaler, penalties = StandardScaler().fit(train.astype(float)), count * 10 ** (np.arange(-8, 6) / 2)
    theirs = RidgeCV(penalties).fit(scaler.transform(train), np.eye(10)[labels]).predict(scaler.transform(test))
    ours = tuned_ridge(Features(torch.tensor(train), torch.tensor(labels)), torch.tensor(test))
    assert ours.tolist() == theirs.argmax(1).tolist()


def test_the_left_out_error_is_that_of_weighted_fits_without_each_group():
    values, labels, groups = torch.randn(40, 6).double(), (torch.arange(40) % 8 // 5), torch.arange(40) ** 2 // 150
    penalty, predict, error = _tuned(values, replace(Rows.plain(labels), groups=groups, uneven=True))
    z, targets, weights = StandardScaler().fit_transform(values), np.eye(2)[labels], probe_weights(labels).numpy()

    def fitted(rows):
        return Ridge(40 * penalty).fit(z[rows], targets[rows], weights[rows])

    masks = [(groups == group).numpy() for group in groups.unique()]
    squares = [weights[out] @ ((fitted(~out).predict(z[out]) - targets[out]) ** 2).sum(1) for out in masks]
    assert error == pytest.approx(sum(squares) / 40)
    assert predict(values).tolist() == fitted(slice(None)).predict(z).argmax(1).tolist()


def test_hundreds_of_classes_get_the_penalty_that_one_hot_targets_would_give():
    labels = torch.arange(1200) % 300
    values = (torch.randn(300, 40)[labels] + torch.randn(1200, 40)).double()
    penalties, z = 1200 * 10 ** (np.arange(-8, 6) / 2), StandardScaler().fit_transform(values)
    theirs = RidgeCV(penalties).fit(z, np.eye(300)[labels])
    assert 1200 * _tuned(values, Rows.plain(labels))[0] == pytest.approx(theirs.alpha_)


def test_noise_scores_at_chance_however_many_features_it_has():
    assert 0.38 < accuracy(probe_hits(torch.randn(200, 400), folds(Rows.plain(torch.arange(200) % 2), repeats=2))) < 0.6


def test_equal_encoders_are_seldom_told_apart_and_a_better_one_nearly_always():
    labels = torch.arange(200) % 2
    chosen = folds(Rows.plain(labels), repeats=2)

    def hits(strength):
        return probe_hits(torch.randn(200, 8) + strength * labels[:, None], chosen)

    draws = [(hits(0.4), hits(0.4), hits(0.9)) for _ in range(60)]
    assert sum(chosen.difference(b, a).outcome != "unclear" for a, b, _ in draws) <= 4
    assert sum(chosen.difference(c, a).outcome == "better" for a, _, c in draws) >= 54


def test_choosing_among_useless_encoders_does_not_flatter_the_choice():
    nested, picked, chosen = [], [], folds(Rows.plain(torch.arange(300) % 2), repeats=None)
    for seed in range(8):
        torch.manual_seed(seed)
        candidates = [Choice.of(step, torch.randn(300, 3), chosen) for step in range(8)]
        choice = reduce(Choice.against, candidates)
        assert choice.error == min(each.error for each in candidates) == candidates[choice.step].error
        nested.append(accuracy(choice.hits))
        picked.append(max(accuracy(each.hits) for each in candidates))
    assert fmean(nested) < 0.52 < fmean(picked)


def test_a_folds_own_labels_have_no_say_in_its_choice():
    values, labels = torch.randn(40, 5), torch.arange(40) % 2
    chosen = folds(Rows.plain(labels))
    held = chosen.repeats[0][0].test
    spoilt = values.where(~held[:, None], labels[:, None].float())
    before, after = (Choice.of(0, each, chosen).fold_errors[0] for each in (values, spoilt))
    assert torch.equal(before[held], after[held])
    assert (before[~held] != after[~held]).all()


def test_the_test_split_has_no_say_in_which_encoder_is_kept():
    values, labels = torch.randn(40, 5), torch.arange(40) % 2
    chosen = folds(replace(Rows.plain(labels, tested=8), is_users_split=False))
    spoilt = values.where(~chosen.rows.is_test[:, None], labels[:, None].float())
    assert Choice.of(0, values, chosen).error == Choice.of(0, spoilt, chosen).error


def test_among_many_equal_encoders_the_best_is_seldom_told_from_any_other():
    chosen = folds(Rows.plain(torch.arange(4000) % 2, tested=200))

    def has_a_loser():
        entries = [(str(n), torch.rand(1, 200) < 0.7, {"dim": 1}) for n in range(8)]
        return any(each.interval[1] < 0 for each in ranked(entries, Judge(DEFAULT, None, chosen)))

    assert fmean(has_a_loser() for _ in range(100)) <= 0.07
