"""Files that a release wrote must open in every later one. Never write them again.

format-1.ckpt is the run of format-1.yaml, stopped by SIGTERM after step 6 of 12. export-1/ is its export, less the
files that we never read. Its views leave nothing to chance, so that a release may draw its random numbers otherwise.
head-1.safetensors is the head that `evaluate` fitted to that export. bank-1.ckpt is the tiny PIRL after step 3 of 4,
and agent-1.ckpt is the run of agent-1.yaml after step 6 of 8. held-out-1.ckpt is a finished `Supervised` run on a
folder without splits, which that release divided by position. Its data.source has been made relative.
"""

import shutil
from pathlib import Path

import pytest
import torch

from ssl_framework import PIRL, R2D2, ImageDataModule, MoCo, Supervised, evaluate, load_encoder
from ssl_framework.data import open_source
from tests.commands import checkpoint, logged
from tests.helpers import assert_identical, data, fashion, fit, tiny, trainer, write_folder
from tests.released.resuming import HERE, resume

FEATURES = [0.17788, 0.17107, 0.07356, 0.08277]
FINAL_LOSS = 3.40321
HELD_OUT_LOSS = 1.088699
HELD_OUT_SUMS = [85986, 160845, 178797, 131919, 78105, 95088, 375951, 326709, 97806]


def test_it_gives_the_features_that_it_gave():
    images, saved = fashion().val.images[:1] / 255, torch.load(HERE / "format-1.ckpt", weights_only=True)
    assert saved["ssl_framework"]["format"] == 1
    assert load_encoder(HERE / "format-1.ckpt")(images)[0].tolist() == pytest.approx(FEATURES, abs=1e-4)
    assert_identical(MoCo.load_from_checkpoint(HERE / "format-1.ckpt").state_dict(), saved["state_dict"])


def test_its_export_gives_them_too():
    assert load_encoder(HERE / "export-1")(fashion().val.images[:1] / 255)[0].tolist() == pytest.approx(
        FEATURES, abs=1e-4
    )


def test_it_resumes_with_its_config_to_where_the_unbroken_run_ended(cli):
    run = resume(cli, "format-1")
    resumed = checkpoint(run)
    assert resumed["global_step"] == resumed["callbacks"]["OnlineProbe"]["head"]["norm.num_batches_tracked"] == 12
    assert logged(run)["train/loss"] == pytest.approx(FINAL_LOSS, rel=1e-3)


def test_its_classifier_gives_the_labels_that_it_gave(cli):
    shutil.copytree(HERE / "export-1", "classifier")
    shutil.copy(HERE / "head-1.safetensors", "classifier/head.safetensors")
    cli("predict --classifier classifier --data fashion-mnist-sample --split test --out labels.csv")
    _, classes, confidences = zip(
        *(row.split(",") for row in Path("labels.csv").read_text().splitlines()[1:4]), strict=True
    )
    assert classes == ("Bag", "Coat", "Trouser")
    assert list(map(float, confidences)) == pytest.approx([0.5755, 0.6438, 0.9160], abs=1e-3)


def test_a_memory_bank_opens_and_resumes():
    saved = torch.load(HERE / "bank-1.ckpt", weights_only=True)["state_dict"]
    assert_identical(PIRL.load_from_checkpoint(HERE / "bank-1.ckpt").state_dict(), saved)
    fit(method := tiny("pirl"), datamodule=data(16), max_epochs=2, ckpt_path=HERE / "bank-1.ckpt")
    assert (method.bank.vectors != saved["bank.vectors"]).any(1).sum() == 8  # the last batch's slots


@pytest.mark.needs("ale_py", "gymnasium")
def test_an_agent_opens_and_resumes(cli):
    saved = torch.load(HERE / "agent-1.ckpt", weights_only=True)
    assert_identical(R2D2.load_from_checkpoint(HERE / "agent-1.ckpt").state_dict(), saved["state_dict"])
    frames = fashion().val.images[:4, 0].repeat(1, 2, 2)[None, :, :36, :36] / 255
    features = load_encoder(HERE / "agent-1.ckpt")(frames)[0].tolist()
    assert features == pytest.approx([0.3451, 1.9480, 0, 1.5738, 0, 0, 2.1684, 0.1594], abs=1e-3)
    resumed = checkpoint(resume(cli, "agent-1"))
    assert [optimizer["state"][0]["step"] for optimizer in resumed["optimizer_states"]] == [8, 8]
    assert resumed["ssl_framework"]["agent_steps"] > saved["ssl_framework"]["agent_steps"]


def test_a_run_that_held_images_out_by_position_keeps_its_split(cli):
    write_folder(Path("set"), 30, "abc")
    saved = torch.load(HERE / "held-out-1.ckpt", weights_only=True)
    saved["ssl_framework_run"]["settings"]["data.source"] = str(Path("set").absolute())
    torch.save(saved, "old.ckpt")
    options = "--data.source set --data.batch_size 16 --trainer.accelerator cpu"
    assert "by position" in cli(f"validate --ckpt_path old.ckpt {options} --name old")
    assert logged(Path("runs/old-validate/version_0"))["val/loss"] == pytest.approx(HELD_OUT_LOSS, abs=1e-5)
    assert (
        evaluate("old.ckpt", "set", checks=False).confusion
        == evaluate("old.ckpt", by_position(), checks=False).confusion
    )

    cli(f"fit --ckpt_path old.ckpt {options} --trainer.max_epochs 5 --name on")
    for file in ("old.ckpt", "runs/on/version_0/last.ckpt"):  # the rule is handed on, and needs no command line
        images = ImageDataModule("set", 16)
        trainer().validate(Supervised.load_from_checkpoint(file), images, ckpt_path=file, verbose=False)
        assert images.splits.val.images.flatten(1).sum(1).tolist() == HELD_OUT_SUMS


def by_position():
    splits = open_source("set", by_name=False)
    assert splits.val.images.flatten(1).sum(1).tolist() == HELD_OUT_SUMS
    parts = {"train": splits.train, "val": splits.val}
    return {f"{part}_{key}": getattr(split, key) for part, split in parts.items() for key in ("images", "labels")}
