"""Decoding on the training device. A CPU runs the same code as a GPU, with libjpeg in place of nvJPEG."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from ssl_framework import ImageDataModule, View
from ssl_framework.augment.spatial import to_float
from ssl_framework.data import Decoding, Loader, Split, jpegs
from ssl_framework.data.splits import Skipped
from ssl_framework.data.stores import Files
from ssl_framework.types import Framing
from tests.helpers import fit, photos, tiny

every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def files():
    """Three JPEGs that any decoder reads, then five files that must be left to Pillow."""
    Path("photos").mkdir()
    turned, picture = Image.Exif(), Image.fromarray(photos(1, 200, 300)[0].permute(1, 2, 0).numpy())
    turned[ExifTags.Base.Orientation] = 6
    kinds = {"plain.jpg": ("RGB", {}), "grey.jpg": ("L", {}), "progressive.jpg": ("RGB", {"progressive": True})}
    kinds |= {"turned.jpg": ("RGB", {"exif": turned}), "cmyk.jpg": ("CMYK", {}), "other.png": ("RGB", {})}
    for name, (mode, options) in kinds.items():
        picture.convert(mode).save(f"photos/{name}", **options)
    Path("photos/short.jpg").write_bytes(Path("photos/plain.jpg").read_bytes()[:3000])
    Path("photos/text.jpg").write_text("no image")
    return [f"photos/{name}" for name in (*kinds, "short.jpg", "text.jpg")]


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that are given to the device."""
    names, decode = [], jpegs._decoded
    monkeypatch.setattr(jpegs, "_decoded", lambda some, to: names.extend(x.name for x in some) or decode(some, to))
    return names


def views_by_index(paths, **options):
    split = Split(Files.of(paths, Decoding()), torch.arange(len(paths)), Skipped(len(paths)))
    views = [View(size=48), View(size=32, interpolation="bilinear")]
    (batch,) = Loader(split, len(paths), 48, views, training=True, **options)
    assert batch.labels.tolist() == batch.indices.tolist()
    rows = zip(batch.indices.tolist(), *(to_float(crop).cpu() for crop in batch.crops), strict=True)
    return {index: torch.cat([crop.flatten() for crop in crops]) for index, *crops in rows}, split.skipped.reasons


@every_device
@pytest.mark.parametrize("workers", [0, 1])
def test_each_photo_gets_the_crops_that_a_worker_would_cut(files, decoded, monkeypatch, device, workers):
    expected, reasons = views_by_index(files)
    monkeypatch.setattr(jpegs, "_by_pillow", lambda *_: pytest.fail("The device's decoder refused a good file."))
    monkeypatch.setattr(jpegs, "_AT_ONCE", 2)
    found, skipped = views_by_index(files, jpeg_device=torch.device(device), num_workers=workers)
    assert (decoded, skipped, found.keys(), len(reasons)) == (files[:3], reasons, expected.keys(), 2)
    # Decoders round, and enlarge the colour planes, in their own ways.
    assert max((found[index] - expected[index]).abs().mean() for index in found) < 2 / 255


@every_device
def test_a_file_that_fails_the_devices_decoder_is_skipped_alone(files, decoded, device):
    content = Path(files[0]).read_bytes()
    table = content.index(b"\xff\xc4")  # the header is whole, but the first Huffman table is nonsense
    Path("broken.jpg").write_bytes(content[: table + 5] + b"\xff" * 16 + content[table + 21 :])
    found, skipped = views_by_index(["broken.jpg", *files[:3]], jpeg_device=torch.device(device))
    assert (decoded[0], list(skipped), sorted(found)) == ("broken.jpg", ["broken.jpg"], [1, 2, 3])


@every_device
def test_a_run_decodes_only_its_training_images_there(files, decoded, device):
    data = ImageDataModule("photos", 6, num_workers=0, decode_on_device=True)
    trainer = fit(tiny("simclr"), datamodule=data, accelerator=device, devices=1)
    assert trainer.callback_metrics["val/loss"].isfinite()
    assert 0 < len(decoded) == len(set(decoded))


@every_device
@pytest.mark.parametrize(("height", "width"), [(900, 1000), (200, 1000)])
def test_a_large_photo_gives_a_tiny_crop_within_cudas_limit(monkeypatch, device, height, width):
    (photo,), resize = photos(1, 1000, 1100), Mock(wraps=jpegs.resized_crop)
    monkeypatch.setattr(jpegs, "resized_crop", resize)
    found = jpegs._cut(photo.to(device), (7, 9, height, width), View(size=8, interpolation="bicubic"), Framing())
    assert max(resize.call_args.args[0].shape) < 47 * 8
    inside = Image.fromarray(photo[0, 7 : 7 + height, 9 : 9 + width].float().numpy())
    np.testing.assert_allclose(found[0, 0].cpu(), inside.resize((8, 8), Image.Resampling.BICUBIC), atol=0.5)
