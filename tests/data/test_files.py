import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from ssl_framework import InputError
from ssl_framework.data import open_source, read_image, tiff
from ssl_framework.data.files import UnreadableImage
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


@pytest.mark.parametrize(
    ("format_", "mode"),
    [
        *[
            (name, "RGB")
            for name in ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "TGA", "PCX", "QOI", "AVIF")
        ],
        *[("PNG", mode) for mode in ("L", "LA", "P", "RGBA")],
        *[("TIFF", mode) for mode in ("L", "LA", "P", "RGBA", "CMYK", "YCbCr", "I", "F")],
        ("JPEG", "CMYK"),
        ("JPEG", "L"),
        ("GIF", "P"),
    ],
)
def test_every_format_and_mode_under_a_wrong_extension(format_, mode):
    photo = Image.fromarray(photos(1, 24, 40)[0].permute(1, 2, 0).numpy())
    options = {"quality": 95} if format_ in ("JPEG", "WEBP", "AVIF") else {}
    (photo.quantize() if mode == "P" else photo.convert(mode)).save("image.GIF", format_, **options)
    seen = photo.convert("L").convert("RGB") if mode in ("L", "LA", "I", "F") else photo
    assert np.abs(read_image("image.GIF").permute(1, 2, 0).numpy() - np.asarray(seen, int)).mean() < 4


