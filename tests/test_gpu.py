"""On real GPUs. `make bench-gpu` runs these. Without one, methods/test_fake_cuda.py stands in."""

from pathlib import Path

import pytest
import torch

from ssl_framework import Batch, ImageDataModule, load_encoder
from ssl_framework.callbacks import HealthMonitor, KNNMonitor, LastCheckpoint, OnlineProbe, Pictures, RRMGaps
from tests.commands import RUN, command, logged
from tests.helpers import VARIANTS, fit, photos, stop_at, tiny

pytestmark = pytest.mark.gpu
every_method = pytest.mark.parametrize("variant", VARIANTS)


@every_method
def test_the_objective_agrees_with_the_cpu(variant, monkeypatch):
    monkeypatch.setattr(
        torch, "randint", lambda high, shape, device: torch.zeros(shape, dtype=torch.long, device=device)
    )
    monkeypatch.setattr(torch, "randperm", torch.arange)
    views, losses = tiny(variant).views(photos(8)), []
    for device in ("cpu", "cuda"):
        batch = Batch(None, None, None, views=[view.to(device, torch.float64) for view in views])
        losses.append(tiny(variant).to(device, torch.float64).objective(batch).loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


@every_method
def test_a_step_never_waits_for_the_device(variant):
    method, images = tiny(variant).to("cuda"), photos(8).to("cuda")
    optimizer = method.configure_optimizers()
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            loss = method.objective(Batch(images, None, None, views=method.views(images))).loss
            loss.backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@every_method
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_a_run_with_every_callback_resumes_and_opens_on_a_cpu(variant, precision, photo_folder):
    def run(*more, ckpt_path=None):
        callbacks = OnlineProbe(), KNNMonitor(), HealthMonitor(), RRMGaps(trials=2), Pictures(), LastCheckpoint()
        options = {"accelerator": "cuda", "devices": 1, "precision": precision, "max_epochs": 2, "ckpt_path": ckpt_path}
        datamodule = ImageDataModule(photo_folder, 16, num_workers=0)
        return fit(tiny(variant), *callbacks, *more, datamodule=datamodule, **options)

    run(stop_at(2))
    resumed = run(ckpt_path="last.ckpt")
    assert resumed.global_step == 6
    assert all(resumed.callback_metrics[name].isfinite() for name in ("val/loss", "val/rank", "rrm/rrm_bound"))
    assert load_encoder("last.ckpt")(photos(2) / 255).isfinite().all()


@pytest.mark.gpu(count=2)
def test_two_gpus_learn_with_synchronised_batch_norm():
    result = command("fit -c quickstart -c ddp --trainer.accelerator cuda --trainer.devices 2 --data.batch_size 64")
    assert result.returncode == 0, result.stderr
    assert (list(Path("runs/relic").iterdir()), "Batch norm spans them all" in result.stderr) == ([RUN], True)
    assert logged(RUN)["after/ridge_top1"] > logged(RUN)["before/ridge_top1"] + 0.01
