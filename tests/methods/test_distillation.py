"""What is particular to distillation: the frozen teacher, the head's start, and the cache."""

import os
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from ssl_framework import ImageDataModule, InputError, export_encoder, load_encoder
from ssl_framework.augment import UNAUGMENTED
from ssl_framework.augment.mixing import PatchMix
from ssl_framework.backbones import build_backbone
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.callbacks.pace import Pace
from ssl_framework.data import open_source
from ssl_framework.data.identity import digest_of
from ssl_framework.data.loader import loader_for
from ssl_framework.evaluation import encode
from ssl_framework.storage.feature_cache import FeatureCache
from ssl_framework.types import Batch
from tests.commands import checkpoint, command
from tests.helpers import TEACHER, VIT, Hook, assert_identical, data, fit, photos, state, tiny, trainer, write_folder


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


@given(st.integers(2, 5), st.integers(1, 4), st.integers(1, 4), st.sampled_from([1, 4, 14]), st.floats(0, 1))
def test_a_mix_swaps_whole_patches_and_its_target_has_their_shares(count, rows, columns, patch, most):
    torch.manual_seed(count)
    side = patch if patch > 1 else 16
    images = torch.eye(count)[:, :, None, None].expand(-1, -1, rows * side, columns * side)  # a channel for each image
    mix = PatchMix.draw(images, patch, most)
    mixed = mix.images(images)
    assert torch.equal(F.avg_pool2d(mixed, side), F.max_pool2d(mixed, side))
    torch.testing.assert_close(mix.targets(torch.eye(count)), mixed.mean((2, 3)))


def test_a_mix_swaps_a_third_of_its_largest_share_on_average():
    torch.manual_seed(0)
    shares = PatchMix.draw(torch.empty(4000, 0, 60, 60), 2, 0.6).swapped.float().mean((1, 2, 3))
    assert (shares.mean().item(), shares.max().item()) == (pytest.approx(0.2, abs=0.01), pytest.approx(0.6, abs=0.06))


@pytest.mark.parametrize("cache", [True, False])
def test_the_targets_describe_the_mixed_views_and_validation_mixes_nothing(cache):
    method = tiny("distill", **VIT, cache=cache, mix_share=1.0, similarity_weight=0.0).requires_grad_(False)
    # A teacher that is linear in the pixels of plain images gives a mix exactly the mix of their features.
    colours = torch.rand(8, 3)
    method.teacher.forward = lambda images: images.mean((2, 3)) @ torch.eye(3, len(method.centre))
    views, rows, seen = colours[:, :, None, None].expand(-1, -1, *method.backbone.shape), torch.arange(8), []
    method._cached = method.teacher(views) if cache else None
    method.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for is_training in (True, False):
        output = method.train(is_training).objective(Batch(None, rows, rows, views=[views]))
        assert torch.equal(seen[-1], views) != is_training
        cosines = F.cosine_similarity(method.head(output.features).double(), method.teacher(seen[-1]).double())
        assert output.loss.item() == pytest.approx(1 - cosines.mean().item(), abs=1e-6)


def test_a_mix_with_an_image_that_has_no_features_has_none():
    method, rows = tiny("distill"), torch.arange(4)
    method._cached = torch.tensor([[0.0], [1], [2], [4]])
    for swapped, expected in (([1, 0], [0, 0, 1.5, 3]), ([0, 0], [0, 1, 2, 4])):
        mix = PatchMix(torch.tensor(swapped).bool().expand(4, 1, 1, 2))
        assert method._taught(Batch(None, rows, rows), mix)[:, 0].tolist() == expected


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


def test_another_teacher_size_weight_precision_or_image_is_encoded_again():
    root = write_folder(Path("photos/train"), 6, "ab", enlarge=True).parent

    def encoded(method=None, **options):
        return cached_by(ImageDataModule(root, 4, labels=False, num_workers=0), method, **options)[1]

    retrained = tiny("distill")
    next(retrained.teacher.encoder.parameters()).add_(0.1)
    assert [encoded(), encoded(tiny("distill", image_size=24)), encoded(precision="64-true")] == [12, 0, 12]
    assert encoded(tiny("distill", teacher_size=20)) == encoded(retrained) == 12
    assert encoded(tiny("distill", teacher_args={"crop_share": 0.5})) == 12
    Image.new("L", (140, 140)).save(root / "train/a/0.png")
    assert encoded() == 1
    changed = data()
    changed.splits.train.images[31, 0, 5, 5] += 1
    assert [cached_by(each)[1] for each in (data(), changed, data())] == [32, 1, 0]


