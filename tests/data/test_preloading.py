"""`preload` keeps the training images on the device."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ssl_framework import ImageDataModule, View
from ssl_framework.data import Loader, open_source
from ssl_framework.data.stores import Files
from ssl_framework.types import Framing
from tests.helpers import assert_identical, data, fit, tiny

WHOLE, CPU = Framing().with_share(None, whole_image=True), torch.device("cpu")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def loader(folder, **changes):
    views = [View(size=16, crop_scale=(0.25, 1), crop_ratio=(1, 1))]
    usual = Loader(open_source(folder).train, 8, 16, views, True, True, framing=WHOLE, preload_to=CPU)
    return replace(usual, **changes)


def test_small_images_give_the_same_run():
    fit(plain := tiny("insdis-warm"), max_epochs=2)
    fit(preloaded := tiny("insdis-warm"), datamodule=data(preload=True), max_epochs=2)
    assert_identical(preloaded.state_dict(), plain.state_dict())


@on_both
def test_photos_are_decoded_once_at_the_size_that_their_crops_need(photo_folder, monkeypatch, device):
    batches = loader(photo_folder, preload_to=torch.device(device))
    whole = next(iter(Loader(batches.split, 48, 32, framing=WHOLE))).images
    first = list(batches)
    monkeypatch.setattr(Files, "decode", None)
    order = [batch.indices for batch in batches]
    monkeypatch.undo()
    assert_identical([each.cpu() for each in order], [batch.indices for batch in replace(batches, preload_to=None)])
    for batch in first:
        assert batch.images.device.type == device
        assert_identical(batch.images.cpu(), whole[batch.indices.cpu()])
        assert_identical(batch.labels.cpu(), batches.split.labels[batch.indices.cpu()])


def test_another_photo_stands_in_for_an_unreadable_one(photo_folder, tmp_path):
    batches = loader(shutil.copytree(photo_folder, tmp_path / "own"))
    for row in (0, 9):
        Path(batches.split.store.name(row)).write_bytes(b"")
    indices = torch.cat([batch.indices for batch in batches]).tolist()
    assert (len(indices), set(range(48)) - set(indices), len(batches.split.skipped.reasons)) == (48, {0, 9}, 2)


@on_both
@pytest.mark.parametrize(("whole", "limit", "note"), [(False, 1e9, "every epoch"), (True, 0, "aren't preloaded")])
def test_photos_that_cannot_be_kept_load_as_usual(photo_folder, monkeypatch, capsys, whole, limit, note, device):
    monkeypatch.setattr("ssl_framework.data.preloading.MAX_CACHED_BYTES", limit)
    monkeypatch.setattr("ssl_framework.data.preloading._GPU_SHARE", limit)
    losses = []
    for preload in (False, True):
        module = ImageDataModule(photo_folder, 16, num_workers=0, preload=preload)
        trainer = fit(tiny("simclr", whole_image=whole, lr=0), datamodule=module, accelerator=device, devices=1)
        losses.append(trainer.callback_metrics["train/loss"].item())
    assert (losses[1], capsys.readouterr().err.count(note)) == (pytest.approx(losses[0], rel=1e-4), 1)


def test_a_run_on_preloaded_photos_has_workers_and_pictures(tiny_fit, cli, photo_folder, plots):
    printed = cli(f"{tiny_fit} -c gpu --data.source {photo_folder} --whole_image true --data.num_workers 1")
    assert "Going on without CUDA graphs" in printed
    assert not any(word in printed for word in ("every epoch", "Compiling", "Couldn't"))
