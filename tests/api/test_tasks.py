"""Segmentation, anomalies and regression, from a source to an exported model."""

import csv
import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import ssl_framework as sf
from ssl_framework.backbones import build_backbone
from ssl_framework.callbacks import VerdictCheck
from ssl_framework.data import open_source
from ssl_framework.data.targets import Asked
from ssl_framework.evaluation import patches
from ssl_framework.evaluation.heads import detector
from tests.helpers import TEACHER, TINY, VIT, Hook, fashion, fit, require_hub, stop_at, tiny
from tests.scenes import part, scene, write_parts, write_prices, write_scenes

SIZE = {"image_size": 64}


@pytest.fixture(autouse=True, scope="module")
def small_bank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detector, "BANK", 1500)
        yield


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def prices(tmp_path_factory):
    return write_prices(tmp_path_factory.mktemp("prices") / "all")


@pytest.fixture(scope="module")
def models(scenes, parts, prices, tmp_path_factory):
    """For each task: its model, that model's folder, and its data."""
    sources, root = {"segment": scenes, "anomaly": parts, "regress": prices[0]}, tmp_path_factory.mktemp("models")
    return {
        task: (sf.learn(data, encoder=TEACHER, out=root / task), root / task, data) for task, data in sources.items()
    }


def mean_iou(found, truths):
    guess, truth = (np.concatenate([np.asarray(each).ravel() for each in side]) for side in (found, truths))
    return metrics.jaccard_score(truth[truth != 255], guess[truth != 255], average="macro")


def test_a_segmentations_score_is_that_of_its_saved_models_masks(models):
    model, folder, data = models["segment"]
    found = sf.predict(folder, data, split="test")
    truths = [Image.open(path.replace("images", "masks")) for path in found.paths]
    assert (model.task, found.mask_classes, model.scored["samples"]) == ("segment", ["ground", "disc", "<b>box"], 6)
    assert mean_iou(found.masks, truths) == pytest.approx(model.score, abs=2e-3)
    assert model.interval[0] < model.score > max(0.75, model.plain) > model.baseline
    page = (folder / "learning.html").read_text()
    assert ("The worst images" in page, "&lt;b&gt;box" in page, "<b>box" in page) == (True, True, False)


def test_a_mask_has_its_images_own_size_and_orientation(models):
    (image, mask), exif = scene(40, (83, 61)), Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save("turned.jpg", exif=exif, quality=95)
    (found,) = sf.predict(models["segment"][0], "turned.jpg").masks
    assert (found.shape, found.dtype) == ((61, 83), np.uint8)
    assert mean_iou([found], [mask]) > 0.7


@pytest.mark.slow
def test_a_large_image_is_tiled_only_if_it_shows_more(scenes):
    require_hub("facebook/dinov2-small")
    model = sf.learn(scenes, image_size=(70, 98))
    pieces = [[np.asarray(each) for each in scene(20 + n)] for n in range(16)]
    mosaic, truth = (
        np.vstack([np.hstack(kind[n : n + 4]) for n in range(0, 16, 4)]) for kind in zip(*pieces, strict=True)
    )
    enlarged, its_truth = scene(20, (256, 192))
    found = sf.predict(model, [Image.fromarray(mosaic), enlarged])
    assert found.tiled.tolist() == [True, False]
    assert min(mean_iou(found.masks[:1], [truth]), mean_iou(found.masks[1:], [its_truth])) > 0.7
    assert "1 large image" in str(found)
    shrunk = sf.predict(model, Image.fromarray(mosaic), tiled=False)
    assert mean_iou(shrunk.masks, [truth]) < mean_iou(found.masks[:1], [truth])


