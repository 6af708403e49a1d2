import json
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as TheirRidge
from sklearn.preprocessing import StandardScaler

from ssl_framework import InputError
from ssl_framework.evaluation import rrm_audit, rrm_gaps
from ssl_framework.evaluation.rrm.conditioned import keys_of
from ssl_framework.evaluation.rrm.figures import gaps_by_encoder
from ssl_framework.evaluation.rrm.trials import corrupt
from ssl_framework.evaluation.rrm.wording import experiment_findings, findings
from ssl_framework.reports.audit import write_report
from tests.helpers import fashion, pixel_features


def fitted(x, labels, ridge):
    return TheirRidge(ridge).fit(x, np.eye(10)[labels])


def sampled(audit):
    """As for a classifier that has only the paper's estimator."""
    return replace(audit, conditioned=None)


def standardised(x, test_x):
    scaler = StandardScaler().fit(x.astype(float))
    return scaler.transform(x.astype(float)), scaler.transform(test_x.astype(float))


@pytest.mark.parametrize(("noise", "changed"), [("other", 0.1), ("uniform", 0.09)])
def test_an_audit_equals_one_scikit_learn_fit_for_each_trial(noise, changed):
    x, y, test_x, test_y = arrays = pixel_features()
    audit = rrm_audit(*arrays, eta=0.1, trials=4, noise=noise, seed=3, penalty=0.01)
    (x, test_x), noisy = standardised(x, test_x), corrupt(torch.from_numpy(y), 10, 0.1, noise, 3, 4).numpy()
    clean, *others = (fitted(x, labels, 0.01 * 600) for labels in (y, *noisy))
    test = clean.predict(test_x).argmax(1) == test_y
    noisy_predictions = np.stack([model.predict(x).argmax(1) for model in others])
    expected = rrm_gaps(y, clean.predict(x).argmax(1), noisy, noisy_predictions, test.mean(), 10, changed)
    assert vars(audit.gaps) == pytest.approx(vars(expected))
    assert audit.as_dict().items() >= {"penalty": 0.01, "eta": 0.1, "classifier_bits": 32 * 1010}.items()
    assert audit.by_class["test"][4] == pytest.approx(test[test_y == 4].mean())
    assert audit.by_class["ntrain_eta"][2] == pytest.approx((noisy_predictions == y)[(noisy != y) & (y == 2)].mean())


def test_a_gaps_error_bar_stops_at_zero():
    audit = sampled(rrm_audit(*pixel_features(), trials=2))
    gaps = [replace(audit.gaps, rationality_gap=gap, rationality_gap_se=0.02) for gap in (0.01, 0.05)]
    figure = gaps_by_encoder({str(number): replace(audit, gaps=each) for number, each in enumerate(gaps)})
    ends = np.array(figure.axes[1].collections[0].get_segments())[..., 1]
    assert ends == pytest.approx(np.array([[0, 0.03], [0.03, 0.07]]))


def test_an_interpolating_classifier_has_a_memorization_gap_near_1():
    x, y, test_x, test_y = pixel_features(300)
    lift = np.random.default_rng(0).normal(size=(100, 3000))
    audit = rrm_audit(np.maximum(x @ lift, 0), y, np.maximum(test_x @ lift, 0), test_y, random_labels=True)
    assert (audit.gaps.train, audit.gaps.ntrain_eta, audit.experiments["random_labels"]["train"]) == (1, 0, 1)
    assert (audit.gaps.memorization_gap, audit.gaps.robustness_gap) == pytest.approx((0.95, 0.05), abs=0.01)
    assert audit.vacuous
    assert re.search("too few labels for the dimensions: 300 for 3,000.*vacuous", " ".join(findings(audit)))


def test_a_representation_that_is_zero_off_the_training_set_has_a_large_rationality_gap():
    x, y, test_x, test_y = pixel_features(8000)
    audit = rrm_audit(x, y, np.zeros_like(test_x), test_y)
    assert audit.gaps.rationality_gap > 0.55
    assert audit.gaps.memorization_gap + audit.gaps.robustness_gap < 0.03
    assert audit.findings == ["shift", "no_signal"]
    assert rrm_audit(x, y, np.zeros_like(test_x), test_y, checks=False).findings == ["rationality", "no_signal"]


