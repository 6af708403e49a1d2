"""The polygons of COCO, YOLO and LabelMe."""

import base64
import json
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest

from ssl_framework.data.masks import IGNORED
from ssl_framework.errors import InputError
from tests.data.test_masks_layouts import sizes
from tests.data.test_masks_reading import PHOTO, SHAPE, opened, save

pytestmark = pytest.mark.needs("pycocotools")

OUTER, INNER = [8, 6, 40, 6, 40, 30, 8, 30], [16, 12, 24, 12, 24, 18, 16, 18]
NESTED = np.zeros(SHAPE, np.uint8)
NESTED[6:30, 8:40], NESTED[12:18, 16:24] = 1, 2
RING = (NESTED == 1).astype(np.uint8)
RUNS = {"size": SHAPE, "counts": [len(list(run)) for _, run in groupby(RING.T.ravel())]}
BOTH = [{"category_id": 7, "segmentation": [INNER]}, {"category_id": 3, "segmentation": [OUTER]}]


def coco(annotations, name="a.jpg", height=48):
    categories = [
        {"id": 0, "name": "pets"},
        {"id": 3, "name": "cat", "supercategory": "pets"},
        {"id": 7, "name": "dog"},
    ]
    images = [{"id": 1, "file_name": name, "height": height, "width": 64}]
    annotations = [{"image_id": 1, "category_id": 3} | each for each in annotations]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def labelme(*shapes):
    shapes = [
        {"label": label, "shape_type": kind, "points": points} | dict(more) for label, kind, points, *more in shapes
    ]
    return json.dumps({"shapes": shapes, "imageHeight": 48, "imageWidth": 64})


def yolo(number, ring):
    return f"{number} " + " ".join(map(str, (np.reshape(ring, (-1, 2)) / SHAPE[::-1]).ravel())) + "\n"


def drawn(name, text):
    photo = save("set/a.jpg", PHOTO)
    save(f"set/{name}", text)
    return opened("set")[1].read(photo, SHAPE).numpy()


@pytest.mark.parametrize(
    ("photo", "file"),
    [
        ("{0}/{0}.jpg", "{}/_annotations.coco.json"),
        ("{0}2017/{0}.jpg", "annotations/instances_{}2017.json"),
        ("images/{}.jpg", "annotations/{}.json"),
    ],
)
def test_coco(photo, file):
    for part in ("valid", "train"):
        last, listing = (
            save("set/" + photo.format(part), PHOTO),
            save("set/" + file.format(part), coco(BOTH, f"{part}.jpg")),
        )
    for source, parts in (("set", {"train": 1, "val": 1}), (listing, {"all": 1})):
        catalog, masks = opened(source)
        assert (sizes(catalog), catalog.classes, masks.classes) == (parts, [], ["background", "cat", "dog"])
        assert (masks.read(last, SHAPE).numpy() == NESTED).all()


@pytest.mark.parametrize("segmentation", [RUNS, [INNER, OUTER], [[*OUTER, 8, 6, *INNER, 16, 12]]])
def test_holes_stay_open(segmentation):
    assert (drawn("coco.json", coco([{"segmentation": segmentation}])) == RING).all()


def test_the_crowds_that_cvat_exports_are_masks():
    from pycocotools.mask import encode

    compressed = {"size": SHAPE, "counts": encode(np.asfortranarray(RING))["counts"].decode()}
    for runs in (RUNS, compressed):
        assert (drawn("coco.json", coco([{"segmentation": runs, "iscrowd": 1}])) == RING).all()


def test_boxes_are_no_masks_and_are_ignored_among_polygons():
    assert (drawn("coco.json", coco([BOTH[1], {"bbox": [16, 12, 8, 6]}])) == np.array([0, 1, IGNORED])[NESTED]).all()
    save("set/coco.json", coco([{"bbox": [16, 12, 8, 6], "segmentation": []}]))
    save("set/a.txt", "0 0.5 0.5 0.2 0.2\n")
    assert opened("set")[1] is None


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("{1}/{0}", "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [cat, no]"),
        ("{0}/{1}", "path: /elsewhere\ntrain: images/train\nval: [images/val]\ntest:\nnames: {1: no, 0: cat}"),
        ("{0}", "train: train.txt\nval: val.txt\nnames: [cat, no]"),
    ],
)
def test_yolo(folder, settings):
    photos = []
    for n, (part, text) in enumerate({"train": yolo(1, INNER) + yolo(0, OUTER), "val": ""}.items()):
        photos.append(save(f"set/{folder.format('images', part)}/{n}.jpg", PHOTO))
        save(f"set/{folder.format('labels', part)}/{n}.txt", text)
        save(f"set/{part}.txt", f"./images/{n}.jpg\n")
    for source in (save("set/data.yaml", settings), "set"):
        catalog, masks = opened(source)
        assert (sizes(catalog), masks.classes) == ({"train": 1, "val": 1}, ["background", "cat", "no"])
        assert (masks.read(photos[0], SHAPE).numpy() == NESTED).all()
        assert not masks.read(photos[1], SHAPE).any()


def test_labelme_shapes_and_its_masks_in_base64():
    outer, inner = ("cat", "polygon", np.reshape(OUTER, (-1, 2)).tolist()), [[24, 18], [16, 12]]
    assert (drawn("a.json", labelme(outer, ("dog", "rectangle", inner), ("eye", "point", [[1, 1]]))) == NESTED).all()
    assert (drawn("a.json", labelme(outer, ("_background_", "rectangle", inner))) == RING).all()
    assert drawn("a.json", labelme(("cat", "circle", [[30, 24], [30, 34]]))).sum() == pytest.approx(314, abs=8)
    stamp = base64.b64encode(Path(save("stamp.png", RING[6:30, 8:40])).read_bytes()).decode()
    assert (drawn("a.json", labelme(("cat", "mask", [[8, 6], [39, 29]], ("mask", stamp)))) == RING).all()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("coco.json", coco(BOTH, height=50), r"coco\.json is 64 x 50 pixels"),
        ("coco.json", coco(BOTH)[:-9], r"Can't read the annotations in .*coco\.json"),
        ("coco.json", coco([{"segmentation": RUNS | {"counts": [9]}}]), r"coco\.json: some run lengths"),
        ("coco.json", coco([BOTH[0] | {"category_id": 5}]), r"coco\.json has annotations of the category 5"),
        ("a.txt", yolo(0, OUTER) + "0 8 6 40 6 40 30", r"a\.txt, line 2 isn't a polygon"),
        ("a.json", '{"shapes": [{"shape_type": "polygon"}]}', r"a\.json: 'points' is missing"),
    ],
)
def test_bad_annotations_are_named(name, text, message):
    with pytest.raises(InputError, match=message):
        drawn(name, text)


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    with pytest.raises(InputError, match="pip install pycocotools"):
        drawn("coco.json", coco(BOTH))