def test_written_masks_are_a_source_and_namesakes_keep_their_own(models, cli):
    for n, folder in enumerate(("a", "b")):
        Path("new", folder).mkdir(parents=True)
        scene(n)[0].save(f"new/{folder}/=same.png")
    assert "out_masks/" in cli(f"predict --classifier {models['segment'][1]} --data new --out out.csv")
    rows, found = (
        list(csv.DictReader(Path("out.csv").read_text().splitlines())),
        sf.predict(models["segment"][0], "new", out="folder"),
    )
    assert [np.array_equal(Image.open(row["mask"]), mask) for row, mask in zip(rows, found.masks, strict=True)] == [
        True
    ] * 2
    assert not np.array_equal(*found.masks)
    targets = open_source("folder/predictions.csv", needs_labels=True, asked=Asked()).targets
    assert targets.masks.classes == found.mask_classes


@pytest.mark.parametrize(
    "damage", [lambda file: file.unlink(), lambda file: Image.open(file).resize((9, 9)).save(file)]
)
def test_a_bad_mask_is_named_before_anything_is_encoded(scenes, damage, monkeypatch):
    shutil.copytree(scenes.parent, "own")
    damage(Path("own/masks/13.png"))
    monkeypatch.delattr(patches.Patches, "grids")
    with pytest.raises(sf.InputError, match=r"masks/13\.png"):
        sf.learn("own/scenes.csv", encoder=TEACHER)


def test_a_folder_of_masks_is_cross_validated_with_a_transformer_in_tiles_and_little_memory(monkeypatch):
    write_scenes("all", 10, 0).unlink()
    Path("all/images/3.png").write_bytes(b"broken")
    monkeypatch.setattr(patches, "KEPT_BYTES", 1)
    monkeypatch.setattr("ssl_framework.evaluation.heads.segmenter.steps_for", lambda images: 60)
    encoder = build_backbone(VIT["backbone"], 32, **VIT["backbone_args"])
    model = sf.learn("all", encoder=encoder, image_size=32, tiles=2, out="model")
    assert (model.scored["protocol"], model.scored["samples"], model.image_size) == ("cross-validated", 9, 60)
    assert "2 x 2 tiles" in model.choices["look"]
    assert "choices" not in str(model)
    assert mean_iou(sf.predict("model", scene(50)[0]).masks, [scene(50)[1]]) > 0.7


def test_anomalies_are_scored_located_and_decided(models):
    model, folder, data = models["anomaly"]
    found = sf.predict(folder, data, split="test")
    truth = np.array(["spot" in path for path in found.paths])
    assert (model.task, model.labelled_images, model.baseline) == ("anomaly", 24, 0.5)
    assert metrics.roc_auc_score(truth, found.scores) == pytest.approx(model.score) == 1
    assert model.interval[0] < 1
    assert found.classes == ["anomalous" if score > 1 else "normal" for score in found.scores]
    assert model.figures["false_alarms"] == pytest.approx((found.scores[~truth] > 1).mean())
    masks = [np.asarray(part(int(Path(path).stem), own)[1]) > 0 for path, own in zip(found.paths, truth, strict=True)]
    expected = metrics.roc_auc_score(np.ravel(masks), np.ravel(list(found.maps)))
    assert model.figures["pixel_auroc"] == pytest.approx(expected, abs=2e-3)
    assert min(expected, model.figures["aupro"]) > 0.85


def test_test_images_have_no_say_in_the_threshold(models, parts, capsys):
    alone = sf.learn(parts / "train", encoder=TEACHER, out="model")
    assert "Task: anomaly, learnt from the images of the class 'good' alone" in capsys.readouterr().err
    assert math.isnan(alone.score)
    assert "There is no score" in str(alone)
    assert "nan" not in str(alone) + re.sub(r'src="[^"]*"', "", Path("model/learning.html").read_text())
    for n, file in enumerate(Path(shutil.copytree(parts, "other"), "test/good").iterdir()):
        part(n, True)[0].save(file)
    new = [part(100 + n, False)[0] for n in range(60)]
    scores = [
        sf.predict(each, new).scores for each in (models["anomaly"][0], sf.learn("other", encoder=TEACHER), alone)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)
    assert max((each > 1).mean() for each in scores) <= 0.15
    looser = sf.learn(parts / "train/good", encoder=TEACHER, task="anomaly", false_alarms=0.5)
    assert 0.25 < (sf.predict(looser, new).scores > 1).mean() < 0.75


