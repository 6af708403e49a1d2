"""The callbacks that keep training right: EMA, the divergence guard and the last checkpoint."""

import math
import platform
import resource
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from ssl_framework.callbacks import EMAUpdate, LastCheckpoint, MemoryReuse
from ssl_framework.errors import DivergenceError
from tests.helpers import VARIANTS, Hook, assert_identical, data, fit, tiny


class MyEMA(EMAUpdate):
    def on_train_batch_start(self, *_):
        pass


def assert_follows(method, decays, *callbacks, **options):
    """The target must equal the average of the online weights after each optimiser step, with these decays."""
    online, history = [*method.backbone.parameters()], {}
    online += [
        p
        for name in ("projector", "head", "patch_head")
        if hasattr(method, name)
        for p in getattr(method, name).parameters()
    ]

    def record(trainer, _):
        history[trainer.global_step] = torch.cat([p.detach().flatten().double() for p in online])

    fit(method, *callbacks, Hook(on_train_start=record, on_train_batch_end=record), **options)
    assert len(history) == len(decays) + 1
    expected = history[0]
    for step, decay in enumerate(decays, start=1):
        expected = decay * expected + (1 - decay) * history[step]
    actual = torch.cat([p.flatten().double() for p in method.target.parameters()])
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if getattr(tiny(name), "target", None)])
@pytest.mark.parametrize(("accumulate", "steps"), [(1, 8), (3, 4)])
def test_one_ema_update_per_optimiser_step_along_the_cosine(variant, accumulate, steps):
    decays = [1 - (1 - 0.5) * (math.cos(math.pi * k / steps) + 1) / 2 for k in range(steps)]
    decays = [0.5 + 0.5 * k / steps for k in range(steps)] if variant == "ijepa" else decays  # its paper's is a line
    assert_follows(tiny(variant, ema_decay=[0.5, 1.0]), decays, max_epochs=2, accumulate_grad_batches=accumulate)


@pytest.mark.parametrize("given", [[EMAUpdate], [MyEMA], [EMAUpdate, MyEMA], [EMAUpdate, EMAUpdate]])
def test_exactly_one_updater_runs_and_it_is_the_users(given):
    assert_follows(tiny("byol"), [0.7] * 4, *(kind(decay=0.7) for kind in given))


def poisoned(method, steps):
    def poison(_, __, output):
        return output * math.nan if method.training and method.global_step in steps else output

    method.projector.register_forward_hook(poison)
    return method


def test_a_lasting_nan_stops_the_run_within_the_epoch():
    method = poisoned(tiny("simclr"), range(3, 1000))
    with pytest.raises(DivergenceError, match="NaN or infinite for 20 steps"):
        fit(method, datamodule=data(200, batch_size=2), log_every_n_steps=10)
    assert method.global_step == 30


@pytest.mark.parametrize(
    "saver", [LastCheckpoint, lambda: LastCheckpoint(every_n_steps=2), lambda: ModelCheckpoint(".", save_last=True)]
)
def test_nan_spares_the_last_good_checkpoint(saver):
    with pytest.raises(DivergenceError, match="Earlier checkpoints are untouched"):
        fit(poisoned(tiny("byol"), [5]), saver(), max_epochs=3)
    checkpoint = torch.load("last.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 4
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


def test_last_is_the_newest_even_when_the_best_is_older():
    method = tiny("simclr")
    worsening = Hook(on_validation_epoch_end=lambda t, m: m.log("score", -float(t.current_epoch)))
    fit(method, worsening, ModelCheckpoint(".", "best", monitor="score", mode="max"), LastCheckpoint(), max_epochs=3)
    assert torch.load("best.ckpt", weights_only=True)["global_step"] == 4
    assert_identical(torch.load("last.ckpt", weights_only=True)["state_dict"], method.state_dict())


def test_a_fast_dev_run_saves_nothing():
    fit(tiny("simclr"), LastCheckpoint(), fast_dev_run=True)
    assert not list(Path().iterdir())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's allocator")
def test_a_large_tensor_needs_no_fresh_pages_during_training():
    def page_faults():
        for _ in range(8):  # lets the heap settle
            torch.ones(2**24)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        torch.ones(2**24)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults = []
    fit(tiny("simclr"), MemoryReuse(), Hook(on_train_epoch_end=lambda *_: faults.append(page_faults())))
    assert faults[0] < 10
