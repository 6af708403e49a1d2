import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ssl_framework import InputError
from ssl_framework.data import Split, catalog_of, open_source, read_image
from ssl_framework.data.stores import Files, Strings
from tests.helpers import assert_identical, write_folder


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(root / name, "PNG")
    return root


def test_small_images_are_cached_and_photos_are_not(small_folder, photo_folder):
    small, large = open_source(small_folder), open_source(photo_folder)
    assert (small.train.images.shape, len(small.val), small.classes) == ((48, 3, 28, 28), 18, list("abcdef"))
    assert_identical(small.train.images[10], read_image(small_folder / "train/b/2.png"))
    assert large.train.images.name(10) == str(photo_folder / "train/b/2.png")
    assert small.train.labels[10] == large.train.labels[10] == 1


def test_one_image_of_another_size_makes_them_all_photos(tmp_path):
    write(tmp_path, "a.png", "b.png")
    Image.new("RGB", (9, 8)).save("c.png")
    assert isinstance(open_source(tmp_path).train.images, Files)


def test_classes_are_matched_by_name(tmp_path):
    write_folder(tmp_path / "Train", 2, classes="bcd")
    write_folder(tmp_path / "Val", 1, classes="ad")
    splits = open_source(tmp_path)
    assert splits.classes == list("abcd")
    assert (splits.train.labels.tolist(), splits.val.labels.tolist()) == ([1, 1, 2, 2, 3, 3], [0, 3])


@pytest.mark.parametrize("test_files", [[], ["test/1.png"], ["test/images/1.png"]])
def test_without_a_labelled_validation_folder_a_tenth_is_held_out(tmp_path, capsys, test_files):
    write_folder(write(tmp_path, *test_files) / "train", 20, classes="ab")
    splits = open_source(tmp_path)
    assert (len(splits.train), splits.val.labels.tolist()) == (36, [0, 0, 1, 1])
    assert "4 of its images are held out" in capsys.readouterr().err


@given(st.lists(st.integers(-1, 4), min_size=1, max_size=80))
def test_holding_out_is_a_stratified_partition(labels):
    images = Split(torch.arange(len(labels)), torch.tensor(labels))
    rest, held = (images.subset(images.held_by_position(one_in=10) == side) for side in (False, True))
    assert sorted(map(int, [*rest.images, *held.images])) == list(range(len(labels)))
    assert set(rest.labels.tolist()) == set(labels)
    assert set(held.labels.tolist()) == {label for label in labels if labels.count(label) > 1} - {-1}


@pytest.mark.parametrize(
    "names",
    [
        ["1.png", "2.JPG", "é 3.jpeg", "4.png"],
        ["2020/jan/1.png", "2020/feb/2.png", "2021/jan/3.png", "2021/jan/4.png"],
        ["a/1.png", "b/1.png", "c/1.png", "d/1.png"],
        ["all/1.png", "all/2.png", "all/3.png", "all/4.png"],
        ["1.png", "a/2.png", "a/3.png", "b/4.png"],
        ["train/1.png", "train/2.png", "train/3.png", "train/4.png"],
    ],
)
def test_unlabelled_layouts(tmp_path, names):
    splits = open_source(write(tmp_path, *names))
    assert (splits.classes, splits.train.labels.tolist(), len(splits.val)) == ([], [-1] * 4, 4)


def test_a_folder_named_train_among_other_classes_is_a_class(tmp_path):
    splits = open_source(write_folder(tmp_path, 3, classes=["bus", "car", "train"]))
    assert splits.classes == ["bus", "car", "train"]


def test_labels_can_be_ignored_or_insisted_on(tmp_path, small_folder):
    ignored = open_source(small_folder, labels=False)
    assert (ignored.classes, len(ignored.val), ignored.train.labels.unique().tolist()) == ([], 18, [-1])
    write(tmp_path, "cat/x/1.png", "cat/y/2.png", "dog/x/1.png", "dog/2.png")
    assert open_source(tmp_path, labels=True).classes == ["cat", "dog"]
    with pytest.raises(InputError, match=r"stray\.png is in no subfolder"):
        open_source(write(tmp_path, "stray.png"), labels=True)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("val/stray.png", "stray.png is in no subfolder"),
        ("val/A/1.png", "such as 'A', have no training images"),
        ("train/a/camera.DNG", "Leaving out 1 images"),
        ("extra/1.png", "Leaving out extra"),
        ("loose.png", "Leaving out loose files"),
    ],
)
def test_what_is_left_out_is_announced(tmp_path, capsys, name, note):
    open_source(
        write(tmp_path, "train/a/1.png", "train/a/2.png", "train/b/1.png", "train/b/2.png", "val/b/1.png", name)
    )
    assert note in capsys.readouterr().err


def test_litter_and_link_loops_are_ignored(tmp_path):
    write(tmp_path, "1.png", "2.png", "._1.png", ".thumbnails/1.png", "__MACOSX/1.png")
    (tmp_path / "notes.txt").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "itself").symlink_to("itself")
    assert len(open_source(tmp_path).train) == 2


def test_images_are_found_by_their_content_whatever_they_are_called(tmp_path):
    names = [
        "IMG_0001",
        "a.JPG",
        "b.jpg_large",
        "line\nbreak.png",
        "\N{CJK UNIFIED IDEOGRAPH-732B} $(x).png",
        "\udce9.png",
    ]
    write(tmp_path, *names)
    for name in ("README", "a.json", "Thumbs.db", "desktop.ini"):
        (tmp_path / name).write_text("{}")
    (split,) = catalog_of(tmp_path).parts.values()
    assert [split.images.name(n) for n in range(len(split))] == [str(tmp_path / name) for name in names]
    assert len(open_source(tmp_path).train) == 6


