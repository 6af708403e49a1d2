"""One file, one PIL image or a list as the data, and data of a single class."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import ssl_framework as sf
from tests.data.test_published_tables import write


@pytest.fixture(scope="module")
def encoder():
    return sf.SimCLR(backbone="small_cnn", image_size=32).backbone


@pytest.fixture
def files(small_folder):
    """From both splits in turn, which a folder's listing would put in another order."""
    every = sorted(path for path in Path(small_folder).rglob("*") if path.is_file())
    return [every[0], every[-1], every[1], every[0]]


def test_a_list_keeps_its_order_and_gives_the_features_of_the_folder(encoder, small_folder, files):
    whole = sf.embed(encoder, small_folder)
    expected = whole.features[[list(whole.paths).index(str(file)) for file in files]]
    with Image.open(files[1]) as image:
        for data, rows in [
            (files, expected),
            (str(files[0]), expected[:1]),
            (image, expected[1:2]),
            ((files[0], image), expected[:2]),
        ]:
            np.testing.assert_allclose(sf.embed(encoder, data).features, rows, atol=1e-4)
    assert list(sf.embed(encoder, files).paths) == list(map(str, files))


def test_a_pil_image_is_turned_upright_as_its_file_is(encoder):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.linear_gradient("L").resize((32, 32)).save("turned.jpg", exif=exif)
    with Image.open("turned.jpg") as image:
        np.testing.assert_allclose(*sf.embed(encoder, [image, "turned.jpg"]).features, atol=1e-4)


def test_predict_takes_them_too(encoder, small_folder, files):
    scores = sf.evaluate(encoder, small_folder, checks=False)
    whole = sf.predict(scores, small_folder)
    expected = [whole.classes[whole.paths.index(str(file))] for file in files]
    assert sf.predict(scores, files).classes == expected
    with Image.open(files[0]) as image:
        assert sf.predict(scores, image).classes == sf.predict(scores, files[0]).classes == expected[:1]


@pytest.mark.parametrize(
    ("data", "cause"), [(["gone.jpg"], "no file 'gone.jpg'"), (["."], "on its own"), ([], "empty")]
)
def test_a_list_of_anything_else_is_refused(encoder, data, cause):
    with pytest.raises(sf.InputError, match=cause):
        sf.embed(encoder, data)


@pytest.mark.parametrize("data", ["x", "x/train", "labels.csv"])
def test_a_single_class_is_named(encoder, data):
    write("x/train/good/1.png", "x/train/good/2.png", "x/test/good/3.png", "x/test/crack/4.png")
    Path("labels.csv").write_text("path,label\n1.png,good\n2.png,good")
    with pytest.raises(sf.InputError, match="only one class to train on, 'good'"):
        sf.evaluate(encoder, data, task="classify")
    with pytest.raises(sf.InputError, match="needs 3 normal images to learn from, and has 2"):
        sf.evaluate(encoder, data)
