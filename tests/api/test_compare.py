"""`compare`, and what lets features and classifiers travel between commands."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import ssl_framework as sf
from ssl_framework.backbones import build_backbone
from ssl_framework.evaluation.ranking import Contender, recommend
from ssl_framework.reports.formats import text_table
from tests.helpers import TEACHER, VIT, write_folder

pytestmark = pytest.mark.slow


@pytest.fixture
def good():
    return str(sf.export_encoder(build_backbone("small_cnn", 28, widths=[16, 32, 64]), "good")[0].parent)


def test_encoders_are_ranked_on_screen_in_the_file_and_on_the_page(cli, good):
    folder, weak = write_folder(Path("data"), 30), "<b>weak"
    sf.export(TEACHER, weak)
    printed = cli(f"compare --encoder '{weak}' {good} --data {folder} --out out --repeats 2")
    result = json.loads(Path("out/comparison.json").read_text())
    first, second = result["encoders"]
    assert (first["name"], second["name"], result["recommended"], result["samples"]) == (good, weak, good, 180)
    assert second["interval"][0] < second["accuracy"] - first["accuracy"] < second["interval"][1] < 0
    assert first["parameters"] == sum(parameter.numel() for parameter in sf.load_encoder(good).parameters())
    assert f"{first['accuracy']:.1%}" in printed
    page = Path("out/comparison.html").read_text()
    assert "&lt;b&gt;weak" in page
    assert weak not in page


def test_a_narrow_terminal_shows_long_names_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    names = [f"/home/data/experiments/distillation/version_{n}" for n in range(2)]
    lines = text_table(["Encoder", "Accuracy"], [[name, "50.0%"] for name in names]).splitlines()
    assert "".join(names) in "".join(word for line in lines for word in line.split()[:1])


def test_only_training_is_told_that_it_can_go_without_labels(cli, good, tiny_fit):
    folder = write_folder(Path("data"), 10)
    assert "If those aren't classes, train with --data.labels false." in cli(f"{tiny_fit} --data.source {folder}")
    printed = cli(f"evaluate --encoder {good} --data {folder}")
    assert "54 training and 6 held-out images" in printed
    assert "labels false" not in printed


@pytest.mark.parametrize(("speed", "high", "chosen"), [(300, 0.01, "fast"), (120, 0.01, "best"), (300, -0.01, "best")])
def test_a_much_faster_encoder_is_recommended_only_on_a_tie(speed, high, chosen):
    best = Contender("best", 0.8, 0.0, [0.0, 0.0], 8, 1, 32, 100)
    assert recommend([best, Contender("fast", 0.78, -0.02, [-0.05, high], 8, 1, 32, speed)], lead=0.3)[0] == chosen
    assert recommend([best, Contender("fast", 0.78, -0.02, [-0.05, high], 8, 1, 32, speed)], lead=0.03)[0] == best.name


def test_a_features_file_gives_what_its_encoder_gives(good, small_folder):
    sf.embed(good, small_folder, out="f.npz")
    from_file, direct = sf.evaluate(features="f.npz"), sf.evaluate(good, small_folder)
    assert (from_file.split, from_file.headline, from_file.confusion) == ("test", direct.headline, direct.confusion)
    assert sf.audit(features="f.npz", trials=3).gaps == sf.audit(good, small_folder, trials=3).gaps
    first, second = sf.compare([good, "f.npz"], small_folder).encoders
    assert first.accuracy == second.accuracy


def test_features_of_other_images_are_refused(good, small_folder):
    other = sf.embed(good, write_folder(Path("other"), 9))
    with pytest.raises(sf.InputError, match="aren't of the same labelled images"):
        sf.compare([good, other], small_folder)
    first, second = (sf.embed(good, write_folder(Path(split), 9, split=split)) for split in ("train", "val"))
    with pytest.raises(sf.InputError, match=r"features \(2\) and features \(1\) aren't of the same"):
        sf.compare([first, second])


def test_an_encoder_that_learnt_these_labels_is_scored_on_the_others(good, small_folder):
    small = {"model.init_from": good, "model.image_size": 28, "data.batch_size": 8, "trainer.max_epochs": 1}
    run = sf.pretrain("finetune/folder", small_folder / "test/a", labelled=small_folder, overrides=small)
    compared = sf.compare([run, good], small_folder, repeats=1)
    assert (compared.samples, compared.trained_on, compared.protocol) == (18, 0, "test split")
    assert "trained on 48 of the 48" in sf.compare([run, good], small_folder / "train", repeats=1).cautions[-1]


def test_with_few_labels_the_headline_is_cross_validated_and_the_page_shows_the_mistakes(good, small_folder):
    scores = sf.evaluate(good, write_folder(Path("set"), 9), out="out")
    crossed = scores.cross_validation["linear_top1"]
    assert crossed in scores.headline.values()
    assert f"{crossed:.1%}" in next(line for line in str(scores).splitlines() if "%" in line and "top-1" in line)
    assert scores.knn_settings == {"k": scores.train_samples // 6, "temperature": 0.1}
    mistakes = round((1 - scores.linear_top1) * scores.test_samples)
    page = Path("out/evaluation.html").read_text().partition("The largest inferred groups")[0]
    assert page.count("<figure>") == mistakes > 0


def test_patch_features_are_the_encoders_tokens(small_folder):
    encoder = build_backbone(VIT["backbone"], 28, **VIT["backbone_args"]).eval()
    sf.embed(encoder, small_folder, split="test", patches=True, out="f.npz")
    tokens = encoder.forward_tokens(sf.data.open_source(small_folder).val.images / 255)
    with np.load("f.npz") as file:
        torch.testing.assert_close(torch.tensor(file["patches"]), tokens.patches.unflatten(1, (7, 7)))
        torch.testing.assert_close(torch.tensor(file["features"]), tokens.pooled)


@pytest.mark.parametrize("source", ["evaluate", "finetune"])
@pytest.mark.needs("onnx", "onnxscript", "onnxruntime")
def test_a_classifier_exports_to_onnx_with_its_classes(cli, good, small_folder, source):
    if source == "evaluate":
        classifier = "scores"
        sf.evaluate(good, small_folder, out=classifier)
    else:
        small = {"model.init_from": good, "model.image_size": 28, "data.batch_size": 8, "trainer.max_epochs": 1}
        classifier = sf.pretrain("finetune/folder", small_folder, overrides=small).folder
        assert "without its classifier" in cli(f"export --encoder {classifier} --out bare")
    cli(f"export --classifier {classifier} --out model --onnx")
    images = sf.data.open_source(small_folder).val.images / 255
    session = pytest.importorskip("onnxruntime").InferenceSession("model/model.onnx")
    (logits,) = session.run(["logits"], {"images": images.numpy()})
    classes = json.loads(Path("model/config.json").read_text())["classes"]
    sf.predict(classifier, small_folder / "test", out="labels.csv")
    rows = [line.split(",") for line in Path("labels.csv").read_text().splitlines()[1:]]
    assert [classes[number] for number in logits.argmax(1)] == [row[1] for row in rows]
    assert torch.tensor(logits).softmax(1).amax(1).tolist() == pytest.approx([float(row[2]) for row in rows], abs=1e-3)
