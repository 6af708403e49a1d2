"""Classifiers, features and verdicts as a release wrote them. Never write them again.

head-2.safetensors is the multi-label head that `evaluate` fitted to export-1. features.npz is what `embed` gave for 40
images with that encoder, and features-unsplit.npz is the same from the release that recorded no splits. The figures
are those of the release that wrote features.npz.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

import ssl_framework as sf
from ssl_framework.evaluation.saved_classifier import read_classifier
from ssl_framework.evaluation.verdict import Verdict
from tests.helpers import fashion

HERE = Path(__file__).parent


def classifier(head):
    shutil.copytree(HERE / "export-1", "classifier")
    shutil.copy(HERE / head, "classifier/head.safetensors")
    return "classifier"


def metadata(folder):
    with safe_open(Path(folder, "head.safetensors"), "pt") as file:
        return file.metadata()


def test_a_multi_label_classifier_gives_what_it_gave_and_is_written_again_as_it_was():
    found = sf.predict(classifier("head-2.safetensors"), fashion().val.images[:4])
    assert found.classes == ["", "2", "", ""]
    assert found.confidences == pytest.approx([0.5424, 0.5524, 0.7129, 0.8209], abs=1e-3)
    assert found.probabilities["1"] == pytest.approx([0.0552, 0.4004, 0.0653, 0.1689], abs=1e-3)
    assert metadata(sf.export(classifier="classifier", out="again")) == metadata("classifier")


def test_a_classifier_of_format_1_is_written_in_format_2_and_still_holds_out_by_position():
    old, new = metadata(classifier("head-1.safetensors")), metadata(sf.export(classifier="classifier", out="again"))
    assert new == old | {"format": "2", "held_out_by_name": "false", "multi_label": "false"}
    assert (old["format"], read_classifier("classifier").by_name) == ("1", False)


@pytest.mark.parametrize(
    ("file", "confusion", "top1"),
    [("features.npz", [[2, 0], [0, 1]], 0.775), ("features-unsplit.npz", [[1, 1], [1, 0]], 0.75)],
)
def test_features_give_their_known_scores(capsys, file, confusion, top1):
    scores = sf.evaluate(features=HERE / file, checks=False)
    assert (scores.train_samples, scores.confusion, scores.headline["linear_top1"]) == (37, confusion, top1)
    assert ("doesn't record its images' splits" in capsys.readouterr().err) == ("unsplit" in file)


def test_a_verdict_opens_whole():
    shutil.copy(HERE / "verdict-1.json", "verdict.json")
    verdict = Verdict.read(Path())
    assert "71.2% before and 68.2% after, -2.9 points (-7.0 to +1.1)" in str(verdict)
    verdict.write(Path("again"))
    again, saved = (json.loads(Path(file).read_text()) for file in ("again/verdict.json", "verdict.json"))
    assert {name: again[name] for name in saved} == saved
