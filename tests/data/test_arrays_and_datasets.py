import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

from ssl_framework import ImageDataModule, InputError
from ssl_framework.callbacks import KNNMonitor, OnlineProbe
from ssl_framework.data import Decoding, Loader, catalog_of, open_source
from tests.helpers import assert_identical, fit, photos, tiny

IMAGES, LABELS = photos(12, 20, 20), torch.arange(12) % 2
LAST = IMAGES.permute(0, 2, 3, 1).numpy()


def pixels(source, size=20, **decoding):
    (split, *_) = catalog_of(source, decoding=Decoding(**decoding)).parts.values()
    return torch.cat([batch.images for batch in Loader(split, 5, size)])


@pytest.mark.parametrize(
    "array",
    [
        LAST,
        IMAGES.numpy(),
        np.asfortranarray(LAST),
        LAST / 255,
        LAST.astype(">f4"),
        LAST.astype(int),
        LAST.astype("u2") * 257,
    ],
)
def test_arrays_in_any_layout_and_type(array):
    np.save("a.npy", array)
    np.savez("b.npz", array)
    np.savez_compressed("c.npz", images=array)
    assert_identical([pixels(name) for name in ("a.npy", "b.npz", "c.npz")], [IMAGES] * 3)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_arrays_are_mapped_and_never_copied_to_a_worker(name):
    (np.save if name == "a.npy" else np.savez)(name, np.zeros((50, 160, 160), np.uint8))
    store = open_source(name).train.images
    assert isinstance(store.load(), np.memmap)
    assert len(pickle.dumps(store)) < 10_000
    assert pixels(name, 16).shape == (50, 3, 16, 16)


@pytest.mark.parametrize(
    "keys", [("x_train", "y_train", "x_test", "y_test"), ("train_images", "train_labels", "val_images", "val_labels")]
)
def test_splits_and_labels_by_their_usual_names(keys):
    np.savez("a.npz", **dict(zip(keys, (LAST[:4], [["b"], ["a"], ["c"], [""]], LAST[4:6], ["c", "b"]), strict=True)))
    splits = open_source("a.npz")
    assert (splits.classes, splits.train.labels.tolist(), splits.val.labels.tolist()) == (
        list("abc"),
        [1, 0, 2, -1],
        [2, 1],
    )


def test_one_scale_serves_a_whole_array_and_lost_contrast_is_pointed_out(capsys):
    np.save("a.npy", np.repeat([1.0, 255.0], 400).reshape(2, 20, 20))
    assert pixels("a.npy")[:, 0, 0, 0].tolist() == [1, 255]
    assert "0 as black and 255 as white" in capsys.readouterr().err
    np.save("b.npy", LAST.astype("u2") * 16)
    torch.testing.assert_close(pixels("b.npy"), IMAGES * (16 / 4095))
    assert "0 as black and 4095 as white" in capsys.readouterr().err
    assert_identical(pixels("b.npy", value_range=[0, 4080]), IMAGES)
    assert "value_range" not in capsys.readouterr().err
    np.save("c.npy", LAST / 255)
    pixels("c.npy", value_range=[0, 4080])  # as an encoder may bring it along
    assert "set value_range" in capsys.readouterr().err


def test_other_arrays_change_no_label_and_a_split_array_counts(capsys):
    split = ["train"] * 8 + ["test"] * 4
    np.savez("a.npz", images=LAST, labels=LABELS, coarse_labels=LABELS * 0, label_names=["p", "q"], split=split)
    splits = open_source("a.npz")
    assert (splits.classes, splits.train.labels.tolist(), len(splits.val)) == (["0", "1"], [0, 1] * 4, 4)
    assert "ignoring coarse_labels, label_names" in capsys.readouterr().err


def test_a_subset_keeps_its_class_names(small_folder):
    assert catalog_of(Subset(datasets.ImageFolder(small_folder / "train"), [8, 30])).classes == ["b", "d"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"features": np.zeros((4, 9))}, r"no images, only features \(4, 9\)"),
        ({"images": LAST, "masks": LAST}, "both images and masks"),
        ({"images": LAST, "labels": np.zeros(3)}, "12 images and 3 labels"),
        ({"images": LAST, "labels": np.eye(12) * 0.9}, "argmax"),
        ({"images": LAST, "labels": np.array([None] * 12)}, "aren't safe to load"),
        ({"images": np.zeros((4, 9, 9, 5), "u1")}, "model.channels=5"),
    ],
)
def test_bad_arrays(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(InputError, match=message):
        open_source("a.npz")


def test_a_cut_array():
    np.save("a.npy", LAST)
    Path("a.npy").write_bytes(Path("a.npy").read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        open_source("a.npy")


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(IMAGES, LABELS, strict=True)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(IMAGES, LABELS),
        Subset(TensorDataset(IMAGES.flip(0) / 255, LABELS.flip(0)), range(11, -1, -1)),
        [
            {"image": transforms.functional.to_pil_image(x), "label": "ab"[y]}
            for x, y in zip(IMAGES, LABELS, strict=True)
        ],
        list(zip(LAST, LABELS.numpy(), strict=True)),
        Streamed(),
    ],
    ids=["tensors", "subset of floats", "dicts of PIL images", "arrays", "iterable"],
)
def test_any_dataset(dataset):
    assert_identical((pixels(dataset), catalog_of(dataset).parts["all"].labels), (IMAGES, LABELS))


def test_torchvisions_datasets_train_with_classes_matched_by_name(photo_folder):
    val = datasets.ImageFolder(
        photo_folder / "val", is_valid_file=lambda path: Path(path).parent.name > "c", allow_empty=True
    )
    val.classes, val.targets = val.classes[3:], [label - 3 for label in val.targets]
    data = ImageDataModule(datasets.ImageFolder(photo_folder / "train"), 16, num_workers=0, validation=val)
    assert {"val/probe_top1", "val/knn_top1"} <= fit(
        tiny("simclr"), OnlineProbe(), KNNMonitor(), datamodule=data
    ).callback_metrics.keys()
    assert (data.classes, data.splits.val.labels.unique().tolist()) == (list("abcdef"), [3, 4, 5])


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (TensorDataset(IMAGES / 127.5 - 1.5), "Remove any Normalize"),
        ([("a.png", 0), ("b.png", 1)], "must give a PIL image"),
        (TensorDataset(IMAGES, IMAGES), "one number or name"),
        (DataLoader(IMAGES), "give its dataset"),
        ([], "is empty"),
    ],
)
def test_bad_datasets(dataset, message):
    with pytest.raises(InputError, match=message):
        open_source(dataset)


def test_labels_of_any_shape_can_be_ignored():
    arrays = {"images": np.zeros((9, 8, 8), np.uint8), "labels": np.ones((9, 14), np.uint8)}
    np.savez("many.npz", **arrays)
    for source in ("many.npz", arrays):
        assert len(catalog_of(source, labels=False).parts["all"]) == 9
        assert catalog_of(source).classes == []
        with pytest.raises(InputError, match="several labels"):
            catalog_of(source, labels=True)
    arrays["labels"] = np.ones((9, 4, 2))
    assert len(catalog_of(arrays, labels=False).parts["all"]) == 9
    with pytest.raises(InputError, match=r"set `data\.labels=False`"):
        catalog_of(arrays)