def test_a_detectors_memory_is_bounded_and_keeps_a_rare_normal_look(monkeypatch):
    monkeypatch.setattr(detector, "BANK", 200)
    monkeypatch.setattr(detector, "_FIRST_IMAGES", 10)
    monkeypatch.setattr(patches, "KEPT_BYTES", 1)
    images = np.stack([part(n, is_defective=n < 3)[0] for n in range(80)])
    model = sf.learn(images, encoder=TEACHER, task="anomaly", **SIZE)
    assert len(model._fitted.heads[0].bank) == 200
    without = sf.learn(images[3:], encoder=TEACHER, task="anomaly", **SIZE)
    known, unknown = (sf.predict(each, images[:3]).scores for each in (model, without))
    assert (2 * known < unknown).all()


def test_too_few_good_parts_for_the_rate_of_false_alarms_are_pointed_out(models, parts):
    rows = (f"{parts}/train/good/{n:03}.png,good,{n // 3}" for n in range(24))
    Path("shots.csv").write_text("\n".join(["path,label,group", *rows]))
    few = sf.evaluate(TEACHER, "shots.csv", **SIZE)
    assert "That rate needs 19 different normal parts or scenes, and there are 8," in " ".join(str(few).split())
    assert "That rate" not in " ".join(str(models["anomaly"][0]).split())


def test_the_normal_class_can_be_named_among_others(parts):
    with pytest.raises(sf.InputError, match="Name the normal one"):
        sf.evaluate(TEACHER, parts / "test", task="anomaly")
    scores = sf.evaluate(TEACHER, parts / "test", normal="good", **SIZE)
    assert (scores.task, scores.headline["anomalies"], scores.train_samples) == ("anomaly", 8, 12)
    assert scores.score == scores.image_auroc > 0.9


def test_prices_are_amounts_with_intervals(models, prices):
    (model, folder, data), truth = models["regress"], prices[1][80:]
    found = sf.predict(folder, data, split="test", out="prices.csv")
    assert (model.task, model.baseline, found.classes) == ("regress", 0, None)
    assert metrics.r2_score(truth, found.values) == pytest.approx(model.score, abs=1e-3)
    assert model.score > 0.8
    held = (found.intervals[:, 0] <= truth) & (truth <= found.intervals[:, 1])
    assert held.mean() == pytest.approx(model.figures["coverage"])
    rows = list(csv.DictReader(Path("prices.csv").read_text().splitlines()))
    assert list(rows[0]) == ["path", "value", "low", "high", "unfamiliar"]
    assert [float(row["value"]) for row in rows] == pytest.approx(found.values)


@pytest.mark.parametrize(
    "spell",
    ["{:.2f}".format, "${:,.0f}".format, "{:.3e}".format, lambda x: f"{x:_.2f} €".replace(".", ",").replace("_", ".")],
)
def test_amounts_are_read_as_people_write_them(spell):
    table, truth = write_prices("all", 40, 10, spell)
    assert open_source(table, asked=Asked()).val.amounts.numpy() == pytest.approx(truth[30:], rel=1e-3)


