"""The code in an export's README reads every kind of file as `predict` does."""

import re
import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import ssl_framework as sf
from ssl_framework.augment.spatial import to_float
from ssl_framework.backbones import build_backbone
from ssl_framework.data import Decoding, Loader, Split
from ssl_framework.data.stores import Files
from ssl_framework.types import BY_TYPE
from tests.data.test_dicom import HOUNSFIELD, SAMPLES, STORED, WINDOW, item, scan, table, uid
from tests.data.test_files import write_deep_png, write_deep_ppm
from tests.helpers import photos

RGB = photos(1, 40, 52)[0].permute(1, 2, 0).numpy()
DEEP = RGB.astype("u2") * 15 + 7
MASK = (np.arange(52) > 9).repeat(40).reshape(52, 40).T


def readme(folder):
    names = {}
    with chdir(folder):
        for block in re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL):
            exec(block, names)
    return names


@cache
def encoder(channels):
    torch.manual_seed(0)
    return build_backbone("small_cnn", 24, channels=channels, widths=[4, 8], mean=[0.5], std=[0.2]).eval()


def write_pictures():
    turned = [(274, "H", 1, 6, True)]
    Image.fromarray(RGB).save("photo.jpg")
    Image.fromarray(RGB).convert("P").save("palette.tif")
    Image.fromarray(RGB).save("lzw.tif", compression="tiff_lzw")
    Image.fromarray(np.dstack([RGB, RGB[..., 0]])).save("alpha.png")
    Image.fromarray(np.dstack([RGB, RGB[..., 0]])).save("infrared-lzw.tif", compression="tiff_lzw")
    for name, options in {"grey.png": {}, "grey.pgm": {}, "grey-lzw.tif": {"compression": "tiff_lzw"}}.items():
        Image.fromarray(DEEP[..., 0]).save(name, **options)
    write_deep_png("colour.png", DEEP)
    write_deep_ppm("colour.ppm", DEEP)
    write_deep_png("grey-alpha.png", np.dstack([DEEP[..., 0], MASK * np.uint16(65535)]))
    tifffile.imwrite("padded.tif", np.dstack([DEEP, 0 * DEEP[..., 0]]), photometric="rgb", extrasamples=[0])
    write_deep_png("deep-alpha.png", np.dstack([DEEP, MASK * np.uint16(65535)]))
    tifffile.imwrite("floats.tif", np.where(MASK, DEEP[..., 0], np.nan).astype("f4"))
    tifffile.imwrite("signed.tif", DEEP[..., 0].astype("i2") - 500, byteorder=">")
    tifffile.imwrite("turned.tif", DEEP, photometric="rgb", extratags=turned)
    tifffile.imwrite("negative.tif", DEEP[..., 0], photometric="miniswhite")
    tifffile.imwrite("planes.tif", RGB.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    tifffile.imwrite("pages.tif", DEEP.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    tifffile.imwrite("infrared.tif", np.dstack([RGB, RGB[..., 0]]), photometric="rgb")
    tifffile.imwrite("mask.tif", np.dstack([RGB, MASK * np.uint8(255)]), photometric="rgb")
    tifffile.imwrite("deep-mask.tif", np.dstack([DEEP, MASK * np.uint16(65535)]), photometric="rgb")


def write_scans():
    groups = [item(PixelValueTransformationSequence=[item(**HOUNSFIELD)], FrameVOILUTSequence=[item(**WINDOW)])]
    scans = {
        "plain": scan(**HOUNSFIELD),
        "short": scan(NumberOfFrames=16, BitsStored=None, WindowCenter=900.5, WindowWidth=800),
        "window": scan(**HOUNSFIELD, **WINDOW, PhotometricInterpretation="MONOCHROME1"),
        "narrow": scan(RescaleSlope=1e-4, WindowCenter=0.2, WindowWidth=0.1),
        "sigmoid": scan(**HOUNSFIELD, **WINDOW, VOILUTFunction="SIGMOID"),
        "table": scan(**HOUNSFIELD, VOILUTSequence=table(np.arange(2000) ** 2 // 1000, -500)),
        "modality": scan(ModalityLUTSequence=table(np.arange(4096)[::-1], bits=12)),
        "enhanced": scan(SharedFunctionalGroupsSequence=groups),
        "padded": scan(np.where(np.eye(32), -2000, STORED), PhotometricInterpretation="MONOCHROME1"),
        "bytes": scan(BitsAllocated=8, BitsStored=8, HighBit=7),
    }
    scans["padded"].add_new("PixelPaddingValue", "SS", -2000)
    scans["bytes"].PixelData = (STORED // 32).astype("u1").tobytes()
    for name, data in scans.items():
        data.save_as(f"{name}.dcm", enforce_file_format=True)
    Path("comma.dcm").write_bytes(Path("short.dcm").read_bytes().replace(b"900.5", b"900,5"))
    Path("no-preamble").write_bytes(Path("window.dcm").read_bytes()[128:])
    del (bare := scan(STORED, uid.ExplicitVRBigEndian)).file_meta
    bare.save_as("no-header", implicit_vr=False, little_endian=False)
    for name in ("CT_small", "MR_small_RLE", "SC_rgb_rle_16bit", "SC_ybr_full_422_uncompressed", "examples_palette"):
        shutil.copy(SAMPLES / f"{name}.dcm", ".")


def write_bands():
    bands = np.dstack([DEEP, DEEP[::-1, :, :1]])
    write_deep_png("four.png", bands)
    Image.fromarray((bands // 16).astype("u1")).save("bytes.png")
    tifffile.imwrite("four.tif", bands, photometric="rgb")
    tifffile.imwrite("pages.tif", bands.transpose(2, 0, 1).astype("f4"), photometric="minisblack")


@pytest.mark.parametrize(
    ("channels", "value_range", "chosen"),
    [(3, None, (-100, 4095)), (1, [100, 3000], None), (3, None, BY_TYPE), (1, None, None), (4, None, (0, 4095))],
)
def test_every_kind_of_file_gives_our_pixels(channels, value_range, chosen):
    for write in (write_bands,) if channels == 4 else (write_pictures, write_scans):
        write()
    paths = sorted(str(path.absolute()) for path in Path().iterdir() if path.is_file())
    network = encoder(channels)
    network.value_range, network.chosen_range = value_range, chosen
    sf.export_encoder(network, "out", program=False)
    files, preprocess = Files.of(paths, Decoding(channels, value_range, chosen)), readme("out")["preprocess"]
    for path, batch in zip(paths, Loader(Split(files, torch.zeros(len(paths))), 1, 24), strict=True):
        ours, theirs = to_float(batch.images[0]), preprocess(path)
        torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=0, msg=lambda text, path=path: f"{path}: {text}")


@pytest.mark.parametrize(("kind", "channels"), [("png", 3), ("floats", 1), ("bands", 5), ("dcm", 3), ("array", 5)])
def test_a_classifier_gives_what_predict_gives(kind, channels):
    labels = np.arange(16) % 2
    arrays = (np.random.default_rng(0).random((16, 32, 32, channels)) + labels[:, None, None, None] / 9) * 3000
    for number, values in enumerate(arrays):
        (path := Path("images", str(labels[number]), f"{number}.{kind}")).parent.mkdir(parents=True, exist_ok=True)
        if kind == "png":
            Image.fromarray(values[..., 0].astype("u2")).save(path)
        elif kind == "dcm":
            scan(values[..., 0], **HOUNSFIELD).save_as(path, enforce_file_format=True)
        else:
            planes = values.transpose(2, 0, 1).squeeze().astype("f4") / 1000
            tifffile.imwrite(path.with_suffix(".tif"), planes, photometric="minisblack")
    data = (arrays := arrays[:, :24, :24], labels) if kind == "array" else "images"
    scores = sf.evaluate(encoder.__wrapped__(channels), data, checks=False)
    code, found = readme(sf.export(classifier=scores, out="out")), sf.predict(scores, data)
    logits = code["encode"](torch.stack(list(map(code["preprocess"], arrays if kind == "array" else found.paths))))
    confidences, classes = logits.detach().softmax(1).max(1)
    assert [scores.classes[number] for number in classes] == found.classes
    assert confidences.tolist() == pytest.approx(found.confidences, abs=1e-3)
