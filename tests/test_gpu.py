"""On real GPUs, which `make bench-gpu` runs. Each test also runs on the CPU, so that it can't break unnoticed."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from ssl_framework import Batch, ImageDataModule, load_encoder
from ssl_framework.callbacks import HealthMonitor, KNNMonitor, LastCheckpoint, OnlineProbe, Pictures, RRMGaps
from tests.commands import RUN, command, logged
from tests.helpers import UNLIKE, VARIANTS, any_classes, fit, photos, ready, stop_at, tiny

every_method = pytest.mark.parametrize("variant", VARIANTS)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@contextmanager
def drawn_on_the_cpu():
    """A GPU's generator gives other numbers for the same seed."""

    def on_the_cpu(draw):
        return lambda *args, device=None, **kwargs: draw(*args, **kwargs).to(device)

    draws = {name: on_the_cpu(getattr(torch, name)) for name in ("rand", "randint", "randperm", "randn")}
    torch.manual_seed(0)
    with patch.multiple(torch, **draws, randn_like=lambda x: draws["randn"](x.shape).to(x)):
        yield


@contextmanager
def waiting_forbidden(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


@every_method
@every_device
def test_the_objective_agrees_with_the_cpu(variant, device):
    def loss_on(device):
        method, numbers = ready(variant).to(device, torch.float64), torch.arange(8, device=device)
        if hasattr(method, "patch_views"):  # a GPU augments every patch, and a CPU only the chosen ones
            method.patch_views = lambda patches: [patches]
        batch = Batch(None, numbers, numbers, views=[view.to(device, torch.float64) for view in views])
        with drawn_on_the_cpu():
            return method.objective(batch).loss.item()

    views = ready(variant).views(photos(8))
    assert loss_on(device) == pytest.approx(loss_on("cpu"), rel=1e-6)


@every_method
@every_device
def test_a_step_never_waits_for_the_device(variant, device):
    method, images, numbers = ready(variant).to(device), photos(8).to(device), torch.arange(8, device=device)
    optimizer = method.configure_optimizers()

    def step():
        loss = method.objective(Batch(images, numbers, numbers, views=method.views(images))).loss
        loss.backward()
        optimizer.step()
        return loss

    first = step()  # moves the augmentations to the device
    with waiting_forbidden(device):
        second = step()
    assert second.isfinite()
    assert second != first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "device", "precision"),
    [(variant, "cpu", "bf16-mixed") for variant in UNLIKE]  # a rehearsal: test_methods.py covers the CPU
    + [
        pytest.param(variant, "cuda", precision, marks=pytest.mark.gpu)
        for variant in VARIANTS
        for precision in ("32-true", "bf16-mixed", "16-mixed")
    ],
)
def test_a_run_with_every_callback_resumes_and_opens_on_a_cpu(variant, device, precision, photo_folder):
    def run(*more, ckpt_path=None):
        callbacks = OnlineProbe(), KNNMonitor(), HealthMonitor(), RRMGaps(trials=2), Pictures(), LastCheckpoint()
        options = {"accelerator": device, "devices": 1, "precision": precision, "max_epochs": 2, "ckpt_path": ckpt_path}
        datamodule = ImageDataModule(photo_folder, 14, num_workers=0)
        return fit(tiny(variant, **any_classes(variant)), *callbacks, *more, datamodule=datamodule, **options)

    run(stop_at(2))
    resumed = run(ckpt_path="last.ckpt")
    assert resumed.global_step == 6
    assert all(resumed.callback_metrics[name].isfinite() for name in ("val/loss", "val/rank", "rrm/rrm_bound"))
    assert load_encoder("last.ckpt")(photos(2) / 255).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "smaller"),
    [
        ("cpu", "--trainer.max_epochs 1 --model.backbone_args.widths [8,16,32,64]"),
        pytest.param("cuda", "", marks=pytest.mark.gpu(count=2)),
    ],
)
def test_two_devices_learn_with_synchronised_batch_norm(device, smaller):
    devices = f"--trainer.accelerator {device} --trainer.devices 2"
    result = command(f"fit -c quickstart -c ddp {devices} --data.batch_size 64 {smaller}")
    assert result.returncode == 0, result.stderr
    assert (list(Path("runs/relic").iterdir()), "Batch norm spans them all" in result.stderr) == ([RUN], True)
    assert logged(RUN)["after/ridge_top1"] > logged(RUN)["before/ridge_top1"] + 0.01