def write_deep_png(name, values):
    """Pillow can't write 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, {2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def write_deep_ppm(name, values):
    Path(name).write_bytes(b"P6 %d %d 65535 " % values.shape[1::-1] + values.astype(">u2").tobytes())


@pytest.mark.parametrize(
    ("bands", "write"),
    [
        (1, lambda name, values: Image.fromarray(values[..., 0]).save(name, "PNG")),
        (1, lambda name, values: tifffile.imwrite(name, values[..., 0].astype(">u2"))),
        (1, lambda name, values: tifffile.imwrite(name, values[..., 0].astype(np.int16))),
        (1, lambda name, values: tifffile.imwrite(name, values[..., 0].astype(np.float64))),
        (
            1,
            lambda name, values: tifffile.imwrite(name, values[..., 0].astype("f4"), byteorder=">", compression="zlib"),
        ),
        (1, lambda name, values: tifffile.imwrite(name, 4095 - values[..., 0], photometric="miniswhite")),
        (3, write_deep_png),
        (3, lambda name, values: write_deep_png(name, np.dstack([values, np.full((2, 256), 65535)]))),
        (
            3,
            lambda name, values: tifffile.imwrite(
                name, np.dstack([values, np.full((2, 256), 4095, "u2")]), photometric="rgb"
            ),
        ),
        (4, write_deep_png),
        (1, lambda name, values: write_deep_png(name, np.dstack([values, np.full_like(values, 65535)]))),
        (3, write_deep_ppm),
        (3, lambda name, v: tifffile.imwrite(name, np.dstack([v, 0 * v[..., 0]]), photometric="rgb", extrasamples=[0])),
        (3, lambda name, values: tifffile.imwrite(name, values, photometric="rgb")),
        (5, lambda name, values: tifffile.imwrite(name, values, photometric="minisblack", planarconfig="contig")),
        (
            5,
            lambda name, v: tifffile.imwrite(
                name, v.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"
            ),
        ),
        (5, lambda name, values: tifffile.imwrite(name, values.transpose(2, 0, 1), compression="zlib")),
    ],
)
def test_a_value_range_keeps_the_contrast_of_twelve_bits_in_any_number_of_bands(bands, write):
    expected = np.dstack([np.roll(RAMP, 9 * band, axis=1) for band in range(bands)])
    write("deep", (expected * 4095 / 255).round().astype(np.uint16))
    assert read_image("deep", bands, [0, 4095]).permute(1, 2, 0).tolist() == expected.tolist()


def test_bands_are_never_dropped_silently():
    tifffile.imwrite("bands.tif", np.zeros((8, 8, 5), np.uint8), photometric="minisblack", planarconfig="contig")
    with pytest.raises(InputError, match=r"bands\.tif: it has 5 channels.*model\.channels=5"):
        read_image("bands.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_turn_as_others_do(orientation):
    pixels, tag = photos(1, 5, 7)[0].permute(1, 2, 0).numpy(), (274, "H", 1, orientation, True)
    tifffile.imwrite("deep.tif", pixels.astype("u2") * 257, photometric="rgb", extratags=[tag])
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save("plain.png", exif=exif)
    assert_identical(read_image("deep.tif"), read_image("plain.png"))


def test_a_folder_of_floats_has_one_scale():
    for number in range(8):
        Image.fromarray(np.where(np.eye(8) * (number == 5), 255, 51 if number else 1).astype("f4")).save(
            f"{number}.tif"
        )
    assert open_source(".").train.images[:, 0, 0, 1].tolist() == [1] + [51] * 7


def test_a_dark_16_bit_pgm_stays_dark():
    Path("dark.pgm").write_bytes(b"P5 1 1 65535 " + struct.pack(">H", 257))
    assert read_image("dark.pgm", 1).item() == 1


def test_a_value_range_leaves_eight_bits_alone():
    Image.fromarray(RAMP.astype(np.uint8)).save("8.png")
    assert read_image("8.png", 1, [0, 4095])[0].tolist() == RAMP.tolist()


def test_four_channels_are_bands_and_not_transparency():
    Image.new("RGBA", (2, 2), (1, 2, 3, 4)).save("rgb-nir.png")
    assert read_image("rgb-nir.png", channels=4)[:, 0, 0].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    Path("huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(InputError, match=r"huge\.pgm: it has more than 134,217,728 pixels"):
        read_image("huge.pgm")


@settings(suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "GIF", "WEBP"]), st.integers(0, 400), st.binary(max_size=8), st.booleans()
)
def test_a_damaged_file_is_read_or_named_and_never_a_crash(format_, place, noise, cut):
    Image.fromarray(photos(1)[0].permute(1, 2, 0).numpy()).save("image", format_)
    whole = Path("image").read_bytes()
    Path("image").write_bytes(whole[:place] + noise + (b"" if cut else whole[place + len(noise) :]))
    try:
        outcome = read_image("image").dtype
    except UnreadableImage as error:
        outcome = error.name
    assert outcome in (torch.uint8, "image")


def test_a_16_bit_png_with_soft_alpha_is_read_on_white():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    values = np.random.default_rng(0).integers(0, 40_000, (5, 7, 4))
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values.astype(">u2")))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 7, 5, 16, 6, 0, 0, 0))
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    colour, opacity = values[..., :3] / 257, values[..., 3:] / 65535
    np.testing.assert_allclose(read_image("a.png").permute(1, 2, 0), colour * opacity + 255 * (1 - opacity), atol=0.51)


def test_a_png_with_a_large_colour_profile():
    Image.new("RGB", (4, 4), (0, 128, 9)).save("a.png", icc_profile=bytes(3_000_000))
    assert read_image("a.png")[:, 0, 0].tolist() == [0, 128, 9]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(("axes", "pages"), [("CYX", [0, 1, 2]), ("ZYX", [0, 0, 0])])
def test_three_pages_are_rgb_only_if_they_are_channels(dtype, axes, pages):
    stack = np.random.default_rng(0).integers(0, 256, (3, 6, 5))
    tifffile.imwrite(
        "a.tif", (stack * (np.iinfo(dtype).max // 255)).astype(dtype), imagej=True, metadata={"axes": axes}
    )
    np.testing.assert_array_equal(read_image("a.tif"), stack[pages])


@pytest.mark.parametrize("zeros", [0, 15])
@pytest.mark.parametrize("form", ["unspecified", "assocalpha", "unassalpha", "planar", "lzw", "grey"])
def test_near_infrared_that_is_marked_as_alpha_fades_nothing(form, zeros, capsys):
    tiff._tell_of_bands.cache_clear()
    bands = np.random.default_rng(0).integers(1, 256, (20, 24, 2 if form == "grey" else 4), np.uint8)
    bands[:zeros, :, -1] = 0  # water
    if form in ("lzw", "grey"):
        Image.fromarray(bands).save("a.tif", compression="tiff_lzw")
    elif form == "planar":
        tifffile.imwrite("a.tif", bands.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    else:
        tifffile.imwrite("a.tif", bands, photometric="rgb", extrasamples=[form])
    for _ in range(2):
        np.testing.assert_array_equal(read_image("a.tif", bands.shape[2] - 1).permute(1, 2, 0), bands[..., :-1])
    assert capsys.readouterr().err.count(f"model.channels={bands.shape[2]}") == 1


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize(("colour", "row"), [(90, [0] * 9 + [60, 255, 255, 255, 200]), (0, [0, 60, 120, 255, 30])])
def test_a_tiff_cut_out_with_soft_edges_is_read_on_white(colour, row, compression, capsys):
    opacity = np.array([row, row])
    image = Image.fromarray(np.dstack([np.full_like(opacity, colour)] * 3 + [opacity]).astype(np.uint8))
    image.save("a.tif", compression=compression)
    np.testing.assert_allclose(read_image("a.tif")[0], 255 - (255 - colour) * opacity / 255, atol=0.51)
    assert not capsys.readouterr().err
