import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score

from ssl_framework import InputError
from ssl_framework.evaluation import chunks, rrm_gaps
from ssl_framework.evaluation.rrm.trials import corrupt


def experiment(n, trials, classes, eta=0.3, memorised=0.3, seed=0):
    """A classifier that is right on 70% of the samples, and otherwise copies its label or guesses."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=n)
    noisy = corrupt(torch.from_numpy(labels), classes, eta, "other", seed, trials).numpy()
    guesses = np.where(rng.random((trials + 1, n)) < 0.7, labels, rng.integers(classes, size=(trials + 1, n)))
    return labels, guesses[0], noisy, np.where(rng.random(noisy.shape) < memorised, noisy, guesses[1:])


def reference(labels, predictions, noisy, noisy_predictions, test, classes, eta):
    n, right = len(labels), noisy_predictions == labels
    d, noise = (noisy_predictions - labels) % classes, (noisy - labels) % classes
    train, train_eta, ntrain = (predictions == labels).mean(), right.mean(), right[noisy != labels].mean()
    c_dc = n * mutual_info_score(d.ravel(), noise.ravel())
    c_pc = sum(mutual_info_score(noisy_predictions[:, i], noisy[:, i]) for i in range(n))
    gaps = [max(train - train_eta, 0), max(ntrain - test, 0), max(train_eta - ntrain, 0)]
    bound = min(math.sqrt(c_dc / (2 * n)) / eta, 1)
    return {
        "train": train,
        "test": test,
        "train_eta": train_eta,
        "ntrain_eta": ntrain,
        "generalization_gap": train - test,
        **dict(zip(["robustness_gap", "rationality_gap", "memorization_gap"], gaps, strict=True)),
        "rrm_bound": sum(gaps),
        "c_dc": c_dc,
        "c_pc": c_pc,
        "memorization_bound": bound,
        "memorization_bound_pc": min(math.sqrt(max(c_pc, c_dc) / (2 * n)) / eta, 1),
        "memorization_bound_bits": min(math.sqrt(c_dc / math.log(2) / (2 * n)) / eta, 1),
        "generalization_bound": gaps[0] + gaps[1] + bound,
    }


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@given(n=st.integers(2, 30), trials=st.integers(1, 6), classes=st.sampled_from([2, 3, 10, 1000]), test=st.floats(0, 1))
def test_every_field_follows_its_definition(n, trials, classes, test):
    arrays = experiment(n, trials, classes)
    assume((arrays[2] != arrays[0]).any())
    gaps, expected = asdict(rrm_gaps(*arrays, test, classes, 0.3)), reference(*arrays, test, classes, 0.3)
    assert {name: gaps[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert gaps["generalization_gap"] <= gaps["rrm_bound"] + 1e-12  # Fact I


def test_a_case_worked_by_hand():
    # One of four labels is flipped, and the classifier copies it: I = H(1/4) nats.
    gaps = rrm_gaps([0, 0, 1, 1], [0, 0, 1, 1], [[1, 0, 1, 1]], [[1, 0, 1, 1]], 0.5, 2, 0.25)
    assert (gaps.train_eta, gaps.ntrain_eta, gaps.robustness_gap, gaps.rationality_gap) == (0.75, 0, 0.25, 0)
    assert (gaps.memorization_gap, gaps.rrm_bound, gaps.memorization_bound) == (0.75, 1, 1)
    assert gaps.c_dc == pytest.approx(4 * 0.562335)
    assert (gaps.c_pc, gaps.memorization_bound_pc) == (0, 1)
    assert math.isnan(gaps.train_eta_se)


def test_standard_errors_are_the_jackknifes(monkeypatch):
    monkeypatch.setattr(chunks, "NUMBERS_AT_ONCE", 500)
    labels, predictions, noisy, noisy_predictions = experiment(60, 6, 3, eta=0.6, memorised=0.4)
    gaps = rrm_gaps(labels, predictions, noisy, noisy_predictions, 0.1, 3, 0.6)
    left_out = [
        reference(labels, predictions, np.delete(noisy, t, 0), np.delete(noisy_predictions, t, 0), 0.1, 3, 0.6)
        for t in range(6)
    ]
    for name in (name.removesuffix("_se") for name in asdict(gaps) if name.endswith("_se")):
        assert getattr(gaps, f"{name}_se") == pytest.approx(math.sqrt(5) * np.std([row[name] for row in left_out]))
    assert gaps.train_eta_se == pytest.approx((noisy_predictions == labels).mean(1).std(ddof=1) / math.sqrt(6))


@pytest.mark.parametrize("memorised", [0, 0.05, 0.3, 1])
def test_theorem_2_holds_and_the_complexities_are_ordered(memorised):
    gaps = rrm_gaps(*experiment(5000, 20, 10, 0.2, memorised), 0.7, 10, 0.2)
    assert gaps.memorization_gap <= gaps.memorization_bound <= gaps.memorization_bound_pc


def test_without_memorization_the_bound_sits_on_the_published_floor():
    gaps = rrm_gaps(*experiment(50_000, 20, 10, 0.05, memorised=0), 0.7, 10, 0.05)
    assert (gaps.bound_floor, gaps.bound_floor_bits) == pytest.approx((0.090, 0.108), abs=5e-4)
    assert (gaps.memorization_bound, gaps.bound_floor_measured) == pytest.approx((0.09, 0.09), rel=0.2)


def test_the_measured_floor_ignores_real_memorization():
    gaps = rrm_gaps(*experiment(20_000, 10, 10, 0.05, memorised=0.2), 0.7, 10, 0.05)
    assert gaps.bound_floor_measured == pytest.approx(gaps.bound_floor, rel=0.2)
    assert gaps.memorization_bound > 3 * gaps.bound_floor


def test_the_size_bound_turns_bits_into_nats():
    arrays = experiment(10_000, 2, 2)
    assert rrm_gaps(*arrays, 0.7, 2, 0.3, classifier_bits=64).memorization_bound_mdl == pytest.approx(0.15699, abs=1e-5)
    assert rrm_gaps(*arrays, 0.7, 2, 0.3).memorization_bound_mdl == 1


def test_bytes_do_not_wrap_round():
    arrays = experiment(200, 3, 10)
    assert rrm_gaps(*(a.astype(np.uint8) for a in arrays), 0.7, 10, 0.3) == rrm_gaps(*arrays, 0.7, 10, 0.3)


@pytest.mark.parametrize(
    ("noise", "shares"), [("other", [0.1, 0.7, 0.1, 0.1]), ("uniform", [0.075, 0.775, 0.075, 0.075])]
)
def test_noise(noise, shares):
    labels = torch.ones(20_000, dtype=torch.long)
    noisy = corrupt(labels, 4, 0.3, noise, 0, 5)
    assert (noisy.flatten().bincount() / noisy.numel()).tolist() == pytest.approx(shares, abs=0.004)
    assert ((noisy[0] != 1) & (noisy[1] != 1)).float().mean() == pytest.approx((1 - shares[1]) ** 2, abs=0.006)
    assert torch.equal(corrupt(labels, 4, 0.3, noise, 0, 2), noisy[:2])
    assert not torch.equal(corrupt(labels, 4, 0.3, noise, 1, 2), noisy[:2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eta": 0}, r"in \(0, 1\)"),
        ({"eta": 1}, r"in \(0, 1\)"),
        ({"test_accuracy": 87.0}, "from 0 to 1"),
        ({"num_classes": 1}, "At least two"),
        ({"predictions": [0, 1]}, "must have the shape"),
        ({"noisy_labels": [1, 1, 0]}, "must have the shape"),
        ({"predictions": [0, 1, 2]}, "predictions must be whole numbers from 0 to 1"),
        ({"noisy_labels": [[0, 1, 0]]}, "No label of the 3 was changed"),
    ],
)
def test_bad_input(changes, message):
    good = {
        "labels": [0, 1, 0],
        "predictions": [0, 1, 0],
        "noisy_labels": [[1, 1, 0]],
        "noisy_predictions": [[0, 1, 0]],
    }
    with pytest.raises(InputError, match=message):
        rrm_gaps(**good | {"test_accuracy": 0.5, "num_classes": 2, "eta": 0.3} | changes)