@pytest.mark.parametrize("damage", ["cut", "a feature", "a key"])
def test_a_damaged_block_is_encoded_again_once(capsys, damage):
    expected, _ = cached_by(data())
    (part,) = parts()
    content = bytearray(part.read_bytes())
    content[{"a key": 8 + int.from_bytes(content[:8], "little")}.get(damage, -1)] ^= 1
    part.write_bytes(content[:100] if damage == "cut" else content)
    assert_identical([cached_by(data()), cached_by(data())], [(expected, 32), (expected, 0)])
    assert capsys.readouterr().err.count(f"{part} is damaged") == 1


@pytest.mark.parametrize("kind", ["files", "dataset", "remote shards"])
def test_only_new_content_is_encoded_after_photos_are_moved_copied_removed_or_edited(kind):
    root = write_folder(Path("photos"), 6, "ab", enlarge=True)

    def source(cache):
        given = ImageFolder(root) if kind == "dataset" else root
        if kind == "remote shards":
            with tarfile.open("0.tar", "w") as shard:
                shard.add(root)
            shutil.rmtree(Path(cache, "shards"), ignore_errors=True)  # the index of their names
            given = "pipe:cat 0.tar"
        return ImageDataModule(given, 4, labels=False, num_workers=0, root=cache)

    assert cached_by(source("cache"))[1] == 12
    (root / "a/1.png").rename(root / "b/9.png")
    (root / "a/2.png").unlink()
    shutil.copy(root / "a/3.png", root / "b/copy.png")
    Image.new("L", (140, 140), 99).save(root / "b/5.png")
    (features, encoded), (fresh, distinct) = cached_by(source("cache")), cached_by(source("empty"))
    assert (encoded, distinct, len(features)) == (1, 11, 12)
    torch.testing.assert_close(features, fresh)


def test_a_run_that_is_short_of_time_reads_no_more_images_than_it_encodes(monkeypatch):
    monkeypatch.setattr("ssl_framework.training.teacher_cache.FEWEST_TAUGHT", 8)
    with patch("ssl_framework.data.identity.digest_of", side_effect=digest_of) as read:
        method = tiny("distill")
        fit(method, Pace(minutes=1e-9), datamodule=data(batch_size=4), max_steps=1, limit_val_batches=0)
    assert (len(method._cached), len({call.args for call in read.call_args_list})) == (8, 8)


def test_the_least_recently_used_features_are_evicted_and_nothing_else():
    def run(size, **options):
        return cached_by(data(root="."), tiny("distill", teacher_size=size, **options))[1]

    run(16), run(18)
    size = sum(file.stat().st_size for file in Path("teachers").glob("*/*"))
    released, own = Path("teachers", "0" * 16, f"{'a' * 32}.safetensors"), Path("teachers/dino/model.safetensors")
    for file in (released, own):
        file.parent.mkdir()
        file.write_bytes(bytes(1000))
        os.utime(file, (0, 0))
    assert [run(16), run(20, cache_gb=size / 1e9), run(16), run(18)] == [0, 32, 0, 32]
    assert (released.parent.exists(), own.exists()) == (False, True)
    assert [run(20, cache_gb=0), run(20), run(16)] == [0, 0, 32]


def test_jobs_that_share_a_cache_do_not_depend_on_each_other(capsys):
    folder, row = Path("teachers", "0" * 16), np.ones(3, "f4")
    FeatureCache(folder).add({1: row})
    first, second = FeatureCache(folder), FeatureCache(folder)
    second.add({2: 2 * row})
    second.evict(0)
    assert first.get(1) is None
    first.add({1: row, 2: 2 * row})
    assert [FeatureCache(folder).get(key)[0] for key in (1, 2)] == [1, 2]
    assert not capsys.readouterr().err


def test_an_interruption_between_the_teachers_batches_leaves_nothing_switched():
    method = tiny("distill")
    with (
        patch.multiple("ssl_framework.training.teacher_cache", _SAVE_SECONDS=0),
        patch.object(FeatureCache, "add", side_effect=MemoryError),
        pytest.raises(MemoryError) as _kept_as_in_a_notebook,
    ):
        fit(method, precision="bf16-mixed")
    assert not torch.is_autocast_enabled("cpu")