@pytest.mark.parametrize(
    ("labels", "are_amounts"),
    [
        (np.arange(60) % 30, False),
        (np.arange(60) % 5 + 1, False),
        (np.arange(60) % 30 * 17 + 1000, False),
        (np.arange(60) % 41 + 18, True),
        (np.arange(60) % 4 / 3, True),
        (np.arange(60) % 5 / 2 - 1, True),
    ],
)
def test_numbers_are_classes_or_amounts_unless_the_task_is_given(labels, are_amounts):
    source = fashion().train.images[:60], labels
    assert bool(open_source(source, asked=Asked()).targets) == are_amounts
    assert not open_source(source, asked=Asked("classify")).targets
    splits = open_source(source, asked=Asked("regress"))
    assert sorted(torch.cat([splits.train.amounts, splits.val.amounts]).tolist()) == pytest.approx(sorted(labels))


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("regress", {"task": "segment"}, "no masks"),
        ("regress", {"task": "regression"}, "Did you mean 'regress'"),
        ("regress", {"false_alarms": 0.1}, "is for anomalies"),
        ("regress", {"tiles": 2}, "no use for `tiles`"),
        ("anomaly", {"task": "regress"}, "'good', which isn't a number"),
        ("anomaly", {"normal": "god"}, "Did you mean 'good'"),
        ("anomaly", {"false_alarms": 5}, "between 0 and 1"),
        ("anomaly", {"task": "classify"}, "only one class"),
        ("segment", {"student": "small_cnn"}, "distill/patches"),
    ],
)
def test_what_does_not_suit_the_data_is_refused(models, task, options, message):
    with pytest.raises(sf.InputError, match=message):
        sf.learn(models[task][2], encoder=TEACHER, **options)


@pytest.mark.parametrize("task", ["segment", "anomaly", "regress"])
def test_evaluate_gives_learns_plain_score_and_compare_ranks_by_it(models, task, cli):
    model, _, data = models[task]
    assert f"Task: {task}" in cli(f"evaluate --encoder {TEACHER} --data {data} --out scores")
    saved = json.loads(Path("scores/evaluation.json").read_text())
    assert (saved["task"], saved["score"]) == (task, pytest.approx(model.plain, abs=1e-4))
    assert len(sf.predict("scores", data, split="test").paths) == saved["test_samples"]
    blind = sf.load_encoder(TEACHER)
    for parameter in blind.parameters():
        parameter.detach().zero_()
    ranking = sf.compare([blind, TEACHER], data, out="ranking")
    best, worst = ranking.encoders
    assert (ranking.task, best.name, best.score) == (task, TEACHER, pytest.approx(model.plain, abs=1e-4))
    assert worst.interval[0] <= worst.difference == pytest.approx(worst.score - best.score)


def test_stored_features_serve_a_regression_but_no_task_on_patches(models):
    features = sf.embed(TEACHER, models["regress"][2])
    assert sf.evaluate(features, checks=False).score == pytest.approx(models["regress"][0].plain, abs=1e-4)
    with pytest.raises(sf.InputError, match="no patches"):
        sf.evaluate(features, task="anomaly")


@pytest.mark.slow
@pytest.mark.needs("onnx", "onnxscript", "onnxruntime")
@pytest.mark.parametrize("task", ["segment", "anomaly", "regress"])
def test_the_readme_of_an_onnx_export_gives_the_answers_of_predict(models, task, monkeypatch):
    model, folder, data = models[task]
    found, names = sf.predict(model, data, split="test"), {}
    monkeypatch.chdir(sf.export(classifier=folder, out="exported", onnx=True).folder.absolute())
    for code in re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL):
        exec(code, names)
    outputs = names["encode"](torch.stack([names["preprocess"](path) for path in found.paths[:3]]))
    if task == "segment":
        masks = torch.nn.functional.interpolate(torch.tensor(outputs), (48, 64), mode="bilinear").argmax(1)
        assert (masks.numpy() == np.stack(found.masks[:3])).mean() > 0.999
    else:
        assert outputs[0] == pytest.approx((found.scores if task == "anomaly" else found.values)[:3], rel=2e-3)


