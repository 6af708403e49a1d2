import warnings

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from ssl_framework import ImageDataModule, SimCLR, register_backbone
from ssl_framework.callbacks import BeforeAfter, CollapseWarning, HealthMonitor, KNNMonitor, LastCheckpoint, OnlineProbe
from ssl_framework.data import Loader
from ssl_framework.evaluation import encode, knn_accuracy, rankme
from ssl_framework.evaluation.comparison import tuned_ridge
from tests.helpers import Hook, data, fit, tiny, trainer, write_folder

NO_AUGMENTATION = {"crop_scale": None, "flip": 0, "jitter": 0, "grayscale": 0, "blur": 0}


@register_backbone
def coarse_pixels():
    return nn.Sequential(nn.AvgPool2d(4), nn.Flatten())


def features(method, datamodule):
    splits = datamodule.splits
    return (encode(method.backbone, Loader(split, 64, method.image_size)) for split in (splits.train, splits.val))


def tuned_accuracy(train, val):
    return (tuned_ridge(train, val.values) == val.labels).double().mean().item()


@pytest.mark.slow
def test_the_probe_comes_close_to_a_converged_solver():
    method = SimCLR(backbone="coarse_pixels", image_size=28, views=NO_AUGMENTATION)
    datamodule = data(4000, 1000, batch_size=100)
    metrics = fit(
        method, OnlineProbe(), datamodule=datamodule, max_epochs=8, check_val_every_n_epoch=8
    ).callback_metrics
    train, val = features(method, datamodule)
    solver = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(train.values, train.labels)
    assert metrics["val/probe_top1"].item() == pytest.approx(solver.score(val.values, val.labels), abs=0.015)


def test_logged_scores_are_those_of_the_unaugmented_features():
    method, datamodule, probe, scores = tiny("relic"), data(64, 37), OnlineProbe(), BeforeAfter()
    untrained = tuned_accuracy(*features(method, datamodule))
    metrics = fit(method, probe, KNNMonitor(k=3), HealthMonitor(), scores, datamodule=datamodule).callback_metrics
    train, val = features(method, datamodule)
    hits = probe.head.eval()(val.values).topk(5).indices == val.labels[:, None]
    assert metrics["val/probe_top1"].item() == pytest.approx(hits[:, 0].sum().item() / 37)
    assert metrics["val/probe_top5"].item() == pytest.approx(hits.sum().item() / 37)
    assert metrics["val/knn_top1"].item() == pytest.approx(knn_accuracy(train, val, k=3))
    assert metrics["val/rank"].item() == pytest.approx(rankme(val.values), rel=1e-4)
    assert (scores.before["ridge_top1"], scores.after["ridge_top1"]) == (untrained, tuned_accuracy(train, val))


def test_unlabelled_images_train_beside_labelled_ones():
    datamodule, probe = data(32), OnlineProbe()
    datamodule.splits.train.labels[3:] = -1  # so some batches have no label at all
    metrics = fit(tiny("simclr"), probe, KNNMonitor(), BeforeAfter(), datamodule=datamodule).callback_metrics
    assert probe.head.weight.isfinite().all()
    assert {"val/probe_top1", "val/knn_top1"} <= metrics.keys()


def test_without_labels_the_classifiers_step_aside(small_folder, capsys):
    datamodule = ImageDataModule(small_folder, 16, labels=False)
    metrics = fit(tiny("simclr"), OnlineProbe(), KNNMonitor(), HealthMonitor(), datamodule=datamodule).callback_metrics
    assert {name for name in metrics if name.startswith("val/")} == {"val/loss", "val/rank", "val/spread"}
    assert capsys.readouterr().err.count("the data has no labels") == 1


def test_two_classes_have_no_top5(tmp_path):
    datamodule = ImageDataModule(write_folder(tmp_path / "pets", 10, classes="ab"), 8)
    metrics = fit(tiny("simclr"), OnlineProbe(), datamodule=datamodule).callback_metrics
    assert [name for name in metrics if name.startswith("val/probe")] == ["val/probe_top1"]


def test_a_probe_is_not_scored_on_classes_that_it_never_learnt(small_folder, capsys):
    fit(tiny("simclr"), OnlineProbe(), LastCheckpoint())
    other = ImageDataModule(small_folder, 8)
    (metrics,) = trainer(OnlineProbe(), KNNMonitor()).validate(tiny("simclr"), other, "last.ckpt", verbose=False)
    assert metrics.keys() == {"val/loss", "val/knn_top1"}
    assert "hasn't been trained on these classes" in capsys.readouterr().err


def test_a_probe_starts_afresh_for_another_method():
    probe = OnlineProbe()
    for _ in range(2):
        fit(tiny("simclr"), probe)
    assert probe.head.norm.num_batches_tracked == 4


def test_knn_runs_every_n_epochs_and_on_the_last():
    measured = []
    record = Hook(on_validation_end=lambda t, _: measured.append("val/knn_top1" in t.logged_metrics))
    forget = Hook(on_validation_start=lambda t, _: t.logged_metrics.pop("val/knn_top1", None))
    fit(tiny("simclr"), KNNMonitor(every_n_epochs=2), forget, record, max_epochs=3)
    assert measured == [False, True, True]


def test_only_a_constant_encoder_raises_the_warning():
    method = SimCLR(backbone="small_cnn", image_size=28)
    with warnings.catch_warnings():
        warnings.simplefilter("error", CollapseWarning)
        trainer(HealthMonitor()).validate(method, data(val=64), verbose=False)
    with torch.no_grad():
        method.backbone.net[-1][1].weight.zero_()
        method.backbone.net[-1][1].bias.uniform_()
    with pytest.warns(
        CollapseWarning, match=r"rank 1.0 and spread 0.000\. If that lasts, lower lr or lengthen the warm-up\.$"
    ):
        trainer(HealthMonitor()).validate(method, data(), verbose=False)