def test_an_unlabelled_folder_beside_train_trains_too(tmp_path):
    write_folder(write(tmp_path, "unlabeled/x/1.png", "unlabeled/2.png") / "train", 2, classes="ab")
    write_folder(tmp_path / "test", 1, classes="ab")
    assert open_source(tmp_path).train.labels.tolist() == [0, 0, 1, 1, -1, -1]


@given(st.lists(st.text(st.characters(min_codepoint=1, exclude_categories=()))))
def test_packed_paths_are_the_paths_and_travel_to_workers_in_shared_memory(names):
    packed = Strings(names)
    assert [packed[n] for n in range(len(packed))] == names
    assert all(isinstance(value, torch.Tensor) for value in vars(packed).values())


def test_links_that_lead_up_or_across_mix_no_splits_or_classes(tmp_path):
    write(tmp_path / "set", "train/a/1.png", "train/a/2.png", "train/b/1.png", "val/b/1.png", "../far/1.png")
    for link, target in {"a/up": "../..", "a/see_also": "../b", "b/more": "../../../far"}.items():
        (tmp_path / "set/train" / link).symlink_to(target)
    assert open_source(tmp_path / "set").train.labels.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("folders", "parts", "classes"),
    [
        (["train2017", "val2017"], ["train", "val"], []),
        (["train_images/a", "train_images/b", "test_images/a"], ["test", "train"], ["a", "b"]),
        (["test/a", "test/b"], ["test"], ["a", "b"]),
        (["cat", "dog", "unlabelled"], ["all"], ["cat", "dog"]),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders, parts, classes):
    catalog = catalog_of(write(tmp_path, *(f"{folder}/{n}.png" for folder in folders for n in range(2))))
    assert (list(catalog.parts), catalog.classes) == (parts, classes)


def test_a_validation_folder_may_have_one_class_and_a_labelled_one_single_images(tmp_path):
    write(tmp_path, "many/1.png", "few/a/1.png", "few/b/1.png", "check/b/1.png")
    splits = open_source("many", labelled="few", validation="check")
    assert (splits.labelled.labels.tolist(), splits.val.labels.tolist()) == ([0, 1], [1, -1])


def test_a_folder_that_is_its_own_labelled_set_is_described_once(tmp_path, capsys):
    for folder in ("set/images", "other"):
        for part, count in (("train", 12), ("val", 4), ("test", 2)):
            write_folder(Path(folder, part), count, "ab")
    write_folder(Path("set/masks"), 1, "ab")
    for _ in range(2):
        assert open_source("set", labelled=tmp_path / "set").unused == {"test": 4}
        assert capsys.readouterr().err.count("as annotations of the images") == 1
    assert open_source("set", labelled="other").unused == {"test": 8, "val": 8}


def test_bad_folders(tmp_path, small_folder):
    (tmp_path / "empty").mkdir()
    shutil.make_archive("images", "zip", small_folder)
    for source, message in {
        "empty": "no images in .*empty",
        f"{tmp_path}/emty": "no folder or file .*emty'. Did you mean .*empty",
        "cifar-10": "Did you mean 'cifar10'",
        "images.zip": "is a file",
        "": "no folder",
    }.items():
        with pytest.raises(InputError, match=message):
            open_source(source)


def test_a_drive_without_inode_numbers(monkeypatch):
    write_folder(Path("set"), 3, "abc")
    stat = Path.stat
    monkeypatch.setattr(Path, "stat", lambda *a, **k: os.stat_result((stat(*a, **k).st_mode, 0, *stat(*a, **k)[2:])))
    assert len(catalog_of("set").parts["all"]) == 9


@pytest.mark.parametrize(
    ("layout", "classes"),
    [
        ("unzipped/again/{part}/{label}", ["a", "b"]),
        ("seg_{part}/seg_{part}/{label}", ["a", "b"]),
        ("Chest X-ray {part} v2/{label}", ["a", "b"]),
        ("{part}/images/{label}", ["a", "b"]),
        ("images/{part} masks/{part}", []),
        ("{part}/images {part}/masks", []),
    ],
)
def test_test_images_and_masks_are_never_trained_on(layout, classes, capsys):
    for part, count in (("train", 4), ("test", 2)):
        for number in range(count):
            for pattern in layout.split(" ") if "masks" in layout else [layout]:
                (folder := Path("set", pattern.format(part=part, label="ab"[number % 2]))).mkdir(
                    parents=True, exist_ok=True
                )
                Image.new("L", (8, 8)).save(folder / f"{number}.png")
    splits = open_source("set")
    assert (len(splits.train), len(splits.val), splits.val_part, splits.classes) == (4, 2, "test", classes)
    assert ("masks, as annotations" in capsys.readouterr().err) == ("masks" in layout)


@pytest.mark.parametrize("classes", [["freight_train", "test_tube"], ["mask", "no_mask"], ["label", "logo"]])
def test_classes_may_have_names_like_those_of_splits_and_annotations(classes):
    write_folder(Path("set/wrapper"), 3, classes)
    assert catalog_of("set").classes == classes


@pytest.mark.parametrize(("tested", "classes"), [(2, list("abc")), (1, [])])
def test_folders_of_one_image_are_classes_if_the_test_split_shows_it(tmp_path, capsys, tested, classes):
    write_folder(tmp_path / "train", 1, classes="abc")
    write_folder(tmp_path / "test", tested, classes="abc")
    assert list(open_source(tmp_path).classes) == classes
    assert ("If they are classes, set" in capsys.readouterr().err) == (not classes)
