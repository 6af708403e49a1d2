"""One range of values is chosen for a source, and stays with what was trained or fitted on it."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import ssl_framework as sf
from ssl_framework.augment.spatial import to_float
from ssl_framework.data import Decoding, catalog_of, open_source
from tests.helpers import fit, tiny

RAMP = np.linspace(0, 1, 1024).reshape(32, 32)


def write(folder, tops, dtype="u2"):
    for number, top in enumerate(tops):
        Path(folder, "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng([number, int(top)]).permuted(RAMP) * top
        tifffile.imwrite(Path(folder, "ab"[number % 2], f"{number:02}.tif"), values.astype(dtype))
    return folder


def tops(split):
    return [float(to_float(image).max()) for image in split.store.read_all("")]


def with_corner(values, value, side=8):
    values = values.copy()
    values[:side, :side] = value
    return values


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((RAMP * 3000).astype("u2"), (0, 4095)),
        ((RAMP * 200).astype("u2"), (0, 255)),
        ((RAMP * 60000).astype("i4"), (0, 65535)),
        (with_corner(RAMP * 900, 65535).astype("u2"), (0, 1023)),
        (with_corner(with_corner(RAMP * 900, 50000, 2)[::-1], 40000, 1).astype("u2"), (0, 1023)),
        ((29050 + RAMP * 1500).astype("u2"), (29000, 30600)),  # a thermal camera's hundredths of a kelvin
        ((RAMP * 2500 - 990).astype("i2"), (-1000, 1600)),
        (RAMP * 0.3, (0, 1)),
        (RAMP * 1.04 - 0.02, (0, 1)),
        (RAMP * 260, (0, 255)),
        (RAMP * 5.5, (0, 6)),
        (RAMP * 0.0025, (0, 0.0025)),
        (with_corner(RAMP * 1.9 - 0.95, -9999), (-1, 1)),
        (with_corner(with_corner(RAMP * 3000, -32767), -32768, 4).astype("i2"), (0, 4095)),
        (with_corner(RAMP / 40, np.finfo(float).min), (0, 0.025)),
        (with_corner(RAMP * 3000, np.nan), (0, 4095)),
        (RAMP * 0, (0, 1)),
    ],
)
def test_the_range_suits_the_values(values, expected, capsys):
    tifffile.imwrite("a.tif", values)
    assert catalog_of("a.tif").decoding.chosen_range == expected
    assert "with {:g} as black and {:g} as white".format(*expected) in capsys.readouterr().err


def test_deep_images_count_among_others_and_as_pil_images():
    Image.new("RGB", (8, 8)).save("0.png")
    assert catalog_of(".").decoding.chosen_range is None
    (deep := Image.fromarray((RAMP * 3000).astype("u2"))).save("1.png")
    assert catalog_of(".").decoding.chosen_range == catalog_of(deep).decoding.chosen_range == (0, 4095)


def test_one_bright_image_among_many_is_not_clipped():
    for place in (0, 31, 59):
        folder = write(f"{place}", [200] * place + [900] + [200] * (59 - place))
        assert catalog_of(folder).decoding.chosen_range == (0, 1023)


def test_a_runs_sources_share_one_range(capsys):
    sources = {"labelled": write("few", [1000] * 4), "validation": write("val", [200] * 4)}
    splits = open_source(write("pool", [4000] * 4), **sources)
    found = [tops(split)[0] * 4095 for split in (splits.train, splits.labelled, splits.val)]
    assert found == pytest.approx([4000, 1000, 200])
    assert capsys.readouterr().err.count("chosen from") == 1
    assert open_source(write("bytes", [255] * 4, "u1"), **sources).chosen_range == (0, 1023)


def test_a_dicom_keeps_its_window_and_the_others_share_a_range():
    from tests.data.test_dicom import HOUNSFIELD, STORED, WINDOW, linear, scan  # it skips this without pydicom

    scans = [scan(**HOUNSFIELD), scan(STORED // 2, **HOUNSFIELD), scan(STORED * 4, **HOUNSFIELD, **WINDOW)]
    for number, data in enumerate(scans):
        data.save_as(f"{number}.dcm", enforce_file_format=True)
    splits = open_source(".", decoding=Decoding(1))
    assert (splits.chosen_range, catalog_of("2.dcm").decoding.chosen_range) == ((-2000, 4000), None)
    expected = [(STORED + 976) / 6000, (STORED // 2 + 976) / 6000, linear(STORED * 4 - 1024, 40, 400).clip(0, 1)]
    np.testing.assert_allclose(splits.train.images[:, 0], expected, atol=1e-5)


def features(encoder, images, **options):
    return sf.embed(encoder, images, **options).features


def test_a_run_and_its_export_keep_the_range(capsys):
    data = sf.ImageDataModule(write("train", [4000] * 12), 4)
    fit(method := tiny("simclr"), datamodule=data).save_checkpoint("run.ckpt")
    expected = features(method, write("dim", [900] * 2), value_range=(0, 4095))
    for encoder in (method, "run.ckpt", sf.export("run.ckpt", "export")):
        np.testing.assert_allclose(features(encoder, "dim"), expected, atol=1e-6)
    assert sf.Distillation(teacher="export", backbone="small_cnn").input_spec.chosen_range == [0, 4095]
    assert capsys.readouterr().err.count("chosen from") == 1


@pytest.mark.parametrize(("top", "dtype"), [(1, "f4"), (65535, "u2")])
def test_a_range_that_would_spoil_other_data_is_replaced_unless_a_head_needs_it(top, dtype, capsys):
    method, images = tiny("simclr"), write("images", [top, top / 4] * 8, dtype)
    method.backbone.chosen_range = (0, 4095)
    assert (features(method, images) == features(method, images, value_range=(0, top))).all()
    assert "The encoder's range, 0 to 4095, doesn't suit them." in capsys.readouterr().err
    scores = sf.evaluate(method, write("12", [4000, 900] * 8), checks=False)
    found = sf.predict(scores, images).confidences
    assert f"set value_range, such as 0 to {top}." in capsys.readouterr().err
    assert (found == sf.predict(scores, images, value_range=(0, 4095)).confidences).all()
    fit(method, datamodule=sf.ImageDataModule(images, 4))
    assert method.backbone.chosen_range == (0, top)


def test_an_encoder_of_8_bit_images_takes_the_range_of_new_data_and_its_classifier_keeps_that():
    fit(tiny("simclr")).save_checkpoint("run.ckpt")
    images = write("images", [4000, 900] * 8)
    assert (features(sf.export("run.ckpt", "out"), images) == features("out", images, value_range=(0, 4095))).all()
    scores = sf.evaluate("run.ckpt", images, checks=False, out="scores")
    expected = sf.predict(scores, images, value_range=(0, 4095))
    for classifier in (scores, "scores"):
        alone = sf.predict(classifier, expected.paths[-1])
        assert (alone.classes, alone.confidences[0]) == (["b"], pytest.approx(expected.confidences[-1], abs=1e-5))


def test_other_test_sets_are_read_on_the_scale_of_the_clean_images(capsys):
    found = sf.robustness(
        tiny("simclr").backbone, write("clean", [4000, 900] * 10), renditions=write("dim/x", [900] * 4)
    )
    assert capsys.readouterr().err.count("chosen from") == 1
    assert found.renditions["error"] == 0.5  # all look like the dim class
