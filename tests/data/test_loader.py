import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ssl_framework import ImageDataModule, InputError, View
from ssl_framework.augment import center_view
from ssl_framework.data import Decoding, Loader, Split, open_source, read_image
from ssl_framework.data.photos import _cut
from ssl_framework.data.stores import Files, Joined
from tests.helpers import assert_identical, data, fashion, fit, photos, tiny


def indices(loader):
    return [index for batch in loader for index in batch.indices.tolist()]


def training(split, batch_size, epoch=0, done=0, **options):
    return Loader(split, batch_size, 16, training=True, shuffle=True, position=lambda: (epoch, done), **options)


@given(count=st.integers(1, 40), batch_size=st.integers(1, 12))
def test_an_epoch_repeats_nothing_and_validation_drops_nothing(count, batch_size):
    split = fashion().train.subset(torch.arange(count))
    seen = indices(training(split, batch_size))
    assert len(set(seen)) == len(seen) == count // batch_size * batch_size
    assert sorted(indices(Loader(split, batch_size, 16, shuffle=True))) == list(range(count))
    for batch in training(split, batch_size):
        assert_identical((batch.images, batch.labels), (split.images[batch.indices], split.labels[batch.indices]))


def test_the_order_follows_the_seed_and_epoch_and_can_be_picked_up():
    split = fashion().train.subset(torch.arange(40))
    first = indices(training(split, 4))
    assert indices(training(split, 4, epoch=1)) != first != indices(training(split, 4, seed=1))
    assert indices(training(split, 4, done=3)) == first[12:]


def test_crops_do_not_depend_on_the_workers(photo_folder):
    split, views = open_source(photo_folder).train, [View(size=16), View(size=16), View(size=8)]
    generator = torch.get_rng_state()
    alone, with_workers = ([b.crops for b in training(split, 16, views=views, num_workers=n)] for n in (0, 2))
    assert_identical(with_workers, alone)
    assert_identical(torch.get_rng_state(), generator)
    assert [crop.shape for crop in alone[0]] == [(16, 3, 16, 16), (16, 3, 16, 16), (16, 3, 8, 8)]
    assert not torch.equal(alone[0][0], alone[0][1])


@pytest.mark.parametrize(
    ("views", "decoded"),
    [
        ([View(size=16, crop_scale=(0.25, 1))], (75, 50)),
        ([View(size=16, crop_scale=(0.25, 1)), View(size=32, crop_scale=(0.25, 1))], (150, 100)),
        ([View(size=96)], (600, 400)),
        ([View(size=16), View(size=16, crop_scale=None)], (600, 400)),
    ],
)
def test_a_jpeg_is_decoded_only_as_large_as_its_smallest_random_crop_needs(monkeypatch, views, decoded):
    Image.fromarray(photos(1, 400, 600)[0].permute(1, 2, 0).numpy()).save("photo.jpg", quality=95)
    files, sizes = Files.of(["photo.jpg"] * 100, Decoding()), set()
    split = Split(files, torch.arange(100)).followed_by(Split(files, torch.arange(100)))
    monkeypatch.setattr(
        "ssl_framework.data.photos._cut", lambda photo, *rest: sizes.add(photo[0].size) or _cut(photo, *rest)
    )
    shrunk = next(iter(training(split, 20, views=views))).crops[0]
    assert sizes == {decoded}
    assert shrunk.shape == (20, 3, views[0].size, views[0].size)


def test_a_photo_gets_new_crops_each_epoch(photo_folder):
    split = open_source(photo_folder).train.subset(torch.arange(1))
    first, second = (next(iter(training(split, 1, epoch, views=[View(size=16)]))).crops[0] for epoch in (0, 1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("size", [32, 112])
def test_photos_and_arrays_are_evaluated_on_the_same_pixels(photo_folder, size):
    split = open_source(photo_folder).val
    batch = next(iter(Loader(split, 4, size)))
    for image, path in zip(batch.images, map(split.images.name, range(4)), strict=True):
        torch.testing.assert_close(image / 255, center_view(read_image(path)[None], size)[0], atol=0.03, rtol=0)


def test_a_loader_on_its_own_reshuffles_even_after_a_fit():
    datamodule = data()
    fit(tiny("simclr"), datamodule=datamodule)
    loader = datamodule.train_dataloader()
    first, second = indices(loader), indices(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(32))


def test_batches_can_be_looked_at_without_a_trainer(small_folder, photo_folder):
    for folder in (small_folder, photo_folder):
        batch = next(iter(ImageDataModule(folder, batch_size=5).train_dataloader()))
        assert (batch.images.shape[:2], batch.images.dtype) == ((5, 3), torch.uint8)


@pytest.mark.parametrize(
    ("batch_size", "message"), [(49, "larger than the 48 training images.*48 or less"), (1, "at least 2")]
)
def test_bad_batch_sizes(small_folder, batch_size, message):
    with pytest.raises(InputError, match=message):
        fit(tiny("simclr"), datamodule=ImageDataModule(small_folder, batch_size))


def test_an_image_of_the_right_size_is_evaluated_whole_on_either_path():
    cached = Split(photos(2, 112, 112), torch.arange(2))
    for split in (cached, Split(Joined(first=cached.store, second=cached.store, rows=torch.arange(2)), cached.labels)):
        assert_identical(center_view(next(iter(Loader(split, 2, 112))).images, 112), cached.images / 255)
