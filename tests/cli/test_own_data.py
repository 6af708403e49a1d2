"""`fit` on what people have: few labels, many channels, and a trained encoder to start from."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from ssl_framework import BYOL, ImageDataModule, export_encoder, load_encoder
from ssl_framework.callbacks import KNNMonitor, LastCheckpoint, OnlineProbe, RRMGaps
from ssl_framework.data import Loader
from ssl_framework.evaluation import encode, knn_accuracy
from tests.commands import RUN, checkpoint, logged
from tests.helpers import VARIANTS, any_classes, assert_identical, fashion, fit, tiny

pytestmark = pytest.mark.slow


def test_the_probe_knn_and_rrm_learn_from_the_labelled_set_alone():
    train, val = fashion().train, fashion().val
    np.savez("many.npz", images=train.images[1000:1064, 0], labels=np.arange(64) % 3)
    np.savez(
        "few.npz",
        x_train=train.images[:300, 0],
        y_train=train.labels[:300],
        x_test=val.images[:300, 0],
        y_test=val.labels[:300],
    )
    method, audit, watched = (
        tiny("simclr", lr=0.01),
        RRMGaps(trials=2),
        ImageDataModule("many.npz", 32, labelled="few.npz"),
    )
    metrics = fit(method, OnlineProbe(), KNNMonitor(), audit, datamodule=watched).callback_metrics
    assert (len(watched.splits.train), len(watched.classes), len(watched.splits.val)) == (64, 10, 364)

    known, unseen = (encode(method.backbone, Loader(s.subset(torch.arange(300)), 100, 16)) for s in (train, val))
    solver = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(*known)
    assert metrics["val/probe_top1"].item() == pytest.approx(solver.score(*unseen), abs=0.04)
    assert metrics["val/knn_top1"].item() == pytest.approx(knn_accuracy(known, unseen))
    assert audit.audit.as_dict()["train_samples"] == 300

    alone = tiny("simclr", lr=0.01)
    fit(alone, datamodule=ImageDataModule("many.npz", 32, labels=False))
    assert_identical(method.state_dict(), alone.state_dict())


def test_a_labelled_folder_beside_photos(cli, tiny_fit, photo_folder, small_folder):
    flags = f"--data.source {photo_folder}/train/a --data.batch_size 4 --data.num_workers 0"
    assert "6 of its images are held out" in cli(f"{tiny_fit} {flags} --data.labelled {small_folder}/train")
    cli(f"validate --ckpt_path {RUN}")
    assert logged(Path("runs/relic-validate/version_0"))["val/probe_top1"] == logged(RUN)["val/probe_top1"]


@pytest.mark.parametrize("given_in", ["flags", "config", "section"])
def test_manifests_are_opened_as_data_and_not_as_configs(cli, tiny_fit, small_folder, given_in):
    sources = {"source": "many.csv", "labelled": "few.tsv", "validation": "unseen.csv"}
    photos = sorted(small_folder.glob("train/*/*"))
    for start, name in enumerate(sources.values()):
        rows = [("path", "label"), *((photo, photo.parent.name) for photo in photos[start::3])]
        with Path(name).open("w", newline="") as file:
            csv.writer(file, "excel" if name.endswith(".csv") else "excel-tab").writerows(rows)
    Path("data.yaml").write_text(yaml.safe_dump({"data": sources} if given_in == "config" else sources))
    flags = " ".join(f"--data.{key} {name}" for key, name in sources.items())
    given = {"flags": flags, "config": "-c data.yaml", "section": "--data data.yaml"}[given_in]
    cli(re.sub(r"--data.source \S+", given, tiny_fit) + " --data.batch_size 4 --data.num_workers 0")
    saved = yaml.safe_load((RUN / "config.yaml").read_text())["data"]
    assert {key: saved[key] for key in sources} == {key: str(Path(name).absolute()) for key, name in sources.items()}
    cli(f"validate --ckpt_path {RUN}")
    assert logged(Path("runs/relic-validate/version_0"))["val/probe_top1"] == logged(RUN)["val/probe_top1"]


def test_without_labels_one_line_says_so(cli, tiny_fit):
    assert cli(f"{tiny_fit} -c rrm --data.labels false").count(" off") == 1
    assert {
        name for name in logged(RUN) if name.startswith(("val/loss", "val/rank", "val/probe", "val/knn", "rrm"))
    } == {"val/loss", "val/rank"}


def bands(count, channels):
    grey = fashion().train.images[: count * channels, 0].numpy().astype(np.uint16)
    return np.moveaxis(grey.reshape(count, channels, 28, 28), 1, 3) * np.arange(16, 16 - channels, -1, dtype=np.uint16)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "colorization"])  # it refuses all but RGB
def test_every_method_trains_on_five_channels_with_their_own_statistics(variant):
    labelled = {"images": bands(10, 5), "labels": np.arange(10) % 2}
    np.savez("bands.npz", **{f"{s}_{k}": v for s in ("train", "test") for k, v in labelled.items()})
    changes = any_classes(variant)
    if "teacher" in VARIANTS[variant][1]:
        export_encoder(tiny("simclr", channels=5).backbone, "teacher")
        changes["teacher"] = "teacher"
    method = tiny(variant, channels=5, image_size=32 if variant == "amdim" else 28, **changes)
    fit(method, datamodule=ImageDataModule("bands.npz", 8, value_range=[0, 4080]))
    values = torch.tensor(bands(10, 5) / 4080).flatten(0, 2).float()
    for name, value in method.state_dict().items():
        if name.endswith((".mean", ".std")):
            torch.testing.assert_close(value.flatten(), getattr(values, name.rpartition(".")[2])(0), atol=0.02, rtol=0)


def test_channels_statistics_and_range_travel_with_the_encoder(cli, tiny_fit, plots):
    np.save("bands.npy", bands(32, 2))
    cli(f"{tiny_fit} --data.source bands.npy --model.channels 2 --model.image_size 28 --data.value_range '[0, 4080]'")
    cli(f"export --encoder {RUN} --out exported")
    cli("embed --encoder exported --data bands.npy --out out.npz")
    images = torch.tensor((bands(32, 2) / 16).round() / 255).float().permute(0, 3, 1, 2)
    torch.testing.assert_close(
        torch.tensor(np.load("out.npz")["features"]), load_encoder(RUN)(images), atol=0.01, rtol=0
    )


@pytest.mark.parametrize("backbone", ["resnet18", "timm/test_vit", "torchvision/squeezenet1_1", "wide_resnet16_4"])
def test_one_channel_in_any_kind_of_backbone(backbone):
    method = tiny("simclr", backbone=backbone, backbone_args={"mean": [0.4], "std": [0.2]}, channels=1, image_size=32)
    np.save("two.npy", fashion().train.images[:2])
    fit(method, datamodule=ImageDataModule("two.npy", 2))
    assert method.backbone.mean.flatten().tolist() == pytest.approx([0.4])


def test_a_new_run_starts_from_an_encoder_and_outlives_its_file(cli, tiny_fit):
    fit(tiny("simclr"), LastCheckpoint())
    start = load_encoder("last.ckpt").state_dict()
    method = BYOL(init_from=Path("last.ckpt"), hidden_dim=8, dim=8)
    assert_identical([method.backbone.state_dict(), method.target.network[0].state_dict()], [start, start])
    assert all(module.training for module in method.modules())
    measured = tiny("simclr", init_from="last.ckpt", own_statistics=True)
    fit(measured)
    assert measured.backbone.mean.flatten().tolist() == pytest.approx(
        [fashion().train.images[:32].float().mean().item() / 255] * 3, abs=0.01
    )

    cli(f"{tiny_fit} --model.backbone resnet50 --model.init_from last.ckpt --model.lr 0")
    assert_identical(checkpoint(RUN)["state_dict"]["backbone.net.0.0.weight"], start["net.0.0.weight"])
    Path("last.ckpt").unlink()
    cli(f"fit --ckpt_path {RUN} --trainer.max_epochs 3")
    assert load_encoder(RUN.with_name("version_1")).dim == 16
