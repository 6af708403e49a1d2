"""What the pixels of mask files mean, and the files that name their classes."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image, ImageFilter, ImageOps

from ssl_framework.data import catalog_of
from ssl_framework.data.masks import IGNORED, find_masks
from ssl_framework.data.masks.class_lists import read_class_list
from ssl_framework.errors import InputError

SHAPE = (48, 64)
PHOTO = np.random.default_rng(0).integers(60, 200, (*SHAPE, 3), np.uint8)
TRUTH = np.zeros(SHAPE, np.uint8)
TRUTH[5:25, 5:30], TRUTH[20:43, 27:59] = 1, 2
OBJECT = (TRUTH > 0).astype(np.uint8)
COLOURS = np.array([[0, 0, 0], [0, 200, 0], [250, 0, 0]], np.uint8)


def save(path, content, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content)
    else:
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
    return str(Path(path).absolute())


def opened(source, **table):
    """The catalog and the masks."""
    catalog = catalog_of(source, table=table)
    return catalog, find_masks(source, [name for s in catalog.parts.values() for name in s.store.all_names()], table)


def read(*pictures, ending=".png", shape=SHAPE, root="set"):
    """The classes and the indices of masks in a parallel folder."""
    photos = [save(f"{root}/images/{n}.jpg", PHOTO) for n in range(len(pictures))]
    for n, picture in enumerate(pictures):
        save(f"{root}/masks/{n}{ending}", picture)
    masks = find_masks(root, photos, {})
    return masks.classes, np.stack([masks.read(photo, shape).numpy() for photo in photos])


def with_palette(indices, colours=COLOURS):
    image = Image.fromarray(indices)
    image.putpalette(np.resize(colours, (256, 3)).tobytes())
    return image


def blurred(pixels):
    return Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(0.8))


@pytest.mark.parametrize(
    "picture",
    [
        OBJECT,
        OBJECT * 255,
        OBJECT * 200,
        OBJECT > 0,
        OBJECT.astype(np.uint16) * 65535,
        np.dstack([OBJECT * 255] * 3),
        COLOURS[OBJECT],
        with_palette(1 - OBJECT, np.array([[255] * 3, [0] * 3], np.uint8)),
    ],
)
def test_foreground_is_a_class_even_at_255_and_background_is_kept(picture):
    classes, found = read(picture)
    assert classes == ["background", "foreground"]
    assert (found == OBJECT).all()


@pytest.mark.parametrize("picture", [TRUTH, TRUTH.astype(np.uint16), np.dstack([TRUTH] * 3), with_palette(TRUTH)])
def test_class_numbers_and_palettes_are_read_by_index(picture):
    classes, found = read(picture)
    assert classes == ["0", "1", "2"]
    assert (found == TRUTH).all()


@given(arrays(np.uint8, (6, 8), elements=st.sampled_from([*range(21), IGNORED])), st.booleans())
def test_any_class_numbers_come_back_unchanged(numbers, has_palette):
    numbers[0, 0] = 3
    colours = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
    picture = with_palette(numbers, colours) if has_palette else numbers
    classes, found = read(picture, shape=(6, 8), root=mkdtemp(dir=Path.cwd()))
    assert len(classes) == numbers[numbers != IGNORED].max() + 1
    assert (found == numbers).all()


def test_palettes_that_differ_between_files_are_read_by_colour():
    classes, found = read(with_palette(TRUTH), with_palette(2 - TRUTH, COLOURS[::-1]))
    assert classes == ["0", "#00c800", "#fa0000"]
    assert (found == TRUTH).all()


def test_evenly_spread_greys_are_classes():
    classes, found = read(np.array([0, 128, 255], np.uint8)[TRUTH])
    assert classes == ["0", "128", "255"]
    assert (found == TRUTH).all()


@pytest.mark.parametrize(
    ("bands", "truth"),
    [
        ((TRUTH, 0 * TRUTH + 255), TRUTH),
        ((0 * OBJECT + 255, OBJECT * 255), OBJECT),
        ((0 * OBJECT, OBJECT * 255), OBJECT),
        ((*np.moveaxis(COLOURS[TRUTH], 2, 0), OBJECT * 100), TRUTH),
    ],
)
def test_masks_with_alpha(bands, truth):
    assert (read(np.dstack(bands))[1] == truth).all()


@pytest.mark.parametrize(
    ("picture", "ending", "truth"),
    [
        (blurred(OBJECT * 255), ".png", OBJECT),
        (OBJECT * 255, ".jpg", OBJECT),
        (blurred(COLOURS[TRUTH]), ".png", TRUTH),
        (COLOURS[TRUTH], ".jpg", TRUTH),
    ],
)
def test_soft_edges_and_jpegs_invent_no_classes(picture, ending, truth):
    classes, found = read(picture, 0 * np.asarray(picture), ending=ending)
    assert len(classes) == truth.max() + 1
    assert (found[0] == truth).mean() > 0.99
    assert not found[1].any()


def test_class_numbers_in_a_jpeg_are_refused():
    with pytest.raises(InputError, match=r"masks/0\.jpg is a JPEG"):
        read(TRUTH, ending=".jpg")


def test_a_thin_class_is_no_soft_edge():
    cracks = TRUTH.copy()
    cracks[45], cracks[:3] = 3, IGNORED
    assert (read(cracks)[1] == cracks).all()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("is_upright", [True, False])
def test_a_mask_turns_with_its_photo(orientation, is_upright):
    truths = {}
    for turn in (orientation, 6):  # the second photo shows how the masks were drawn
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = turn
        photo = save(f"set/images/{turn}.jpg", PHOTO, exif=exif)
        truths[photo] = np.asarray(ImageOps.exif_transpose(Image.open(save("turned.png", TRUTH, exif=exif))))
        save(f"set/masks/{turn}.png", truths[photo] if is_upright else TRUTH)
    masks = opened("set")[1]
    assert all((masks.read(photo, truth.shape).numpy() == truth).all() for photo, truth in truths.items())


LISTS = {
    "labelmap.txt": "# label:color_rgb:parts:actions\nroad:250,0,0::\nvoid:0,0,0::\nred car:0,200,0::\n",
    "label_colors.txt": "250 0 0\troad\n0 0 0\tvoid\n0 200 0\tred car\n",
    "class_dict.csv": "name, r, g, b\nroad, 250, 0, 0\nvoid, 0, 0, 0\nred car, 0, 200, 0\n",
    "classes.csv": "Colour;ID;Name\n#000000;1;void\n#FA0000;0;road\n#00c800;2;red car\n",
    "classes.txt": "road\r\nvoid\r\nred car\r\n\r\n",
    "class_names.txt": "1: void\n0: road\n2: red car\n255: unlabelled\n",
    "_classes.csv": "Pixel Value, Class\n0, road\n1, void\n2, red car\n",
    "data.yaml": "names: [road, void, red car]\n",
}


@pytest.mark.parametrize("name", LISTS)
def test_class_lists_give_the_names_and_the_order_of_colours(name):
    has_colours = read_class_list(Path(save(f"set/{name}", LISTS[name]))).colours
    classes, found = read(COLOURS[TRUTH] if has_colours else TRUTH)
    assert classes == ["road", "void", "red car"]
    assert (found == (np.array([1, 2, 0])[TRUTH] if has_colours else TRUTH)).all()


def test_one_name_is_that_of_the_foreground():
    save("set/classes.txt", "crack")
    assert read(OBJECT * 255)[0] == ["background", "crack"]


@pytest.mark.parametrize(
    ("name", "text", "picture", "message"),
    [
        ("x.txt", "", TRUTH[:40], r"masks/1\.png is 64 x 40 pixels, but its image .*1\.jpg is 64 x 48"),
        ("x.txt", "", "text", r"Can't read the mask .*masks/1\.png"),
        ("x.txt", "", TRUTH.astype(np.uint16) * 300, r"masks/1\.png has the value 300"),
        ("x.txt", "", PHOTO, r"masks/1\.png has the unknown colour"),
        ("classes.txt", "a\nb", TRUTH, r"masks/1\.png has the value 2, but .*classes\.txt"),
        ("labelmap.txt", "a:0,0,0::\nb:0,200,0::", COLOURS[TRUTH], r"1\.png has the unknown colour \(250, 0, 0\)"),
        ("labelmap.txt", "a:0,0,0::\nb:0,200,0::", blurred(COLOURS[TRUTH]), r"1\.png has the unknown colour \(250"),
        ("labelmap.txt", "a:0,0,0::\nb:0,0,0::", TRUTH, r"labelmap\.txt gives 'b'"),
        ("class_dict.csv", "name,r,g,b\na,0,0,300", TRUTH, r"class_dict\.csv has the class"),
    ],
)
def test_bad_masks_are_named(name, text, picture, message):
    save(f"set/{name}", text)
    with pytest.raises(InputError, match=message):
        read(0 * TRUTH, picture)
