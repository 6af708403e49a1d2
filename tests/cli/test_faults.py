"""Faults of disks, terminals and command lines, none of which may cost a result or pass unnoticed."""

import os
import pty
import resource
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import ssl_framework as sf
from ssl_framework import InputError
from ssl_framework.callbacks import LastCheckpoint, Stopped
from ssl_framework.cli import commands, main
from ssl_framework.data import Loader, open_source, stores, workers
from ssl_framework.data.splits import MIN_COUNT
from ssl_framework.evaluation.arrays import ARRAYS, read_features_file
from tests.commands import RUN
from tests.helpers import Hook, assert_identical, fit, pixel_features, tiny, write_folder

pytestmark = pytest.mark.slow


@pytest.fixture
def checkpoint():
    fit(tiny("simclr"), LastCheckpoint(), max_epochs=1)
    return Path("last.ckpt")


def damage(file):
    """Overwrite some bytes in the middle of the archive's largest member."""
    with zipfile.ZipFile(file) as archive:
        member = max(archive.infolist(), key=lambda member: member.file_size * ("pkl" not in member.filename))
    with Path(file).open("r+b") as opened:
        opened.seek(member.header_offset + 200 + member.file_size // 2)
        opened.write(b"\1\2\3\4")


def test_a_file_that_is_damaged_inside_is_refused(refusal, checkpoint, small_folder):
    np.savez("f.npz", **dict(zip(ARRAYS, pixel_features(), strict=True)))
    sf.embed(checkpoint, small_folder, out="e.npz")
    assert isinstance(read_features_file("f.npz")["train_features"], np.memmap)
    for file in (checkpoint, "f.npz", "e.npz"):
        damage(file)
    lines = f"evaluate --encoder last.ckpt --data {small_folder}", "fit --ckpt_path last.ckpt", "rrm --features f.npz"
    for line in (*lines, "evaluate --features e.npz"):
        assert "has changed since it was written" in refusal(line)


def test_a_checkpoint_without_checksums_loads(checkpoint):
    content = torch.load(checkpoint, weights_only=True)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(content, "plain.ckpt")
    assert_identical(sf.load_encoder("plain.ckpt").state_dict(), sf.load_encoder(checkpoint).state_dict())


def test_jobs_that_overlap_get_a_folder_each():
    with commands._claimed(Path("runs/rrm")) as first, commands._claimed(Path("runs/rrm")) as second:
        (second / "rrm.json").touch()
    assert (first.name, [path.name for path in Path("runs/rrm").iterdir()]) == ("version_0", ["version_1"])


def test_an_unwritable_folder_is_found_before_the_work(refusal):
    Path("runs").touch()
    assert "Can't write runs" in refusal("rrm --features nowhere.npz")
    assert "Choose another --out" in refusal("rrm --features nowhere.npz --out /proc/results")


def test_an_interrupted_evaluation_leaves_no_old_classifier(checkpoint, small_folder, monkeypatch):
    scores = sf.evaluate(checkpoint, small_folder, out="out", checks=False)
    monkeypatch.setattr(
        "ssl_framework.reports.evaluation.save_classifier", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        scores.save("out")
    with pytest.raises(InputError, match="no whole classifier"):
        sf.predict("out", small_folder)


def test_an_export_clears_what_a_killed_one_left(checkpoint):
    for folder in ("out/.partialab_3xk9z", "out/.partial results"):
        Path(folder).mkdir(parents=True)
    sf.export(checkpoint, "out")
    assert [path.name for path in Path("out").glob(".*")] == [".partial results"]


def test_a_class_whose_name_is_no_unicode_is_drawn(cli, tiny_fit, plots):
    write_folder(Path("set"), 12, ["a", os.fsdecode(b"caf\xe9")])
    assert "Leaving out" not in cli(f"{tiny_fit} --data.source set --trainer.max_epochs 1")
    assert (RUN / "embedding.png").is_file()
    assert sf.evaluate(RUN, "set", out="out").classes == sf.diagnose(RUN, "set", out="out").classes


def test_a_picture_that_cannot_be_drawn_costs_only_itself(cli, tiny_fit, monkeypatch):
    for module, name in (
        ("reports.pictures", "embedding"),
        ("callbacks.rrm", "overview"),
        ("loggers.folder", "curves"),
    ):
        monkeypatch.setattr(f"ssl_framework.{module}.{name}", lambda *_: 1 / 0)
    printed = cli(f"{tiny_fit} -c rrm --trainer.max_epochs 1")
    assert all(f"picture {name!r}: division by zero" in printed for name in ("embedding", "rrm", "curves"))
    assert (RUN / "last.ckpt").is_file()
    assert (RUN / "rrm.json").is_file()


@pytest.mark.parametrize("under_nohup", [False, True])
def test_sighup_saves_and_stops_unless_it_is_ignored(under_nohup):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if under_nohup else signal.SIG_DFL)
    hang_up = Hook(
        on_train_batch_start=lambda trainer, _: trainer.global_step == 1 and signal.raise_signal(signal.SIGHUP)
    )
    try:
        fit(tiny("simclr"), hang_up, LastCheckpoint(), max_epochs=1)
        status = 0
    except Stopped as stop:
        status = stop.code
    finally:
        signal.signal(signal.SIGHUP, before)
    step = torch.load("last.ckpt", weights_only=True)["global_step"]
    assert (status, step) == ((0, 4) if under_nohup else (129, 2))


def test_a_run_outlives_its_terminal_long_enough_to_save(tiny_fit):
    terminal, its_end = pty.openpty()
    line = (
        f"exec {sys.executable} -m ssl_framework {tiny_fit} --trainer.max_epochs 9999 <>{os.ttyname(its_end)} >&0 2>&0"
    )
    with subprocess.Popen(line, shell=True, start_new_session=True) as job:
        try:
            while not (RUN / "last.ckpt").is_file():
                os.read(terminal, 4096)
            os.close(terminal)
            assert job.wait(120) == 128 + signal.SIGHUP
        finally:
            job.kill()
            os.close(its_end)


def test_workers_without_shared_memory_give_the_same_batches(photo_folder, capsys):
    batches = Loader(open_source(photo_folder).train, 16, 64, num_workers=1)
    expected, limits = [batch.images for batch in batches], resource.getrlimit(resource.RLIMIT_FSIZE)
    workers._tell_of_full_shared_memory.cache_clear()
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # shared memory is a file
    try:
        found = [batch.images for batch in batches]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_identical(found, expected)
    assert capsys.readouterr().err.count("--shm-size") == 1


def test_a_flag_that_does_nothing_is_pointed_out(cli, checkpoint, small_folder):
    printed = cli(f"embed --encoder last.ckpt --backbone resnet18 --data other --data={small_folder} --out f.npz")
    assert "Ignoring --backbone for last.ckpt" in printed
    assert "--data is given 2 times" in printed
    recipe = "--recipe supervised/cifar10-memorize --model.image_size 8 --data.batch_size 48 --trainer.max_epochs 1"
    printed = cli(f"rrm {recipe} --trainer.max_time 00:00:01:00 --data {small_folder} --eta 0.2 --trials 1")
    assert (printed.count("Ignoring"), "Ignoring --trainer.max_time" in printed) == (1, True)


@pytest.mark.needs("webdataset")
def test_nesting_without_end_and_unknown_addresses_get_a_message(refusal, tiny_fit, checkpoint):
    nested = "[" * 2000 + "]" * 2000
    Path("deep.yaml").write_text(f"model: {nested}")
    assert "nested over" in refusal("fit -c deep.yaml")
    assert "must be a dict" in refusal(f"{tiny_fit} --model.backbone_args '{nested}'")
    assert "must be a dict" in refusal(f"embed --encoder last.ckpt --data x --out f.npz --backbone_args '{nested}'")
    assert "'pipe:aws s3 cp s3://bucket/{0..3}.tar -'" in refusal(
        f"{tiny_fit} --data.source 's3://bucket/{{0..3}}.tar'"
    )
    assert "pipe:COMMAND" in refusal(f"{tiny_fit} --data.source unknown://bucket/0.tar")


def test_max_samples_reads_only_its_sample(checkpoint, monkeypatch):
    write_folder(Path("set"), 300, "ab")
    read, decode = set(), stores.decode
    monkeypatch.setattr(stores, "decode", lambda path, decoding: read.add(path) or decode(path, decoding))
    assert sf.evaluate(checkpoint, "set", max_samples=30).train_samples == 30
    assert 60 <= len(read) <= 63 + MIN_COUNT  # and the first looks at the images, and at their depth


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("evaluate", "24 train and 8 val images, with 2 classes ('a', 'b'). Not used: test (4)."),
        ("compare", "24 train and 8 val images, with 2 classes ('a', 'b'). Not used: test (4)."),
        ("rrm", "24 train and 8 val images, with 2 classes ('a', 'b'). Not used: test (4)."),
        ("diagnose", "24 train, 8 val and 4 test images, with 2 classes ('a', 'b')."),
        ("embed --out f.npz --split val", "8 val images, with 2 classes ('a', 'b'). Not used: test (4), train (24)."),
    ],
)
def test_a_command_first_says_what_it_understood(checkpoint, capsys, command, line):
    for part, count in (("train", 12), ("val", 4), ("test", 2)):
        write_folder(Path("set", part), count, "ab")
    main(f"{command} --encoder last.ckpt --data set".split())
    assert capsys.readouterr().err.splitlines()[0] == f"Data: set has {line}"