@pytest.mark.parametrize(("task", "title"), [("segment", "mIoU"), ("anomaly", "Image AUROC"), ("regress", "R²")])
def test_the_verdict_of_a_run_is_in_the_tasks_score(models, task, title):
    settings = {f"model.{name}": value for name, value in (TINY | {"image_size": 32}).items()}
    settings |= {"data.batch_size": 8, "data.num_workers": 0, "trainer.max_epochs": 1}
    run = sf.pretrain(
        "simclr/folder", fashion().train.images[200:232], labelled=str(models[task][2]), overrides=settings
    )
    assert (run.verdict.task, title in str(run.verdict)) == (task, True)
    assert run.verdict.end == pytest.approx(sf.evaluate(run, models[task][2], checks=False).score, abs=0.02)


@pytest.mark.slow
@pytest.mark.needs("onnx", "onnxscript", "onnxruntime")
@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_parts_of_different_shapes_keep_their_proportions_in_predict_and_in_onnx(kind, monkeypatch):
    sizes = [(72, 60), (40, 120), (90, 45), (64, 64)]
    Path("good").mkdir()
    for n in range(12):
        part(n, False)[0].resize(sizes[n % 3]).save(f"good/{n}.png")
    resnet = build_backbone("torchvision/resnet18", 48)
    encoder = resnet if kind == "resnet" else build_backbone(VIT["backbone"], 16, **VIT["backbone_args"])
    model, names = sf.learn("good", encoder=encoder, task="anomaly", out="model"), {}
    new = [part(50 + n, n % 2)[0].resize(size) for n, size in enumerate(sizes)]
    found = sf.predict("model", new)
    assert "own proportions" in model.choices["look"]
    assert [each.shape[::-1] for each in found.maps] == sizes
    monkeypatch.chdir(sf.export(classifier=model, out="exported", onnx=True).folder.absolute())
    for code in re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[::-1]:
        exec(code, names)
        if "encode" in names:
            inputs = [names["preprocess"](np.asarray(each))[None] for each in new]
            assert len({each.shape for each in inputs}) > 2
            assert [names["encode"](each)[0].item() for each in inputs] == pytest.approx(found.scores, rel=5e-3)


def test_a_label_that_is_no_number_keeps_the_classes_and_is_named(capsys):
    splits = open_source(
        (fashion().train.images[:60], [*(f"{n % 29}.5" for n in range(58)), "other", "other"]), asked=Asked()
    )
    assert (len(splits.classes), "'other' is no number" in capsys.readouterr().err) == (30, True)


def test_prices_that_seldom_repeat_never_become_classes():
    images, prices = fashion().train.images, [str(5000 + 700 * n) for n in range(40)]
    splits = open_source((images[:12], [*prices[:11], prices[0]]), asked=Asked())
    assert torch.cat([splits.train.amounts, splits.val.amounts]).sum() == 12 * 5000 + 700 * 55
    with pytest.raises(sf.InputError, match="'POA', which isn't a number"):
        open_source((images[:41], [*prices, "POA"]), asked=Asked())


def test_a_sample_keeps_the_rare_anomalies():
    source = fashion().train.images[:600], ["bad" if n % 100 == 0 else "good" for n in range(600)]
    splits = open_source(source, asked=Asked(normal="good")).sample(20)
    assert (len(splits.train), splits.train.amounts.sum() + splits.val.amounts.sum()) == (20, 6)


def test_masks_as_a_separate_validation_source_are_refused(scenes):
    with pytest.raises(sf.InputError, match="takes no masks"):
        open_source(fashion().train.images[:20], labelled=scenes, validation=scenes, asked=Asked())


def test_a_resumed_run_has_a_verdict_unless_a_mask_was_corrected(scenes, capsys):
    table = Path(shutil.copytree(scenes.parent, "own"), scenes.name)

    def verdict(*callbacks, **options):
        data, check = sf.ImageDataModule(fashion().train.images[:32], 8, labelled=table), VerdictCheck()
        trainer = fit(tiny("simclr"), check, *callbacks, datamodule=data, max_epochs=2, **options)
        return trainer, check.verdict

    verdict(stop_at(4))[0].save_checkpoint("half.ckpt")
    assert verdict(ckpt_path="half.ckpt")[1].task == "segment"
    scene(30)[1].save("own/masks/12.png")
    assert verdict(ckpt_path="half.ckpt")[1] is None
    assert "There will be no verdict" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["found", "train"])
