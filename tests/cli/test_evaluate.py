import csv
import json
import re
from pathlib import Path

import pytest

from ssl_framework.callbacks import LastCheckpoint
from tests.helpers import fit, tiny, write_folder

CLASSES = ["<script>", "=1+1", "é"]


@pytest.fixture(autouse=True)
def encoder(isolated):
    fit(tiny("simclr"), LastCheckpoint(), limit_val_batches=0, max_steps=1)


def test_predict_repeats_the_evaluation_without_the_checkpoint(cli):
    write_folder(Path("set/train"), 12, CLASSES)
    write_folder(Path("set/test"), 7, CLASSES, split="val")
    printed = cli("evaluate --encoder last.ckpt --data set")
    out = Path("runs/evaluate/version_0")
    scores, page = json.loads((out / "evaluation.json").read_text()), (out / "evaluation.html").read_text()
    assert (scores["format"], scores["classes"], scores["headline"]["samples"]) == (1, CLASSES, 21)
    assert scores["linear_top1"] > 0.6
    assert f"{scores['linear_top1']:.1%}" in printed
    wrong = round(21 * (1 - scores["linear_top1"]))  # each has a thumbnail, beside two charts
    assert ("<script>" in page, "&lt;script&gt;" in page, page.count("<img")) == (False, True, 2 + wrong)

    Path("last.ckpt").unlink()
    cli(re.search("ssl-framework (predict .*)", printed)[1].replace("FOLDER", "set/test"))
    with Path("labels.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    pairs = [(Path(row["path"]).parent.name, row["class"]) for row in rows]
    assert [[pairs.count((true, said)) for said in ("<script>", "'=1+1", "é")] for true in CLASSES] == scores[
        "confusion"
    ]
    assert all(1 / 3 <= float(row["confidence"]) <= 1 for row in rows)


def test_two_images_of_each_class_are_enough(cli):
    write_folder(Path("set"), 2, "ab")
    assert "too few images" in cli("evaluate --encoder last.ckpt --data set --out out")
    assert json.loads(Path("out/evaluation.json").read_text())["fisher_ratio"]["median"] is None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("evaluate --encoder last.ckpt --data fashion-mnist-sample --labels false", "has no labels"),
        ("evaluate --encoder last.ckpt --data fashion-mnist-sample --max_samples 0", "positive"),
        ("predict --classifier nowhere --data . --out a.csv", "the --out folder of `learn` or `evaluate`"),
        ("predict --classifier . --data . --out a.xlsx", "ends in .csv"),
    ],
)
def test_bad_input(refusal, line, message):
    assert message in refusal(line, notes=1)
