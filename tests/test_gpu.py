"""On real GPUs, which `make test-gpu` runs. tests/training/test_step.py checks on a CPU what it can of these."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from ssl_framework import Batch, ImageDataModule, load_encoder
from ssl_framework.callbacks import HealthMonitor, KNNMonitor, LastCheckpoint, OnlineProbe, Pictures, RRMGaps
from tests.commands import RUN, command, logged
from tests.helpers import UNLIKE, VARIANTS, Hook, any_classes, data, fit, photos, ready, stop_at, tiny

every_method = pytest.mark.parametrize("variant", VARIANTS)


@contextmanager
def drawn_on_the_cpu():
    """A GPU's generator gives other numbers for the same seed."""

    def on_the_cpu(draw):
        return lambda *args, device=None, **kwargs: draw(*args, **kwargs).to(device)

    draws = {name: on_the_cpu(getattr(torch, name)) for name in ("rand", "randint", "randperm", "randn")}
    torch.manual_seed(0)
    with (
        patch.multiple(torch, **draws, randn_like=lambda x: draws["randn"](x.shape).to(x)),
        patch.object(torch.Tensor, "uniform_", lambda x, low, high: x.copy_(low + (high - low) * torch.rand(x.shape))),
    ):
        yield


def objective_on(device, dtype, variant):
    torch.manual_seed(0)
    method, numbers = ready(variant), torch.arange(8, device=device)
    views = [view.to(device, dtype) for view in method.views(photos(8))]
    if hasattr(method, "patch_views"):  # a GPU augments every patch, and a CPU only the chosen ones
        method.patch_views = lambda patches: [patches]
    with drawn_on_the_cpu():
        return method.to(device, dtype).objective(Batch(None, numbers, numbers, views=views)).loss.item()


@every_method
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", torch.float32, 1e-3), pytest.param("cuda", torch.float64, 1e-6, marks=pytest.mark.gpu)],
)
def test_the_objective_agrees_with_float64_on_a_cpu(variant, device, dtype, tolerance):
    reference = objective_on("cpu", torch.float64, variant)
    assert objective_on(device, dtype, variant) == pytest.approx(reference, rel=tolerance)


@every_method
@pytest.mark.gpu
def test_a_step_never_waits_for_the_device(variant):
    def watch(trainer, _):  # the first steps allocate, and show their loss
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step in (2, 3) else "default")

    method = tiny(variant)
    method.on_train_batch_end = lambda *args, end=method.on_train_batch_end: (end(*args), allow_waiting())
    try:
        options = {"accelerator": "cuda", "devices": 1, "limit_val_batches": 0, "datamodule": data(64)}
        assert fit(method, Hook(on_train_batch_start=watch), OnlineProbe(), **options).global_step > 4
    finally:
        allow_waiting()


def allow_waiting():
    torch.cuda.set_sync_debug_mode("default")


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
        ("cpu", "--trainer.max_epochs 1 --model.backbone_args.widths [8,16,32,64] --trainer.callbacks.max_samples 500"),
        pytest.param("cuda", "", marks=pytest.mark.gpu(count=2)),
    ],
)
def test_two_devices_learn_with_synchronised_batch_norm(device, smaller):
    devices = f"--trainer.accelerator {device} --trainer.devices 2"
    result = command(f"fit -c quickstart -c ddp {devices} --data.batch_size 64 {smaller}")
    assert result.returncode == 0, result.stderr
    assert (list(Path("runs/relic").iterdir()), "Batch norm spans them all" in result.stderr) == ([RUN], True)
    assert logged(RUN)["after/ridge_top1"] > logged(RUN)["before/ridge_top1"] + 0.01
