from functools import reduce
from statistics import fmean

import numpy as np
import pytest
import torch
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

from ssl_framework.evaluation import Features
from ssl_framework.evaluation.comparison import (
    Choice,
    accuracy,
    cross_validated_hits,
    paired_difference,
    tuned_ridge,
)
from ssl_framework.evaluation.folds import folds
from ssl_framework.seeding import derive_seed
from tests.helpers import pixel_features


@pytest.mark.parametrize("count", [60, 400], ids=["fewer images than features", "more"])
def test_the_probe_is_scikit_learns_ridge_with_its_leave_one_out_penalty(count):
    train, labels, test, _ = pixel_features(count, 200)
    scaler, penalties = StandardScaler().fit(train.astype(float)), count * 10 ** (np.arange(-8, 6) / 2)
    theirs = RidgeCV(penalties).fit(scaler.transform(train), np.eye(10)[labels]).predict(scaler.transform(test))
    ours = tuned_ridge(Features(torch.tensor(train), torch.tensor(labels)), torch.tensor(test))
    assert ours.tolist() == theirs.argmax(1).tolist()


def test_noise_scores_at_chance_however_many_features_it_has():
    hits = cross_validated_hits(Features(torch.randn(200, 400), torch.arange(200) % 2), repeats=2)
    assert 0.38 < accuracy(hits) < 0.6


def test_equal_encoders_are_seldom_told_apart_and_a_better_one_nearly_always():
    labels = torch.arange(200) % 2

    def hits(strength):
        return cross_validated_hits(Features(torch.randn(200, 8) + strength * labels[:, None], labels), repeats=2)

    draws = [(hits(0.4), hits(0.4), hits(0.9)) for _ in range(60)]
    assert sum(paired_difference(b, a).outcome != "unclear" for a, b, _ in draws) <= 7  # 3 are expected
    assert sum(paired_difference(c, a).outcome == "better" for a, _, c in draws) >= 54


def test_choosing_among_useless_encoders_does_not_flatter_the_choice():
    nested, picked = [], []
    for seed in range(8):
        torch.manual_seed(seed)
        labels = torch.arange(300) % 2
        candidates = [Choice.of(step, Features(torch.randn(300, 3), labels)) for step in range(8)]
        choice = reduce(Choice.against, candidates)
        assert choice.error == min(each.error for each in candidates) == candidates[choice.step].error
        nested.append(accuracy(choice.hits))
        picked.append(max(accuracy(each.hits) for each in candidates))
    assert fmean(nested) < 0.52 < fmean(picked)


def test_a_folds_own_labels_have_no_say_in_its_choice():
    features = Features(torch.randn(40, 5), torch.arange(40) % 2)
    held = folds(features.labels, derive_seed(0, 0)) == 0
    spoilt = Features(features.values.where(~held[:, None], features.labels[:, None].float()), features.labels)
    before, after = (Choice.of(0, each).fold_errors[0] for each in (features, spoilt))
    assert torch.equal(before[held], after[held])
    assert (before[~held] != after[~held]).all()
