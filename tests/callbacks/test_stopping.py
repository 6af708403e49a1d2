"""Signals, full disks and kills during a write."""

import gc
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pytorch_lightning.callbacks import ModelCheckpoint

from ssl_framework import InputError
from ssl_framework.callbacks import LastCheckpoint, OnlineProbe, Stopped
from ssl_framework.callbacks.checkpoints import StopRequest
from ssl_framework.callbacks.progress import ProgressBar
from tests.helpers import UNLIKE, Hook, assert_identical, fit, tiny

pytestmark = pytest.mark.slow


def train(variant, seen, signal_in_batch=None, ckpt_path=None, **options):
    """Three epochs of four batches. `seen` collects each batch's images."""
    method, probe = tiny(variant), OnlineProbe()

    def before_batch(trainer, method, batch, _):
        if len(seen) == signal_in_batch:
            signal.raise_signal(signal.SIGTERM)
        seen.append(batch.indices.tolist())

    watcher = Hook()
    watcher.on_train_batch_end = lambda trainer, method, _, batch, index: before_batch(trainer, method, batch, index)
    fit(method, probe, watcher, LastCheckpoint(), max_epochs=3, ckpt_path=ckpt_path, **options)
    return method.state_dict(), probe.head.state_dict()


def assert_survives(variant, batches, **options):
    expected_order, order, path = [], [], None
    expected = train(variant, expected_order, **options)
    for batch in batches:
        if batch >= len(order):
            with pytest.raises(Stopped, match="143"):
                train(variant, order, batch, path, **options)
            path = "last.ckpt"
    assert_identical(train(variant, order, ckpt_path=path, **options), expected)
    assert order == expected_order


@pytest.mark.parametrize("variant", UNLIKE)  # test_methods.py resumes every method within an epoch
def test_sigterm_within_an_epoch_repeats_and_skips_nothing(variant):
    assert_survives(variant, [5])


@settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(
    batches=st.lists(st.integers(0, 8), min_size=2, max_size=4).map(sorted),
    accumulate_grad_batches=st.integers(1, 2),
    loop=st.sampled_from([{}, {"limit_val_batches": 0}, {"val_check_interval": 2}, {"check_val_every_n_epoch": 2}]),
)
def test_any_series_of_stops_gives_the_unbroken_run(batches, accumulate_grad_batches, loop):
    assert_survives("moco-v1", batches, accumulate_grad_batches=accumulate_grad_batches, **loop)


def test_a_signal_during_validation_saves_the_epoch(capsys):
    handler = signal.getsignal(signal.SIGINT)
    interrupt = Hook(on_validation_start=lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Stopped, match="130"):
        fit(tiny("simclr"), interrupt, LastCheckpoint(), max_epochs=3)
    assert torch.load("last.ckpt", weights_only=True)["global_step"] == 4
    assert "trainer.fit(..., ckpt_path=" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_signal_in_the_last_step_lets_the_run_finish():
    assert_identical(train("simclr", [], signal_in_batch=11), train("simclr", []))


def test_a_signal_counts_while_min_epochs_holds_off_another_stop():
    impatient = Hook(
        on_train_batch_end=lambda t, _: (setattr(t, "should_stop", True), signal.raise_signal(signal.SIGTERM))
    )
    with pytest.raises(Stopped):
        fit(tiny("simclr"), impatient, LastCheckpoint(), min_epochs=2, max_epochs=3)
    assert torch.load("last.ckpt", weights_only=True)["global_step"] == 1


def test_ctrl_c_that_also_kills_the_reader_of_the_output():
    program = """
import signal, sys
from ssl_framework.callbacks.checkpoints import StopRequest
StopRequest().listen([signal.SIGINT])
sys.stdin.read()
signal.raise_signal(signal.SIGINT)
print("the progress bar", flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", program], start_new_session=True, **pipes) as process:
        process.stdout.close()
    assert process.returncode == 0


def test_only_a_deliberate_second_ctrl_c_stops_at_once(monkeypatch):
    request = StopRequest()
    request.listen([signal.SIGINT])
    try:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        later = time.monotonic() + 2
        monkeypatch.setattr(time, "monotonic", lambda: later)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    finally:
        request.close()


@contextmanager
def file_size_limit():
    """Gives a function that has the system refuse large writes from then on, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("saver", [LastCheckpoint, lambda: ModelCheckpoint(".", "last", enable_version_counter=False)])
def test_a_full_disk_leaves_the_previous_checkpoint(saver):
    with file_size_limit() as fill_disk, pytest.raises(InputError, match=r"last\.ckpt.*earlier file is whole"):
        fit(
            tiny("byol"), Hook(on_train_epoch_start=lambda t, _: t.current_epoch and fill_disk()), saver(), max_epochs=3
        )
    assert torch.load("last.ckpt", weights_only=True)["global_step"] == 4
    assert [path.name for path in Path().iterdir()] == ["last.ckpt"]


def test_a_kill_during_a_write_leaves_the_previous_file():
    program = """
import resource, signal
from ssl_framework.storage.atomic import write_atomically
write_atomically("file", "old")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel now kills the process at the 1,000th byte
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_atomically("file", "new" * 1000)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGXFSZ
    assert (Path("file").read_text(), Path(".partial.file").stat().st_size) == ("old", 1000)


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_batch_end"])
def test_a_run_that_fails_prints_nothing_when_it_is_collected(hook, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with pytest.raises(ZeroDivisionError):
        fit(tiny("simclr"), ProgressBar(), Hook(**{hook: lambda *_: 1 / 0}), enable_progress_bar=True)
    assert capsys.readouterr().out.endswith("\n")  # so the error starts on its own line
    gc.collect()
    assert capsys.readouterr() == ("", "")