def test_more_trials_tighten_a_bound_near_its_floor():
    arrays = pixel_features(8000, 2000)
    few, many = rrm_audit(*arrays, trials=10), rrm_audit(*arrays, trials=40, checks=False)
    assert not few.vacuous
    assert re.search("estimate.*More trials would tighten it: 40 would", findings(sampled(few))[1])
    assert many.gaps.bound_floor == pytest.approx(few.gaps.bound_floor / 2)
    assert many.gaps.memorization_bound < 0.75 * few.gaps.memorization_bound


def test_more_trials_are_not_advised_far_above_the_floor():
    audit = rrm_audit(*pixel_features(1500), eta=0.3, trials=60)
    assert "more trials would change little" in findings(sampled(audit))[1]


def test_a_gap_within_the_test_sets_sampling_error_is_not_blamed():
    audit = rrm_audit(*pixel_features(8000, 100))
    assert audit.gaps.rationality_gap > audit.gaps.memorization_gap
    assert "within its sampling error" in findings(audit)[0]


@pytest.mark.parametrize("classifier", ["linear", "mlp"])
def test_the_other_classifiers_learn(classifier):
    audit = rrm_audit(*pixel_features(), classifier=classifier, lr=0.01, epochs=40, batch_size=100, trials=3)
    assert audit.gaps.test > 0.68
    assert audit.as_dict().keys() & {"penalty", "lr"} == {"lr"}


def row_of(audit):
    return vars(audit.gaps) | keys_of(audit.conditioned)


def test_the_sweeps_repeat_the_audit():
    x, y, test_x, test_y = arrays = pixel_features()
    augmented = x + np.random.default_rng(0).normal(0, 0.1, (3, *x.shape))
    results = rrm_audit(*arrays, sweep_eta=[0.2, 0.1], augmented_features=augmented, convergence=True).experiments
    assert results["sweep_eta"][1] == {"eta": 0.2, **row_of(rrm_audit(*arrays, eta=0.2))}
    assert results["copies"][1] == {
        "copies": 2,
        **row_of(rrm_audit(np.vstack(augmented[:2]), np.tile(y, 2), test_x, test_y)),
    }
    assert results["convergence"][1] == {"trials": 3, **row_of(rrm_audit(*arrays, trials=3))}
    assert (results["convergence"][-1]["trials"], len(results["copies"])) == (20, 3)
    assert results["copies"][2]["memorization_gap"] < results["copies"][0]["memorization_gap"]


def test_a_simple_classifier_cannot_fit_random_labels():
    audit = rrm_audit(*pixel_features(8000, 2000), trials=2, random_labels=True, checks=False)
    result = audit.experiments["random_labels"]
    assert 0.12 < result["train"] < 0.2
    assert result["test"] == pytest.approx(0.1, abs=0.04)


def test_the_margin_bound_counts_only_correct_margins_and_holds():
    x, y, test_x, _ = arrays = pixel_features(2000)
    audit = rrm_audit(*arrays, eta=0.005, margin=True)
    x, _ = standardised(x, test_x)
    scores = fitted(x, y, 0.2).predict(x)
    margins = np.where(scores.argmax(1) == y, np.diff(np.sort(scores))[:, -1], -1)
    expected = max((margins >= gamma).mean() - 4 * 0.005 / gamma**2 for gamma in np.arange(1, 151) / 100)
    assert audit.experiments["margin"]["train_eta_bound"] == pytest.approx(expected)
    assert 0 < expected < audit.gaps.train_eta


