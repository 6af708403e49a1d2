import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssl_framework.evaluation import Ridge, rrm_audit
from ssl_framework.evaluation.rrm.trials import corrupt
from tests.helpers import pixel_features


def refitted(x, labels, classes, penalty, without=None):
    """The scores of all rows, from ridge solved afresh in float64."""
    z = np.column_stack([(x - x.mean(0)) / x.std(0), np.ones(len(x))])
    kept = np.arange(len(x)) != without
    ridge = np.diag([penalty * len(x)] * x.shape[1] + [0])
    return z @ np.linalg.solve(z[kept].T @ z[kept] + ridge, z[kept].T @ np.eye(classes)[labels[kept]])


def small_task(seed, classes, dim, count=24):
    labels, rng = np.arange(count) % classes, np.random.default_rng(seed)
    return rng.normal(size=(classes, dim))[labels] * 0.6 + rng.normal(size=(count, dim)), labels


@given(st.integers(0, 99), st.integers(2, 5), st.sampled_from([3, 12, 40]), st.sampled_from(["other", "uniform"]))
def test_it_equals_refitting_for_every_trial_sample_and_label(seed, classes, dim, noise):
    (x, y), trials = small_task(seed, classes, dim), 2
    audit = rrm_audit(x, y, x + 1, y, eta=0.4, noise=noise, trials=trials, seed=seed, penalty=0.3)
    eta = audit.settings.change_probability(classes)
    joint = np.zeros((classes, classes))
    for noisy in corrupt(torch.from_numpy(y), classes, 0.4, noise, seed, trials).numpy():
        for i, shift in np.ndindex(len(y), classes):
            labels = np.where(np.arange(len(y)) == i, (y[i] + shift) % classes, noisy)
            deviation = (refitted(x, labels, classes, 0.3)[i].argmax() - y[i]) % classes
            joint[deviation, shift] += (eta / (classes - 1) if shift else 1 - eta) / (trials * len(y))
    independent = joint.sum(1, keepdims=True) * joint.sum(0)
    information = sum(p * math.log(p / q) for p, q in zip(joint.flat, independent.flat, strict=True) if p)
    train_eta, ntrain_eta = joint[0].sum(), joint[0, 1:].sum() / eta
    expected = {
        "train_eta_conditioned": train_eta,
        "ntrain_eta_conditioned": ntrain_eta,
        "robustness_gap_conditioned": max(0, audit.gaps.train - train_eta),
        "rationality_gap_conditioned": max(0, ntrain_eta - audit.gaps.test),
        "memorization_gap_conditioned": max(0, train_eta - ntrain_eta),
        "c_dc_conditioned": len(y) * information,
        "memorization_bound_conditioned": min(1, math.sqrt(max(information, 0) / 2) / eta),
    }
    assert {key: audit.as_dict()[key] for key in expected} == pytest.approx(expected, abs=1e-7)
    assert audit.conditioned.memorization_gap <= audit.conditioned.memorization_bound + 1e-7  # Theorem II


@pytest.mark.parametrize("dim", [5, 40], ids=["tall", "wide"])
def test_scores_with_a_row_left_out_equal_a_refit(dim):
    x, y = small_task(0, 3, dim)
    ((_, scores),) = Ridge(torch.from_numpy(x), 3, 0.1).left_out(torch.from_numpy(y))
    np.testing.assert_allclose(scores, [refitted(x, y, 3, 0.1, without=i)[i] for i in range(len(y))], atol=1e-9)


def test_few_trials_give_what_the_papers_estimator_needs_many_for():
    x, y, test_x, test_y = pixel_features(3000)
    arrays = x[:, 30:70], y, test_x[:, 30:70], test_y
    few, many = (rrm_audit(*arrays, eta=0.2, trials=trials, checks=False) for trials in (4, 600))
    settled = many.gaps.memorization_bound
    assert few.conditioned.memorization_bound == pytest.approx(settled, rel=0.05)
    assert few.gaps.memorization_bound > 1.5 * settled
    assert abs(few.conditioned.memorization_gap - many.gaps.memorization_gap) < 3 * math.hypot(
        few.conditioned.memorization_gap_se, many.gaps.memorization_gap_se
    )


def test_its_errors_are_the_spread_across_seeds():
    audits = [rrm_audit(*pixel_features(), trials=5, seed=seed, checks=False).conditioned for seed in range(30)]
    for name in ("memorization_gap", "c_dc"):
        stated = np.mean([getattr(gaps, f"{name}_se") for gaps in audits])
        assert stated == pytest.approx(np.std([getattr(gaps, name) for gaps in audits]), rel=0.35)


def test_groups_and_chunks_change_nothing(monkeypatch):
    whole = rrm_audit(*pixel_features(), trials=5).conditioned
    monkeypatch.setattr("ssl_framework.evaluation.rrm.conditioned.COUNTS_AT_ONCE", 100)
    monkeypatch.setattr("ssl_framework.evaluation.chunks.NUMBERS_AT_ONCE", 7000)
    assert vars(rrm_audit(*pixel_features(), trials=5).conditioned) == pytest.approx(vars(whole))


def test_other_classifiers_have_only_the_papers_estimates():
    audit = rrm_audit(*pixel_features(), classifier="linear", epochs=1, trials=2)
    assert (audit.conditioned, audit.headline) == (None, audit.gaps)
