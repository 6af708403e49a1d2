"""Sources and formats that go through the field's own libraries."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from ssl_framework import ImageDataModule, InputError
from ssl_framework.augment.spatial import to_float
from ssl_framework.data import Decoding, Loader, catalog_of, open_source, read_image
from ssl_framework.data.files import read_pixels
from ssl_framework.storage.locations import Table
from tests.helpers import assert_identical, fashion, fit, photos, tiny

datasets, pillow_heif, pydicom = map(pytest.importorskip, ("datasets", "pillow_heif", "pydicom"))

IMAGES = photos(12, 20, 20)
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def hub_dataset(labels=None, kind=None):
    columns = {"img": [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in IMAGES]}
    features = datasets.Features(img=datasets.Image(), label=kind or datasets.ClassLabel(names=["dog", "cat"]))
    return datasets.Dataset.from_dict(columns | {"label": labels or [0, 1] * 6}, features)


@pytest.mark.parametrize("form", ["objects", "parquet", "saved"])
def test_hugging_face_datasets_keep_their_pixels_names_and_splits(form):
    whole = hub_dataset([0, 1] * 5 + [-1, 1])
    source = datasets.DatasetDict(train=whole.select(range(7, -1, -1)), validation=whole.select(range(8, 12)))
    if form == "parquet":
        for name, part in source.items():
            part.to_parquet(f"set/data/{name}-00000-of-00001.parquet")
    elif form == "saved":
        source.save_to_disk("set")
    splits = open_source(source.with_format("torch") if form == "objects" else "set", "cache")
    assert (splits.classes, splits.train.labels.tolist()) == (["dog", "cat"], [1, 0] * 4)
    assert splits.val.labels.tolist() == [0, 1, -1, 1]
    assert_identical([splits.train.images, splits.val.images], [IMAGES[:8].flip(0), IMAGES[8:]])


def test_a_hugging_face_dataset_trains_through_workers(monkeypatch):
    monkeypatch.setattr("ssl_framework.data.inspection.MAX_SMALL_SIDE", 8)
    assert fit(tiny("simclr"), datamodule=ImageDataModule(hub_dataset(), 4, num_workers=1)).global_step == 2


def test_its_columns_can_be_named_and_hold_lists():
    kind = datasets.List(datasets.ClassLabel(names=["x", "y"]))
    source = hub_dataset([[0, 1], [1], []] * 4, kind).rename_column("label", "tags")
    catalog = catalog_of(source, table=Table(label_column="tags"), multi_label=True)
    assert catalog.label_sets[catalog.parts["all"].labels[:3]].tolist() == [[True, True], [False, True], [False, False]]
    with pytest.raises(InputError, match="has no images in 'tags'"):
        catalog_of(source.remove_columns("img"))


def test_a_damaged_parquet_file():
    Path("a.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(InputError, match="Download it again"):
        catalog_of("a.parquet")


def shades(path, channels=1, value_range=None):
    decoding = Decoding(channels, value_range)
    return to_float(read_pixels(Path(path), decoding)).numpy()


@pytest.mark.parametrize("kind", ["MONOCHROME2", "MONOCHROME1"])
def test_dicom_is_rescaled_windowed_and_the_right_way_round(kind):
    scan = pydicom.dcmread(SAMPLES / "CT_small.dcm")
    units = scan.pixel_array * float(scan.RescaleSlope) + float(scan.RescaleIntercept)
    scan.PhotometricInterpretation = kind
    scan.save_as("plain.dcm")
    scan.WindowCenter, scan.WindowWidth = [40, 600], [400, 2000]
    scan.save_as("windowed.dcm")
    for found, expected in (
        (shades("plain.dcm"), (units - units.min()) / np.ptp(units)),
        (shades("windowed.dcm"), (units - 39.5) / 399 + 0.5),  # the standard's formula, PS3.3 C.11.2.1.2
        (shades("windowed.dcm", value_range=[-1000, 400]), (units + 1000) / 1400),
    ):
        expected = expected.clip(0, 1)
        np.testing.assert_allclose(found[0], 1 - expected if kind == "MONOCHROME1" else expected, atol=1e-4)


def test_dicom_in_other_encodings_in_colour_and_without_an_extension(capsys):
    for name in ("MR_small_RLE.dcm", "MR_small_bigendian.dcm", "MR_small_jp2klossless.dcm"):
        np.testing.assert_array_equal(shades(SAMPLES / name), shades(SAMPLES / "MR_small.dcm"))
    for name in ("SC_rgb_rle_2frame.dcm", "SC_rgb_rle_16bit.dcm", "SC_ybr_full_422_uncompressed.dcm"):
        np.testing.assert_allclose(shades(SAMPLES / name, 3)[:, 2, 50], [1, 0, 0], atol=0.02)  # its top bar is red
    assert shades(SAMPLES / "examples_palette.dcm", 3).std(0).max() > 0.1
    Path("scans").mkdir()
    for source, name in (("MR_small.dcm", "IM0001"), ("MR_small.dcm", "1.2.840.3"), ("rtplan.dcm", "plan.dcm")):
        shutil.copy(SAMPLES / source, Path("scans", name))
    assert len(open_source("scans").train) == 2
    assert "DICOM file without an image" in capsys.readouterr().err


def test_heic_is_read_upright():
    image, exif = Image.fromarray(photos(1, 64, 96)[0].permute(1, 2, 0).numpy()), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(image).save("a.heic", quality=-1, chroma=444, exif=exif.tobytes())
    assert (read_image("a.heic").int() - photos(1, 64, 96)[0].rot90(-1, (1, 2))).abs().max() <= 2


def test_a_missing_extra_is_named(monkeypatch, capsys):
    for module in ("files", "sources.walking"):
        monkeypatch.setattr(f"ssl_framework.data.{module}.find_spec", lambda _: None)
    Image.new("RGB", (8, 8)).save("a.png")
    shutil.copy(SAMPLES / "MR_small.dcm", "b.dcm")
    assert len(catalog_of(".").parts["all"]) == 1
    assert "b.dcm. Run: pip install pydicom" in capsys.readouterr().err
    with pytest.raises(InputError, match="pip install pydicom"):
        read_image("b.dcm")


@pytest.mark.parametrize("side", [16, 160])
@pytest.mark.parametrize("form", ["files", "array"])
def test_deep_pixels_reach_the_views_at_full_depth(side, form):
    levels = [30_000, 30_001, 30_002, 0]  # the first three are one 8-bit level, and the last fits in 8 bits
    images = np.array(levels, np.uint16)[:, None, None].repeat(side, 1).repeat(side, 2)
    for number, image in enumerate(images):
        Image.fromarray(image).save(f"{number}.png")
    method = tiny("simclr", views={"jitter": 0.0, "grayscale": 0.0, "blur": 0.0})
    split = open_source("." if form == "files" else images).train
    for training in (True, False):
        (batch,) = Loader(split, 4, 16, tuple(method.views) * training, training)
        view = method.views(batch.images, batch.crops)[0] if training else batch.images
        assert (view.double().mean((1, 2, 3)) * 32767).tolist() == pytest.approx(levels, abs=0.1)


def test_floats_that_fit_in_8_bits_take_the_quick_path():
    assert open_source(torch.utils.data.TensorDataset(IMAGES / 255)).train.images.dtype == torch.uint8


def test_rows_without_paths_keep_their_side_and_a_split_column_counts():
    def held(dataset):
        return {image.numpy().tobytes() for image in open_source(dataset).val.images}

    images = [Image.fromarray(image[0].numpy()) for image in fashion().train.images[:120]]
    whole = datasets.Dataset.from_dict({"image": images, "label": [0, 1] * 60})
    assert held(whole.select(range(3, 120))) <= held(whole)
    assert len(open_source(whole.add_column("split", ["train"] * 100 + ["test"] * 20)).val) == 20