def test_predictions_among_the_data_are_neither_photos_nor_true_masks(models, name, capsys):
    write_scenes("all", 10, 0).unlink()
    found = sf.predict(models["segment"][0], "all", out=f"all/{name}.csv")
    assert sf.predict(models["anomaly"][0], "all", out="all/odd.csv").paths == found.paths
    assert sf.predict(models["segment"][0], "all", out=f"all/{name}.csv").paths == found.paths
    for source, expected in (("all", scene(0)[1]), (f"all/{name}.csv", found.masks[0])):
        masks = open_source(source, needs_labels=True, asked=Asked()).targets.masks
        assert np.array_equal(masks.read(found.paths[0], (48, 64)), expected)
    assert "give that file as the data" not in capsys.readouterr().err


def test_predictions_do_not_replace_true_masks(models, monkeypatch):
    Path("train_masks").mkdir()
    scene(0)[1].save("train_masks/0.png")
    found = sf.predict(models["segment"][0], scene(0)[0])
    monkeypatch.delattr("ssl_framework.api.predicting._of_patches")
    for write in (found.save, lambda out: sf.predict(models["segment"][0], scene(0)[0], out=out)):
        with pytest.raises(sf.InputError, match="train_masks, which has other images"):
            write("train.csv")
    assert [file.name for file in Path("train_masks").iterdir()] == ["0.png"]


def test_the_summary_of_masks_gives_each_classs_share_of_the_pixels(models):
    found = sf.predict(models["segment"][0], [scene(0)[0], scene(1)[0]])
    assert re.search(rf"disc +2 +{(np.stack(found.masks) == 1).mean():.1%}", str(found))


def test_good_images_alone_give_a_model_without_a_score_and_no_ranking(parts, cli, monkeypatch):
    for command, stem in (("learn", "learning"), ("evaluate", "evaluation")):
        printed = cli(f"{command} --encoder {TEACHER} --data {parts}/train/good --task anomaly --out {command}")
        page = re.sub(r'src="[^"]*"', "", Path(command, f"{stem}.html").read_text())
        for text in (" ".join(printed.split()), page):
            assert "There is no score. To measure one, give both normal and anomalous images to test on." in text
            assert not re.search(r"\bnan\b|AUROC|held-out|95% interval", text)
        assert json.loads(Path(command, f"{stem}.json").read_text())["score"] is None
    monkeypatch.delattr(patches.Patches, "grids")
    with pytest.raises(sf.InputError, match=r"find anomalies, and .*good has none"):
        sf.compare([TEACHER, TEACHER], parts / "train/good", task="anomaly")


@pytest.mark.parametrize("task", ["segment", "anomaly", "regress"])
def test_an_encoder_that_ends_with_nan_is_never_called_better(models, prices, task, capsys):
    def diverge(_, method):
        next(method.encoder.parameters()).data.fill_(math.nan)

    data, check = sf.ImageDataModule(fashion().train.images[200:216], 8, labelled=models[task][2]), VerdictCheck()
    fit(tiny("simclr"), Hook(on_train_end=diverge), check, datamodule=data, limit_val_batches=0)
    if task == "regress":
        assert "The last encoder gives NaN" in capsys.readouterr().err
        assert check.verdict.end == pytest.approx(
            metrics.r2_score(prices[1][80:], [prices[1][:80].mean()] * 40), abs=1e-4
        )
        assert not check.verdict.beats_baseline
    else:
        assert "There is no verdict. The encoder gives NaN" in capsys.readouterr().err
        assert (check.verdict, list(Path().rglob("verdict.json"))) == (None, [])
