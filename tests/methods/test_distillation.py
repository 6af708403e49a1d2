"""What is particular to distillation: the frozen teacher, the head's start, and the cache."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader

from ssl_framework import ImageDataModule, InputError, export_encoder, load_encoder
from ssl_framework.augment import UNAUGMENTED
from ssl_framework.backbones import build_backbone
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.data.loader import loader_for
from ssl_framework.evaluation import encode
from tests.commands import checkpoint, command
from tests.helpers import TEACHER, VIT, assert_identical, data, fit, photos, state, tiny, trainer, write_folder


def cached_by(datamodule, method=None, **options):
    """The method's cached features after a step, and how many images the teacher encoded."""
    method, sizes = method or tiny("distill"), []
    method.teacher.encoder.register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    fit(method, datamodule=datamodule, max_steps=1, limit_val_batches=0, **options)
    return method._cached, sum(sizes)


def parts():
    return sorted(Path.home().rglob("[!.]*.safetensors"))


@pytest.mark.parametrize("variant", ["distill", "distill-patches"])
def test_the_teacher_stays_as_it_was_and_out_of_the_checkpoint(variant):
    method = tiny(variant)
    before = state(method.teacher.encoder)
    fit(method, LastCheckpoint())
    assert_identical(method.teacher.encoder.state_dict(), before)
    assert not any(module.training for module in method.train().teacher.encoder.modules())
    assert not any(key.startswith("teacher") for key in checkpoint(Path())["state_dict"])


def test_the_teacher_has_its_own_size_and_statistics_and_takes_a_grey_students_images():
    method = tiny("distill", channels=1, teacher_size=20, teacher_args={"mean": [0.1], "std": [0.7]})
    images = photos(3, 16, 16)[:, :1] / 255
    resized = F.interpolate(images, 20, mode="bicubic", antialias=True).clamp(0, 1).expand(-1, 3, -1, -1)
    torch.testing.assert_close(method.teacher(images), load_encoder(TEACHER).net((resized - 0.1) / 0.7).mean((2, 3)))


@pytest.mark.parametrize("cache", [True, False])
def test_a_student_that_is_the_teacher_starts_with_next_to_no_loss(cache):
    torch.manual_seed(1)
    export_encoder(build_backbone(VIT["backbone"], 28, **VIT["backbone_args"]), "vit")
    same = {"teacher": "vit", "init_from": "vit", "image_size": 28, "views": [UNAUGMENTED], "lr": 0.0, "cache": cache}
    fitted = fit(tiny("distill", **same), datamodule=data(128, batch_size=32))
    assert fitted.callback_metrics["val/direction"] < 0.05  # a random head gives about 1


def test_a_vit_learns_a_convolutional_teachers_patches():
    method = tiny("distill-patches", **VIT | {"lr": 0.3})
    (before,) = trainer().validate(method, data(), verbose=False)
    assert (
        fit(method, max_epochs=25, check_val_every_n_epoch=25).callback_metrics["val/patches"]
        < 0.5 * before["val/patches"]
    )


def test_the_cache_holds_each_images_features_and_is_computed_once(photo_folder):
    def folder():
        return ImageDataModule(photo_folder, 8, num_workers=0)

    (first, encoded), (second, encoded_again), teacher = cached_by(folder()), cached_by(folder()), load_encoder(TEACHER)
    assert (encoded, encoded_again) == (48, 0)
    assert_identical(second, first)
    torch.testing.assert_close(first, encode(teacher, loader_for(teacher, folder().splits.train, num_workers=0)).values)


def test_a_larger_run_adds_to_a_smaller_runs_cache():
    (few, encoded), (everything, added) = cached_by(data(max_images=10)), cached_by(data())
    assert (encoded, added) == (10, 22)
    assert_identical(few, everything[data().splits.train.sample_order()[:10].sort().values])


def test_another_teacher_size_weight_precision_or_image_gets_another_cache():
    root = write_folder(Path("photos/train"), 6, "ab", enlarge=True).parent

    def encoded(method=None, **options):
        return cached_by(ImageDataModule(root, 4, labels=False, num_workers=0), method, **options)[1]

    retrained = tiny("distill")
    next(retrained.teacher.encoder.parameters()).add_(0.1)
    assert [encoded(), encoded(tiny("distill", image_size=24)), encoded(precision="64-true")] == [12, 0, 12]
    assert encoded(tiny("distill", teacher_size=20)) == encoded(retrained) == 12
    assert encoded(tiny("distill", teacher_args={"crop_share": 0.5})) == 12
    Image.new("L", (140, 140)).save(root / "train/a/0.png")
    assert encoded() == 12
    changed = data()
    changed.splits.train.images[31, 0, 5, 5] += 1
    assert [cached_by(each)[1] for each in (data(), changed, data())] == [32, 32, 0]