@pytest.mark.parametrize("count", [150, 60], ids=["tall", "wide"])
def test_the_rank_one_update_equals_refitting_for_each_test_point_and_label(count):
    x, y, test_x, test_y = arrays = pixel_features(count, 12)
    result = rrm_audit(*arrays, trials=2, penalty=1.0, refit=True).experiments["refit"]
    x, test_x = standardised(x, test_x)
    hits = [
        fitted(np.vstack([x, point]), np.append(labels, drawn), 1.0 * count).predict(point[None]).argmax() == truth
        for labels in corrupt(torch.from_numpy(y), 10, 0.05, "other", 0, 2).numpy()
        for point, truth in zip(test_x, test_y, strict=True)
        for drawn in range(10)
    ]
    assert result["test_refitted"] == pytest.approx(np.mean(hits))
    assert result["test_refitted"] != result["test_eta"]


def test_numpy_arguments_work_and_can_be_written():
    options = {"trials": np.int64(3), "eta": np.float32(0.25), "sweep_eta": np.linspace(0.1, 0.2, 2)}
    write_report({"a": rrm_audit(*pixel_features(), class_names=np.array(list("abcdefghij")), **options)}, ".")
    written = json.loads(Path("rrm.json").read_text())
    assert (written["trials"], written["eta"], written["classes"][2]) == (3, 0.25, "c")


def test_a_bound_is_vacuous_below_the_commonest_classs_share():
    x, y, test_x, test_y = pixel_features(4000)
    audit = rrm_audit(x, y == 6, test_x, test_y == 6)
    assert audit.gaps.train - audit.gaps.generalization_bound > 0.5
    assert audit.vacuous


def test_separable_classes_are_told_their_measured_floor():
    labels = np.arange(2000) % 10
    audit = rrm_audit(np.eye(10)[labels], labels, np.eye(10), np.arange(10))
    assert "floor of 0.0% as measured" in findings(sampled(audit))[1]
    assert (audit.findings, audit.conditioned.memorization_bound) == ([], pytest.approx(0, abs=1e-6))


def test_a_sweep_of_one_value_is_compared_with_the_audit():
    audit = rrm_audit(*pixel_features(), sweep_eta=[0.3])
    expected = f"From the audit above to η = 0.3, the memorization gap goes from {audit.headline.memorization_gap:.1%}"
    assert experiment_findings(audit)["sweep_eta"].startswith(expected)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("features", "labels"),
    [
        (torch.from_numpy, torch.from_numpy),
        (read_only, np.ndarray.tolist),
        (np.asfortranarray, lambda y: y * 7 + 100),
        (lambda x: x.astype(">f8"), lambda y: y.astype(np.float32)),
        (lambda x: x[:, :, None, None], lambda y: y[:, None].astype(np.uint8)),
        (lambda x: x[:, ::-1], lambda y: np.array([f"class {label}" for label in y])),
        (lambda x: np.hstack([x, np.full((len(x), 2), 0.1, np.float32)]), lambda y: y.astype(bytes)),
        (lambda x: (x * 255).round().astype(np.float16), lambda y: y.astype(str).astype(object)),
        (lambda x: (x * 255).round().astype(np.uint8), lambda y: y),
        (lambda x: torch.from_numpy(x * 255).round().bfloat16(), lambda y: y),
    ],
)
def test_arrays_as_people_have_them(features, labels):
    x, y, test_x, test_y = arrays = pixel_features()
    gaps = rrm_audit(features(x), labels(y), features(test_x), labels(test_y), trials=3).gaps
    assert gaps == rrm_audit(*arrays, trials=3).gaps


def test_the_features_are_left_as_they_were():
    x, y, test_x, test_y = pixel_features()
    doubles = x.astype(float)
    rrm_audit(doubles, y, test_x, test_y, trials=2)
    np.testing.assert_array_equal(doubles, x)


def test_minus_1_is_no_label_unless_the_classes_are_signs(capsys):
    x, y, test_x, test_y = pixel_features()
    assert rrm_audit(x, y % 2 * 2 - 1, test_x, test_y % 2 * 2 - 1).classes == [-1, 1]
    assert rrm_audit(x, y % 3 - 1, test_x, test_y % 3 - 1, trials=2, checks=False).classes == [-1, 0, 1]
    audit = rrm_audit(x, np.where(np.arange(600) < 100, -1, y), test_x, test_y)
    assert audit.gaps == rrm_audit(x[100:], y[100:], test_x, test_y).gaps
    assert "Leaving out 100 train samples" in capsys.readouterr().err


