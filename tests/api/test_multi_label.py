import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import StandardScaler

import ssl_framework as sf
from ssl_framework.evaluation import Features, fit_logistic
from ssl_framework.evaluation.tasks.multi_label import average_precision
from tests.helpers import TEACHER, fashion, pixel_features

NAMES = ["shoe", "top", "=bright"]


def tags(count):
    images, labels = fashion().train.images[:count], fashion().train.labels[:count]
    flags = torch.isin(labels, torch.tensor([5, 7, 9])), torch.isin(labels, torch.tensor([0, 2, 4, 6]))
    return images, torch.stack([*flags, images.float().mean((1, 2, 3)) > 70], 1)


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans(), st.integers(1, 3)), min_size=1, max_size=30))
def test_average_precision_is_scikit_learns_with_ties_and_weights(rows):
    scores, truth, weights = map(torch.tensor, zip(*rows, (3, True, 1), strict=True))
    expected = average_precision_score(truth, scores, sample_weight=weights)
    assert average_precision(scores, truth, weights[None]).item() == pytest.approx(expected)


def test_each_class_gets_scikit_learns_logistic_regression():
    x, flags = pixel_features(300)[0], tags(300)[1]
    with_unseen = torch.cat([flags, torch.zeros(300, 1, dtype=torch.bool)], 1)
    found = fit_logistic(Features(torch.from_numpy(x), with_unseen), 4, penalty=0.1)(torch.from_numpy(x)).sigmoid()
    z = StandardScaler().fit_transform(x.astype(float))
    for k in range(3):
        model = LogisticRegression(C=1 / (0.1 * 300), tol=1e-9, max_iter=1000).fit(z, flags[:, k])
        np.testing.assert_allclose(found[:, k], model.predict_proba(z)[:, 1], atol=5e-3)
    assert not found[:, 3].any()


def test_from_a_table_to_predictions_whose_precision_is_the_one_reported(cli, refusal):
    images, flags = tags(200)
    lines = ["id,tags,split"]
    for n, (image, row) in enumerate(zip(images, flags, strict=True)):
        Image.fromarray(image[0].numpy()).save(f"{n}.png")
        lines.append(f"{n},{' '.join(np.array(NAMES)[row.numpy()])},{'train' if n < 140 else 'test'}")
    Path("tags.csv").write_text("\n".join(lines))
    said = cli(f"evaluate --encoder {TEACHER} --data tags.csv --label_column tags --label_separator ' ' --out e")
    assert "Data: tags.csv has 140 train and 60 test images, with 3 classes ('=bright', 'shoe', 'top')." in said
    scores = json.loads(Path("e/evaluation.json").read_text())
    low, high = scores["mean_average_precision_interval"]
    assert scores["chance"] < low < scores["mean_average_precision"] < high

    cli("predict --classifier e --data tags.csv --split test --out p.csv")
    with Path("p.csv").open() as file:
        rows = list(csv.DictReader(file))
    chances = np.array([[float(row[f"p({name})"]) for name in NAMES] for row in rows])
    assert average_precision_score(flags[140:], chances) == pytest.approx(scores["mean_average_precision"], abs=5e-3)
    given = [set(row["class"].removeprefix("'").split("|")) - {""} for row in rows]
    assert given == [set(np.array(NAMES)[row > 0.5]) for row in chances]
    cli("export --classifier e --out x")
    assert json.loads(Path("x/config.json").read_text())["multi_label"]
    assert sf.predict("x", "tags.csv", split="test").probabilities["top"] == pytest.approx(chances[:, 1], abs=1e-4)
    assert "one class an image" in refusal("robustness --classifier e --data tags.csv")


def test_arrays_are_held_out_and_other_commands_say_what_they_do(capsys):
    source = tags(200)
    scores = sf.evaluate(TEACHER, source, checks=False)
    assert (scores.split, scores.train_samples + scores.test_samples, scores.classes) == ("held-out", 200, list("012"))
    assert set(sf.embed(TEACHER, source).labels) == {-1}
    assert "Here they count as unlabelled" in capsys.readouterr().err
    with pytest.raises(sf.InputError, match="only `evaluate`, `compare` and `learn` take"):
        sf.audit(TEACHER, source)