def test_a_cache_that_can_not_be_written_does_not_stop_the_run(capsys):
    Path("teachers").touch()
    assert_identical(cached_by(data(root=".")), cached_by(data()))
    assert "without keeping the features" in capsys.readouterr().err


@pytest.mark.parametrize("content", [b"", b"no image"])
def test_an_unreadable_image_is_skipped_until_it_is_mended(content):
    root = write_folder(Path("photos"), 12, "a", enlarge=True) / "a"
    whole = (root / "3.png").read_bytes()
    counts = []
    for now in (content, content, whole):
        (root / "3.png").write_bytes(now)
        features, encoded = cached_by(ImageDataModule(root, 4, num_workers=0))
        counts.append((int(features.any(1).sum()), encoded))
    assert counts == [(11, 11), (11, 0), (12, 1)]


def test_an_image_that_only_the_teacher_could_not_read_teaches_nothing():
    file = write_folder(Path("photos"), 12, "a", enlarge=True) / "a/0.png"
    method, whole, gradients = tiny("distill", similarity_weight=0.0), file.read_bytes(), {}
    file.write_bytes(b"")

    def objective(batch, original=method.objective):
        output = original(batch)
        output.features.register_hook(lambda rows: gradients.update(zip(batch.indices.tolist(), rows, strict=True)))
        return output

    method.objective, mend = objective, Hook(on_train_start=lambda *_: file.write_bytes(whole))
    fit(method, mend, datamodule=ImageDataModule(file.parent, 12, num_workers=0), max_steps=1, limit_val_batches=0)
    torch.testing.assert_close(method.centre, method._cached[1:].mean(0))
    assert gradients[0].norm() < 1e-4 * gradients[1].norm()


def test_a_changed_teacher_stops_a_resume_unless_the_checkpoint_has_no_record_of_it(capsys):
    def resume(factor):
        teacher = load_encoder(TEACHER)
        next(teacher.parameters()).data[0] *= factor
        export_encoder(teacher, "teacher")
        return trainer(max_epochs=2).fit(tiny("distill", teacher="teacher"), data(), ckpt_path="last.ckpt")

    fit(tiny("distill"), LastCheckpoint(), max_epochs=1)
    resume(1 + 1e-6)
    with pytest.raises(InputError, match=r"teacher has changed.*init_from"):
        resume(-1)
    trainer().validate(tiny("distill", teacher="teacher"), data(), ckpt_path="last.ckpt", verbose=False)
    assert "teacher has changed" in capsys.readouterr().err
    del (saved := checkpoint(Path()))["ssl_framework"]["teacher"]
    torch.save(saved, "last.ckpt")
    resume(1)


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
    assert "The teacher has 24 images to encode" in cli(f"{line} --name after")
    shutil.rmtree(Path.home())
    assert "The teacher has 48 images to encode" in cli(f"{line} --name whole")
    torch.testing.assert_close(*(checkpoint(Path("runs", n, "version_0"))["state_dict"] for n in ("after", "whole")))


@pytest.mark.parametrize("enlarge", [False, True], ids=["in memory", "photos"])
def test_copies_of_labelled_images_are_left_out_or_at_least_those_that_are_held_out(enlarge):
    everything = write_folder(Path("all"), 12, "ab", enlarge=enlarge)
    few = write_folder(Path("few"), 5, "ab", enlarge=enlarge)
    os.utime(few / "a/0.png", (0, 0))
    for labelled, expected in ((few, 14), (everything, 20)):
        assert len(ImageDataModule(everything, 4, labelled=labelled).training_images(tiny("distill"), 1)) == expected


def test_copies_are_found_between_arrays_and_files():
    pixels = data(48).splits.train.images[:, 0].numpy()
    np.save("all.npy", pixels)
    np.savez("few.npz", images=pixels[:10], labels=np.arange(10) % 2)
    mixed, few = write_folder(Path("mixed"), 12, "ab"), write_folder(Path("few"), 5, "ab")
    Image.new("L", (30, 28)).save(mixed / "a/other_size.png")
    for source, labelled in (("all.npy", "few.npz"), (mixed, few)):
        as_resumed = open_source(source, labelled=labelled)  # as for a checkpoint that predates `for_run`
        kept = ImageDataModule(source, 4, labelled=labelled).splits.train
        assert len(as_resumed.train) - 10 == len(kept) == len(tiny("distill").training_images(as_resumed))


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
        ({"mix_share": 1.5}, "mix_share must be"),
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