def test_a_test_class_that_training_lacks_counts_as_wrong(capsys):
    x, y, test_x, test_y = pixel_features()
    audit = rrm_audit(x[y != 3], y[y != 3], test_x, test_y, margin=True, refit=True)
    known = rrm_audit(x[y != 3], y[y != 3], test_x[test_y != 3], test_y[test_y != 3])
    assert audit.gaps.test == pytest.approx(known.gaps.test * (test_y != 3).mean())
    assert "count as wrong" in capsys.readouterr().err


def with_value(array, value):
    array = array.astype(type(value) if value is not None else object)
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"train_labels": None}, "no train_labels"),
        (lambda a: {"train_labels": np.full(600, -1)}, "no labels"),
        (lambda a: {"train_labels": np.zeros(600, int)}, "only one class"),
        (lambda a: {"train_labels": np.eye(10)[a[1]]}, "Take its argmax"),
        (lambda a: {"train_labels": a[1] / 3}, "fractions or NaN"),
        (lambda a: {"train_labels": with_value(a[1], None)}, "missing values"),
        (lambda a: {"train_labels": a[1].astype(str)}, "Label both splits in the same way"),
        (lambda a: {"train_labels": a[1][1:]}, "600 rows and train_labels 599"),
        (lambda a: {"test_features": a[2][:, 1:]}, "100 wide and test_features 99"),
        (
            lambda a: {"test_features": with_value(a[2], math.nan)},
            "test_features holds NaN or infinity, first in row 7",
        ),
        (lambda a: {"train_features": with_value(a[0], -math.inf)}, "train_features holds NaN or infinity"),
        (lambda a: {"train_features": a[0].reshape(600, 10, 10)}, r"shape \(samples, dimensions\)"),
        (lambda a: {"train_features": a[0].astype(str)}, "real numbers"),
        (lambda a: {"test_features": a[2][:0], "test_labels": a[3][:0]}, "with neither 0"),
        (lambda a: {"train_features": a[0][:15], "train_labels": a[1][:15]}, "15 training samples are too few"),
        (lambda a: {"sweep_eta": [0.001]}, "too few"),
        (lambda a: {"sweep_eta": [5]}, r"in \(0, 1\)"),
        (lambda a: {"eta": math.nan}, r"in \(0, 1\)"),
        (lambda a: {"trials": 0}, "trials must be a number from 1"),
        (lambda a: {"trails": 5}, "Did you mean 'trials'"),
        (lambda a: {"noise": "unifrom"}, "Did you mean 'uniform'"),
        (lambda a: {"penalty": -1}, "penalty must be a positive"),
        (lambda a: {"lr": 0.1}, "lr is a setting of the linear or mlp classifier"),
        (lambda a: {"classifier": "mlp", "margin": True}, "Use the ridge classifier"),
        (lambda a: {"class_names": ["a", "b"]}, "labels from 0 to 1"),
        (lambda a: {"images": (fashion().val, fashion().val)}, r"two splits of \[600, 300\]"),
        (lambda a: {"copies": [2]}, r"shape \(2, 600, 100\)"),
    ],
)
def test_bad_input(change, message):
    arrays = pixel_features()
    named = dict(zip(["train_features", "train_labels", "test_features", "test_labels"], arrays, strict=True))
    with pytest.raises(InputError, match=message):
        rrm_audit(**named | change(arrays))


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_result():
    cpu, gpu = (rrm_audit(*pixel_features(), device=device, margin=True, refit=True) for device in ("cpu", "cuda"))
    assert vars(gpu.gaps) == pytest.approx(vars(cpu.gaps))
    assert gpu.experiments["refit"] == pytest.approx(cpu.experiments["refit"])
