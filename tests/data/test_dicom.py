"""DICOM's steps from stored values to shades, against the formulas of the standard's PS3.3, C.11."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ssl_framework import InputError
from ssl_framework.augment.spatial import to_float
from ssl_framework.data import Decoding, open_source, read_image
from ssl_framework.data.files import is_image, read_pixels

pydicom = pytest.importorskip("pydicom")
uid = pydicom.uid

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
STORED = np.arange(0, 4096, 4).reshape(32, 32)
RAMP = STORED / STORED.max()


def item(**tags):
    data = pydicom.Dataset()
    data.update(tags)
    return data


def table(entries, first=0, bits=16, kind="<u2"):
    data = item()
    data.add_new("LUTDescriptor", "US", [len(entries) % 2**16, first % 2**16, bits])
    data.add_new("LUTData", *(("OW", entries.astype(kind).tobytes()) if kind else ("US", entries.tolist())))
    return [data]


def scan(stored=STORED, syntax=uid.ExplicitVRLittleEndian, **tags):
    data = item(SOPClassUID=uid.CTImageStorage, SOPInstanceUID="1.2.3", Rows=32, Columns=32, SamplesPerPixel=1)
    data.update({"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "PixelRepresentation": int(stored.min() < 0)})
    data.update({"PhotometricInterpretation": "MONOCHROME2"} | tags)
    data.add_new("PixelData", "OW", stored.astype("<i2" if syntax.is_little_endian else ">i2").tobytes())
    data.file_meta = pydicom.dataset.FileMetaDataset(item(TransferSyntaxUID=syntax))
    return data


def assert_shows(data, expected, value_range=None):
    data.save_as("scan.dcm", enforce_file_format=True)
    found = to_float(read_pixels(Path("scan.dcm"), Decoding(1, value_range)))[0]
    np.testing.assert_allclose(found, expected.clip(0, 1), atol=2e-5)


def linear(values, centre, width):
    return (values - (centre - 0.5)) / (width - 1) + 0.5


WINDOW = {"WindowCenter": 40, "WindowWidth": 400}
HOUNSFIELD = {"RescaleSlope": 1, "RescaleIntercept": -1024}


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (WINDOW | {"RescaleSlope": -1, "RescaleIntercept": 2000}, linear(2000 - STORED, 40, 400)),
        (WINDOW | {"RescaleSlope": None, "RescaleIntercept": -1024}, linear(STORED - 1024, 40, 400)),
        (WINDOW | {"RescaleSlope": 0, "RescaleIntercept": None}, linear(STORED, 40, 400)),
        (WINDOW | {"RescaleSlope": 0.1, "VOILUTFunction": ""}, linear(STORED / 10, 40, 400)),
        (WINDOW | HOUNSFIELD | {"VOILUTFunction": "SIGMOID"}, 1 / (1 + np.exp(-4 * (STORED - 1024 - 40) / 400))),
        ({"RescaleSlope": 1e-4, "WindowCenter": 0.2, "WindowWidth": 0.1}, (STORED / 1e4 - 0.2) / 0.1 + 0.5),
        ({"WindowCenter": 0, "WindowWidth": 400}, linear(STORED, 0, 400)),
        ({"WindowCenter": 0, "WindowWidth": 0}, RAMP),
        ({"NumberOfFrames": 0}, RAMP),
        ({"NumberOfFrames": 16}, RAMP),
        ({"BitsStored": None}, RAMP),
        ({"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, 1 - RAMP),
        ({"WindowCenter": None, "WindowWidth": 400, "VOILUTSequence": []}, RAMP),
        (WINDOW | {"ModalityLUTSequence": table(np.arange(4096)[::-1], bits=12)}, linear(4095 - STORED, 40, 400)),
    ],
)
def test_rescales_and_windows(tags, expected):
    assert_shows(scan(**tags), expected)


@pytest.mark.parametrize(
    ("syntax", "kind", "bits", "declared", "first"),
    [
        (uid.ExplicitVRLittleEndian, "<u2", 16, 16, 0),
        (uid.ExplicitVRLittleEndian, None, 12, 12, 100),
        (uid.ExplicitVRLittleEndian, "<u2", 12, 16, 0),
        (uid.ExplicitVRLittleEndian, "<u2", 8, 8, 0),
        (uid.ExplicitVRLittleEndian, "u1", 8, 8, 0),
        (uid.ImplicitVRLittleEndian, "<u2", 16, 16, -500),
        (uid.ExplicitVRBigEndian, ">u2", 16, 16, 0),
    ],
)
def test_a_voi_table_comes_before_the_window(syntax, kind, bits, declared, first):
    def curve(values):
        return (((values - first) / 1999).clip(0, 1) ** 0.5 * (2**bits - 1)).round().astype(int)

    entries = table(curve(first + np.arange(2000)), first, declared, kind)
    assert_shows(
        scan(STORED, syntax, VOILUTSequence=entries, **HOUNSFIELD, **WINDOW), curve(STORED - 1024) / (2**bits - 1)
    )


def test_an_enhanced_file_has_its_rescale_and_window_in_functional_groups():
    frames = [item(FrameVOILUTSequence=[item(**window)]) for window in (WINDOW, WINDOW | {"WindowCenter": 900})]
    shared = [item(PixelValueTransformationSequence=[item(**HOUNSFIELD)])]
    data = scan(np.stack([STORED, STORED.T]), NumberOfFrames=2)
    data.SharedFunctionalGroupsSequence, data.PerFrameFunctionalGroupsSequence = shared, frames
    assert_shows(data, linear(STORED - 1024, 40, 400))
    assert_shows(data, (STORED - 24) / 2000, [-1000, 1000])


@pytest.mark.parametrize("kind", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize(
    ("fill", "tags"),
    [(-2000, {"Value": -2000}), (-2000, {"Value": 63536}), (9001, {"Value": 9005, "RangeLimit": 9000})],
)
def test_padding_is_black_and_takes_no_contrast(kind, fill, tags):
    is_padding = np.eye(32, dtype=bool)[::-1]
    data = scan(np.where(is_padding, fill, STORED), PhotometricInterpretation=kind)
    for name, value in tags.items():
        data.add_new(f"PixelPadding{name}", "SS" if value < 0 else "US", value)
    assert_shows(data, np.where(is_padding, 0, 1 - RAMP if kind == "MONOCHROME1" else RAMP))


def test_a_padding_value_among_real_values_and_an_image_of_padding_alone():
    for stored, expected in ((STORED - 1024, RAMP), (0 * STORED, 0 * RAMP)):
        data = scan(stored)
        data.add_new("PixelPaddingValue", "SS", 0)
        assert_shows(data, expected)


def test_decimal_commas():
    scan(RescaleSlope=0.25, WindowCenter=[400.5, 7], WindowWidth=800).save_as("a.dcm", enforce_file_format=True)
    content = Path("a.dcm").read_bytes().replace(b"0.25", b"0,25").replace(b"400.5", b"400,5")
    np.testing.assert_allclose(
        read_pixels(content, Decoding(1))[0], linear(STORED / 4, 400.5, 800).clip(0, 1), atol=2e-5
    )


@pytest.mark.parametrize(("bits", "stored"), [(8, STORED // 32), (1, STORED // 4 % 2)])
def test_a_picture_of_few_bits_is_taken_as_it_is(bits, stored):
    data = scan(BitsAllocated=bits, BitsStored=bits, HighBit=bits - 1)
    data.PixelData = stored.astype("u1").tobytes() if bits == 8 else pydicom.pixels.pack_bits(stored)
    assert_shows(data, stored / (2**bits - 1))


def test_a_palette_of_bytes_that_are_kept_in_words():
    data = scan(STORED // 16, PhotometricInterpretation="PALETTE COLOR")
    for colour in ("Red", "Green", "Blue"):
        data.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 8])
        data.add_new(f"{colour}PaletteColorLookupTableData", "OW", np.arange(256, dtype="<u2").tobytes())
    assert_shows(data, STORED // 16 / 255)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_files_without_a_preamble_a_header_or_an_extension(syntax):
    Path("scans").mkdir()
    (data := scan(STORED, syntax)).save_as("whole", enforce_file_format=True)
    for start in (128, 132):
        Path(f"scans/{start}").write_bytes(Path("whole").read_bytes()[start:])
    del data.file_meta
    data.save_as("scans/bare", implicit_vr=syntax.is_implicit_VR, little_endian=syntax.is_little_endian)
    np.testing.assert_allclose(to_float(open_source("scans").train.images)[:, 0], [STORED / 4095] * 3, atol=2e-5)


def test_other_files_that_start_alike_are_not_taken_for_dicom():
    Image.new("RGB", (4, 4), (1, 2, 3)).save("a.tga", id_section=b"8 bytes.")
    np.array([8, 100, 3], "<i4").tofile("numbers")
    assert (read_image("a.tga")[:, 0, 0].tolist(), is_image("numbers")) == ([1, 2, 3], False)


def test_a_compression_that_cant_be_read_is_named():
    video = pydicom.dcmread(SAMPLES / "JPGExtended.dcm")
    video.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    video.save_as("video.dcm")
    with pytest.raises(InputError, match=r"MPEG2.*without compression"):
        read_image("video.dcm")
    del video.file_meta
    video.save_as("bare.dcm", implicit_vr=False, little_endian=True)
    with pytest.raises(InputError, match="no DICOM header to say how"):
        read_image("bare.dcm")


@pytest.mark.parametrize("name", ["JPGExtended.dcm", "MR_small_jpeg_ls_lossless.dcm"])
def test_a_missing_plugin_is_named(name):
    plugins = pydicom.pixels.get_decoder(pydicom.dcmread(SAMPLES / name).file_meta.TransferSyntaxUID).available_plugins
    if set(plugins) - {"pillow"}:
        pytest.skip("A plugin is installed.")
    with pytest.raises(InputError, match=r"JPEG.*pip install 'pylibjpeg\[all\]'"):
        read_image(SAMPLES / name)
