"""Where masks lie, and that they are never taken for photos or classes."""

from pathlib import Path

import numpy as np
import pytest

from ssl_framework.data import ImageDataModule
from ssl_framework.data.masks import find_masks
from ssl_framework.errors import InputError
from tests.data.test_masks_reading import OBJECT, PHOTO, SHAPE, TRUTH, opened, save, with_palette


def sizes(catalog):
    return {name: len(split) for name, split in catalog.parts.items()}


@pytest.mark.parametrize(
    ("photo", "mask", "table"),
    [
        ("images/{}/{}.jpg", "masks/{}/{}.png", {}),
        ("{}/images/{}.jpg", "{}/masks/{}.png", {}),
        ("{}/{}.jpg", "masks/{}/{}_mask.png", {}),
        ("{}/{}.jpg", "{}_labels/{}_L.png", {}),
        ("{}_images/{}.png", "{}_masks/{}.png", {}),
        ("{}/{}.jpg", "{}/{}.png", {}),
        ("{}/{}.jpg", "{}/{}_mask.png", {}),
        ("{}/{}.jpg", "../elsewhere/{}/{}.png", {"mask_folder": "elsewhere"}),
        ("photos/{}/{}.jpg", "truth/{}/{}.png", {"mask_folder": "set/truth"}),
    ],
)
def test_each_photo_gets_its_own_mask(photo, mask, table, capsys):
    truths = {}
    for n, (part, name) in enumerate((part, name) for part in ("train", "test") for name in "ab"):
        truths[save("set/" + photo.format(part, name), PHOTO)] = truth = np.roll(TRUTH, n)
        save("set/" + mask.format(part, name), truth)
    extra = save("set/" + photo.format("train", "c"), PHOTO)
    catalog, masks = opened("set", **table)
    assert (sizes(catalog), catalog.classes, extra in masks) == ({"train": 3, "test": 2}, [], False)
    assert all((masks.read(path, SHAPE).numpy() == truth).all() for path, truth in truths.items())
    assert f"1 images, such as {extra}, have no mask" in capsys.readouterr().err


def test_mvtec():
    photos = [save(f"set/{kind}/000.png", PHOTO) for kind in ("train/good", "test/good", "test/cut", "test/hole")]
    save("set/ground_truth/cut/000_mask.png", OBJECT * 255)
    save("set/ground_truth/hole/000_mask.png", 255 - OBJECT * 255)
    catalog, masks = opened("set")
    assert sizes(catalog) == {"train": 1, "test": 3}
    assert [photo in masks for photo in photos] == [False, False, True, True]
    assert (masks.read(photos[2], SHAPE).numpy() == OBJECT).all()


def test_pascal_voc():
    for name in "abc":
        photo = save(f"set/VOC2012/JPEGImages/{name}.jpg", PHOTO)
        save(f"set/VOC2012/SegmentationClass/{name}.png", with_palette(TRUTH))
        save(f"set/VOC2012/SegmentationObject/{name}.png", with_palette(OBJECT))
    for part, names in {"train": "a\nb\n", "val": "c\n", "trainval": "a\nb\nc\n"}.items():
        save(f"set/VOC2012/ImageSets/Segmentation/{part}.txt", names)
    catalog, masks = opened("set")
    assert (sizes(catalog), catalog.classes) == ({"train": 2, "val": 1}, [])
    assert (masks.read(photo, SHAPE).numpy() == TRUTH).all()


def test_roboflows_table_names_the_classes_of_masks_and_not_of_photos():
    save("set/train/0.jpg", PHOTO)
    save("set/train/0_mask.png", OBJECT)
    save("set/train/_classes.csv", "Pixel Value, Class\n0, background\n1, crack\n")
    catalog, masks = opened("set")
    assert (catalog.classes, masks.classes) == ([], ["background", "crack"])


def test_the_masks_of_several_objects_are_joined():
    photo = save("set/a.png", PHOTO)
    save("set/a_mask.png", TRUTH == 1)
    save("set/a_mask_1.png", TRUTH == 2)
    assert (opened("set")[1].read(photo, SHAPE).numpy() == OBJECT).all()


@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("path,mask,camera\nx/a.jpg,y/1.png,1\nx/b.jpg,,2", {}),
        ("Mask Path;id\ny\\1.png;a\nNA;b", {}),
        ("id,label\na,y/1.png\nb,", {"mask_column": "label"}),
        ("x/a.jpg,y/1.png\nx/b.jpg,", {"mask_column": 2}),
        ("image,mask\na.jpg,1.png\nb.jpg,", {"image_folder": "x", "mask_folder": "y"}),
    ],
)
def test_a_column_of_masks(text, table, capsys):
    first, second = save("x/a.jpg", PHOTO), save("x/b.jpg", PHOTO)
    save("y/1.png", TRUTH)
    catalog, masks = opened(save("table.csv", text), **table)
    assert (list(catalog.parts["all"].store.all_names()), catalog.classes) == ([first, second], [])
    assert (masks.read(first, SHAPE).numpy() == TRUTH).all()
    assert second not in masks
    assert "no column called label" not in capsys.readouterr().err


def test_sources_without_masks():
    photos = [save(f"set/{name}/{n}.jpg", PHOTO) for name in ("mask", "no_mask") for n in range(2)]
    save("set/mask/0.txt", "A caption.")
    save("set/mask/0.json", '{"url": ""}')
    table = save("table.csv", f"path,mask\n{photos[0]},yes\n{photos[2]},no")
    assert [opened(source)[1] for source in ("set", table, photos[0], photos, PHOTO[None])] == [None] * 5
    assert find_masks("cifar10", ["cifar10[0]"], {}) is None


def test_masks_that_are_missing_or_ambiguous_are_named():
    for name in ("images/a/1.jpg", "images/b/1.jpg", "masks/1.png", "../other/2.png"):
        save(f"set/{name}", PHOTO)
    with pytest.raises(InputError, match=r"masks/1\.png could be the mask of .*a/1\.jpg or of .*b/1\.jpg"):
        opened("set")
    with pytest.raises(InputError, match=r"line 2: there is no mask .*masks/2\.png"):
        opened(save("set/table.csv", "path,mask\nimages/a/1.jpg,masks/2.png"))
    with pytest.raises(InputError, match=r"No mask in .*other belongs to an image"):
        opened("set", mask_folder="other")
    with pytest.raises(InputError, match=r"There is no folder .*nowhere"):
        opened("set", mask_folder="nowhere")


def test_pretraining_leaves_out_the_mask_folder():
    for n in range(4):
        save(f"set/photos/{n}.jpg", np.roll(PHOTO, 99 * n))
        save(f"set/truth/{n}.png", TRUTH)
    data = ImageDataModule("set", mask_folder=str(Path("set/truth")))
    assert (len(data.splits.train), data.classes) == (4, [])
