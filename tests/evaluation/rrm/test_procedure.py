import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from ssl_framework import InputError, retraining
from ssl_framework.evaluation import Ridge, rrm_audit, rrm_audit_procedure
from ssl_framework.evaluation.chunks import predict
from tests.helpers import assert_identical, data, pixel_features, tiny


def test_ridge_as_a_procedure_gives_the_audit_of_its_features():
    train, labels, test, test_labels = map(torch.as_tensor, pixel_features())

    def procedure(given):
        (scorer,) = Ridge(train, 10, 1e-4, torch.device("cpu")).fit(given[None])
        return predict(scorer, train)[0], predict(scorer, test)[0]

    options = {"trials": 3, "seed": 5, "noise": "uniform", "sweep_eta": [0.2], "convergence": True}
    whole = rrm_audit_procedure(procedure, labels, test_labels, **options)
    frozen = rrm_audit(train, labels, test, test_labels, **options)
    sampled = {
        name: [{key: value for key, value in row.items() if "_conditioned" not in key} for row in rows]
        for name, rows in frozen.experiments.items()
    }
    assert (whole.gaps, whole.by_class, whole.experiments) == (frozen.gaps, frozen.by_class, sampled)
    assert whole.as_dict()["memorization_bound_conditioned"] is None


def test_one_nearest_neighbour_memorises_everything():
    train, labels, test, test_labels = pixel_features()

    def procedure(given):
        classifier = KNeighborsClassifier(1).fit(train, given)
        given += 1  # which must spoil nothing
        return classifier.predict(train), classifier.predict(test).tolist()

    audit = rrm_audit_procedure(procedure, labels, test_labels, trials=10, random_labels=True)
    assert (audit.gaps.train, audit.gaps.ntrain_eta, audit.experiments["random_labels"]["train"]) == (1, 0, 1)
    assert (audit.gaps.robustness_gap, audit.gaps.memorization_gap) == pytest.approx((0.05, 0.95), abs=0.01)
    assert audit.vacuous


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return two arrays"),
        ((np.zeros((40, 2)), np.zeros(4)), r"training predictions must have the shape \(40,\), not \(40, 2\)"),
        ((np.zeros(40), np.full(4, 0.3)), "test predictions must be whole numbers from 0 to 1"),
        ((np.full(40, 2), np.zeros(4)), "from 0 to 1"),
        ((["cat"] * 40, np.zeros(4)), "must be numbers"),
    ],
)
def test_a_wrong_result_is_refused_after_the_first_training(result, message):
    calls = []
    with pytest.raises(InputError, match=message):
        rrm_audit_procedure(lambda _: calls.append(1) or result, [0, 1] * 20, [0, 1] * 2)
    assert calls == [1]


@pytest.mark.parametrize(
    ("labels", "message"), [([0, -1] * 20, "from 0"), ([1] * 40, "only one class"), ([0, 1], "too few")]
)
def test_wrong_labels_are_refused_before_any(labels, message):
    with pytest.raises(InputError, match=message):
        rrm_audit_procedure(pytest.fail, labels, [0, 1])


def test_retraining_starts_afresh_and_learns_the_labels_that_it_is_given():
    images = data()
    labels = images.splits.train.labels.clone()
    procedure = retraining(
        lambda: tiny("supervised"), images, max_epochs=3, accelerator="cpu", enable_progress_bar=False
    )
    first, constant, again = map(procedure, (labels, torch.full_like(labels, 7), labels))
    assert_identical(again, first)
    assert ([len(part) for part in first], torch.cat(constant).unique().tolist()) == ([32, 13], [7])
    assert_identical(images.splits.train.labels, labels)


def test_kept_trainings_are_not_repeated(tmp_path):
    labels, calls = torch.arange(200) % 4, []

    def audit(trials):
        return rrm_audit_procedure(
            lambda given: calls.append(1) or (given, given[:8]), labels, labels[:8], trials=trials, keep=tmp_path
        )

    first = audit(2)
    assert (audit(2).gaps, len(calls)) == (first.gaps, 3)
    audit(3)
    assert len(calls) == 4
    next(tmp_path.glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(InputError, match="is damaged"):
        audit(3)
