import multiprocessing
import os
import subprocess
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch

from ssl_framework import ImageDataModule, View
from ssl_framework.callbacks import KNNMonitor, LastCheckpoint, Stopped, VerdictCheck
from ssl_framework.data import Loader, open_source
from ssl_framework.data.workers import Workers, _for_lanes, default_workers
from ssl_framework.runs.hardware import settings_for_here
from tests.helpers import Hook, assert_identical, fit, state, stop_at, tiny, write_shards


def children():
    return {child.pid for child in multiprocessing.active_children()}


def loader(split, **options):
    return Loader(split, 4, 16, [View(size=16)], training=True, shuffle=True, **options)


def test_a_run_starts_its_workers_once_and_trains_as_without_them(photo_folder):
    others, weights = children(), []
    for count in (0, 2):
        method, data, check = tiny("simclr"), ImageDataModule(photo_folder, 8, num_workers=count), VerdictCheck()
        with patch("os.fork", wraps=os.fork) as fork:
            trainer = fit(method, check, KNNMonitor(), datamodule=data, max_epochs=2, val_check_interval=4)
        weights.append([state(method), trainer.callback_metrics["val/knn_top1"], check.verdict.end])
        assert (fork.call_count, children() - others) == (count, set())
    assert_identical(*weights)


def test_two_passes_can_take_turns_with_the_same_workers(photo_folder):
    whole = open_source(photo_folder).train
    parts, workers = (whole.subset(torch.arange(n, 48, 2)) for n in (0, 1)), Workers([whole.images], 2)
    shared, alone = zip(*((loader(part, workers=workers), list(loader(part))) for part in parts), strict=True)
    assert_identical(list(zip(*shared, strict=True)), list(zip(*alone, strict=True)))


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(name, marks=pytest.mark.slow) for name in ("spawn", "forkserver"))]
)
def test_a_run_saves_when_a_scheduler_signals_every_process(photo_folder, monkeypatch, method):
    def signal_all(trainer, _):
        started = [str(child.pid) for child in set(psutil.Process().children(recursive=True)) - others]
        if trainer.global_step == 1:  # the workers must outlive these, and more steps than they have prepared
            for name in ("TERM", "HUP", "USR1", "INT"):
                subprocess.run(["sh", "-c", f'kill -{name} "$@"', "sh", *started], check=True)
        if trainer.global_step == 8:
            subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", str(os.getpid()), *started], check=True)

    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none=False: method)
    others, alone = set(psutil.Process().children(recursive=True)), tiny("simclr")
    hooks = Hook(on_train_batch_end=signal_all), LastCheckpoint()
    with pytest.raises(Stopped):
        fit(tiny("simclr"), *hooks, datamodule=ImageDataModule(photo_folder, 4, num_workers=1))
    fit(alone, stop_at(8), datamodule=ImageDataModule(photo_folder, 4, num_workers=0))
    assert_identical(torch.load("last.ckpt", weights_only=True)["state_dict"], alone.state_dict())


@pytest.mark.parametrize(
    ("more", "workers", "layout"),
    [
        ({}, 9, {"devices": 8, "num_nodes": 4, "strategy": "ddp"}),
        ({"SLURM_JOB_NAME": "interactive"}, 7, {}),  # salloc: Lightning starts the ranks itself, on this node
        (
            {"TORCHELASTIC_RUN_ID": "1", "LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "16", "SLURM_CPUS_PER_TASK": "64"},
            7,
            {"devices": 8, "num_nodes": 2, "strategy": "ddp"},
        ),
    ],
)
def test_only_ranks_that_srun_started_take_their_cpus_and_nodes_from_slurm(monkeypatch, more, workers, layout):
    job = {"NTASKS": "32", "CPUS_PER_TASK": "10", "NTASKS_PER_NODE": "8", "NNODES": "4"}
    for name, value in ({f"SLURM_{name}": value for name, value in job.items()} | more).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    given = SimpleNamespace(accelerator="cpu", devices="auto", num_nodes=1, strategy="auto", precision=None, plugins=[])
    assert (default_workers(devices=8), settings_for_here(given)) == (workers, layout)


def test_workers_that_shards_cannot_use_are_pointed_out(tmp_path, capsys):
    write_shards(tmp_path / "shards", [30])
    store = open_source(tmp_path / "shards", tmp_path).train.images
    _for_lanes.cache_clear()
    assert [Workers([store], count).count for count in (4, 7)] == [4, 4]
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "are used" in line)
    assert "4 of the 7 are used" in line