def test_a_damaged_part_is_encoded_again(capsys):
    expected, _ = cached_by(data())
    (part,) = parts()
    part.write_bytes(part.read_bytes()[:100])
    again, encoded = cached_by(data())
    assert_identical((again, encoded), (expected, 32))
    assert f"{part} is damaged" in capsys.readouterr().err


def test_an_unreadable_image_is_skipped_and_not_tried_again():
    root = write_folder(Path("photos"), 12, "a", enlarge=True)
    (root / "a/3.png").write_bytes(b"")
    (features, encoded), (_, again) = (cached_by(ImageDataModule(root / "a", 4, num_workers=0)) for _ in range(2))
    assert (int(features.any(1).sum()), encoded, again) == (11, 11, 0)


KILLER = """
import os
from ssl_framework.training import teacher_cache as cache

cache._SAVE_SECONDS, batches = 0, cache.encoded_batches

def until_killed(*args):
    for number, batch in enumerate(batches(*args)):
        yield batch
        if number == 2:
            os.kill(os.getpid(), 9)

cache.encoded_batches = until_killed
"""


@pytest.mark.slow
def test_the_cache_survives_a_kill(cli, small_folder):
    Path("killer.py").write_text(KILLER)
    line = f"fit -c distill/cifar10-cpu --data.source {small_folder} --data.batch_size 8 --trainer.max_steps 2"
    line += f" --model.teacher {TEACHER} --model.teacher_size 180"  # at this size a batch has 8 images
    assert command(f"{line} --import killer.py").returncode == -9
    assert "The teacher has 32 images to encode" in cli(f"{line} --name after")
    shutil.rmtree(Path.home())
    assert "The teacher has 48 images to encode" in cli(f"{line} --name whole")
    torch.testing.assert_close(*(checkpoint(Path("runs", n, "version_0"))["state_dict"] for n in ("after", "whole")))


@pytest.mark.parametrize("enlarge", [False, True], ids=["in memory", "photos"])
def test_copies_of_labelled_images_are_left_out_unless_they_are_most_of_the_data(enlarge):
    everything = write_folder(Path("all"), 12, "ab", enlarge=enlarge)
    few = write_folder(Path("few"), 5, "ab", enlarge=enlarge)
    os.utime(few / "a/0.png", (0, 0))
    for labelled, expected in ((few, 14), (everything, 24)):
        assert len(ImageDataModule(everything, 4, labelled=labelled).training_images(tiny("distill"), 1)) == expected


def test_copies_are_found_between_arrays_and_files():
    pixels = data(48).splits.train.images[:, 0].numpy()
    np.save("all.npy", pixels)
    np.savez("few.npz", images=pixels[:10], labels=np.arange(10) % 2)
    mixed, few = write_folder(Path("mixed"), 12, "ab"), write_folder(Path("few"), 5, "ab")
    Image.new("L", (30, 28)).save(mixed / "a/other_size.png")
    for source, labelled in (("all.npy", "few.npz"), (mixed, few)):
        assert ImageDataModule(source, 4, labelled=labelled).splits.copies_of_labelled.sum() == 10


def test_with_a_plain_loader_the_teacher_runs_at_every_step(capsys):
    method = tiny("distill")
    trainer().fit(method, DataLoader(photos(8), batch_size=4))
    assert method.centre.any()
    assert "The teacher runs at every step" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"patch_weight": 1.0}, "The cache has no patches"),
        ({"channels": 4}, "teacher takes 3 channels and the student 4"),
        ({"teacher": "facebook/dinov2-small"}, "write hf/facebook/dinov2-small"),
        ({"temperature": 0}, "temperature must be a positive"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(InputError, match=message):
        tiny("distill", **changes)


def test_the_patch_head_fits_a_view_at_whose_size_the_last_feature_map_is_another():
    method = tiny(
        "distill-patches", backbone="torchvision/resnet18", backbone_args={}, image_size=64, views={"size": 32}
    )
    assert method.backbone.patch_shape(32)[2] != method.backbone.patch_shape()[2]
    assert fit(method, max_steps=1, limit_val_batches=0).global_step == 1
