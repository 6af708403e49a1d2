"""Files that a release wrote must open in every later one. Never write them again.

format-1.ckpt is the run of format-1.yaml, stopped by SIGTERM after step 6 of 12. export-1/ is its export, less the
files that we never read. Its views leave nothing to chance, so that a release may draw its random numbers otherwise.
"""

import shutil
from pathlib import Path

import pytest
import torch

from ssl_framework import MoCo, load_encoder
from tests.commands import checkpoint, logged
from tests.helpers import assert_identical, fashion

HERE = Path(__file__).parent
FEATURES = [0.17788, 0.17107, 0.07356, 0.08277]
FINAL_LOSS = 3.40321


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
    run = Path("runs/old/version_0")
    run.mkdir(parents=True)
    shutil.copy(HERE / "format-1.ckpt", run / "last.ckpt")
    shutil.copy(HERE / "format-1.yaml", run / "config.yaml")
    cli("fit --name old --ckpt_path last")
    resumed = checkpoint(run)
    assert resumed["global_step"] == resumed["callbacks"]["OnlineProbe"]["head"]["norm.num_batches_tracked"] == 12
    assert logged(run)["train/loss"] == pytest.approx(FINAL_LOSS, rel=1e-3)
