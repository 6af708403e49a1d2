import numpy as np
import pytest
import torch
from PIL import Image

from ssl_framework import InputError
from ssl_framework.data import read_image
from tests.helpers import assert_identical, photos

RAMP = np.tile(np.arange(256), (2, 1))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("8.png", RAMP.astype(np.uint8)),
        ("16.png", (RAMP * 257).astype(np.uint16)),
        ("16.tif", (RAMP * 257).astype(np.uint16)),
        ("unit.tif", (RAMP / 255).astype(np.float32)),
        ("bytes.tif", RAMP.astype(np.float32)),
    ],
)
def test_a_ramp_stays_a_ramp(name, values):
    Image.fromarray(values).save(name)
    assert_identical(read_image(name), torch.tensor(RAMP, dtype=torch.uint8).expand(3, -1, -1))


def test_a_photo_comes_out_upright():
    (photo,), exif = photos(1, 20, 30), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(photo.permute(1, 2, 0).numpy()).transpose(Image.Transpose.ROTATE_90).save("side.png", exif=exif)
    assert_identical(read_image("side.png"), photo)


@pytest.mark.parametrize(
    ("mode", "colour", "seen"), [("RGBA", (9, 9, 9, 0), [255, 255, 255]), ("CMYK", (0, 255, 255, 0), [255, 0, 0])]
)
def test_other_modes_look_as_they_do_on_screen(mode, colour, seen):
    Image.new(mode, (2, 2), colour).save("image.tif")
    assert read_image("image.tif")[:, 0, 0].tolist() == seen


def test_a_corrupt_file_is_named(tmp_path):
    (tmp_path / "broken.jpg").write_text("not a picture")
    with pytest.raises(InputError, match=r"broken\.jpg.*Replace or remove"):
        read_image("broken.jpg")
