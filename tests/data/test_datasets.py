"""torchvision's own readers, on tiny files in each dataset's real format."""

import http.server
import itertools
import pickle
import shutil
import struct
import tarfile
import threading

import numpy as np
import pytest
import torch
from torchvision import datasets

from ssl_framework import InputError
from ssl_framework.data import open_source
from ssl_framework.data.sources.datasets import DATASETS
from ssl_framework.storage.locations import DATASET_NAMES
from tests.helpers import assert_identical, fashion, photos, write_folder


def test_the_bundled_sample():
    splits = fashion()
    assert (splits.train.images.shape, splits.val.images.shape) == ((8000, 3, 28, 28), (2000, 3, 28, 28))
    assert splits.train.labels.bincount().tolist() == [800] * 10
    assert splits.val.labels.bincount().tolist() == [200] * 10
    assert splits.classes[splits.train.labels[0]] == "Ankle boot"


@pytest.mark.parametrize(("name", "kind"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)])
def test_cifar(tmp_path, monkeypatch, name, kind):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    folder = tmp_path / kind.base_folder
    folder.mkdir()
    for file, _ in kind.train_list + kind.test_list:
        (folder / file).write_bytes(pickle.dumps({"data": photos(2).flatten(1).numpy(), "labels": [1, 0]}))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["cat", "dog"]}))
    splits = open_source(name, str(tmp_path))
    assert_identical(splits.val.images, photos(2))
    assert (len(splits.train), splits.val.labels.tolist(), splits.classes) == (
        2 * len(kind.train_list),
        [1, 0],
        ["cat", "dog"],
    )


def test_stl10_trains_on_its_unlabelled_images_too(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.stl10, "check_integrity", lambda *_: True)
    folder, images = tmp_path / "stl10_binary", photos(2, 96, 96)
    folder.mkdir()
    for split in ("train", "unlabeled", "test"):
        (folder / f"{split}_X.bin").write_bytes(images.mT.numpy().tobytes())
        (folder / f"{split}_y.bin").write_bytes(bytes([2, 1]))
    (folder / "class_names.txt").write_text("bird\nship\n")
    splits = open_source("stl10", str(tmp_path))
    assert_identical(splits.val.images, images)
    assert splits.train.labels.tolist() == [1, 0, -1, -1]


def test_fashion_mnist(tmp_path):
    folder, images = tmp_path / "FashionMNIST" / "raw", fashion().val.images[:3]
    folder.mkdir(parents=True)
    for split in ("train", "t10k"):
        header = struct.pack(">4i", 2051, 3, 28, 28)
        (folder / f"{split}-images-idx3-ubyte").write_bytes(header + images[:, 0].numpy().tobytes())
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 3) + bytes([9, 2, 1]))
    assert_identical(open_source("fashion-mnist", str(tmp_path)).train.images, images)
    assert open_source("fashion-mnist", str(tmp_path), labels=False).train.labels.tolist() == [-1] * 3


@pytest.mark.parametrize(("name", "folder"), [("imagenette", "imagenette2-320"), ("imagenet", "imagenet")])
def test_imagenets(tmp_path, name, folder):
    wnids = ["n01440764", "n02102040"]
    for split, count in (("train", 3), ("val", 2)):
        write_folder(tmp_path / folder / split, count, wnids, enlarge=True)
    torch.save(({wnid: (wnid,) for wnid in wnids}, []), tmp_path / folder / "meta.bin")
    splits = open_source(name, str(tmp_path))
    assert (splits.classes, len(splits.train)) == (wnids, 6)
    np.testing.assert_equal(splits.val.labels.numpy(), [0, 0, 1, 1])


def test_the_command_line_knows_every_datasets_name():
    assert tuple(DATASETS) == DATASET_NAMES


def test_imagenet_that_is_stopped_while_it_unpacks_is_unpacked_again(tmp_path, monkeypatch):
    home, wnids = tmp_path / "imagenet", ["n01440764", "n02102040"]
    write_folder(home / "val", 2, wnids, enlarge=True)
    torch.save(({wnid: (wnid,) for wnid in wnids}, []), home / "meta.bin")
    with tarfile.open(home / datasets.imagenet.ARCHIVE_META["train"][0], "w") as whole:
        for folder in write_folder(tmp_path / "classes", 3, wnids, enlarge=True).iterdir():
            whole.add(shutil.make_archive(folder.name, "tar", folder), f"{folder.name}.tar")
    monkeypatch.setattr(datasets.imagenet, "_verify_archive", lambda *_: None)
    extract, calls = datasets.imagenet.extract_archive, itertools.count()

    def stopping(*args, **kwargs):
        if next(calls) == 2:  # the second class
            assert not (home / "train").exists()
            raise KeyboardInterrupt
        extract(*args, **kwargs)

    monkeypatch.setattr(datasets.imagenet, "extract_archive", stopping)
    with pytest.raises(KeyboardInterrupt):
        open_source("imagenet", str(tmp_path))
    (home / ".partial.train/n0").mkdir(parents=True)  # as a kill leaves it
    splits = open_source("imagenet", str(tmp_path))
    assert (splits.classes, len(splits.train)) == (wnids, 6)
    (home / "train/n03000684.tar").touch()  # as torchvision itself leaves it
    with pytest.raises(InputError, match="only partly unpacked"):
        open_source("imagenet", str(tmp_path))


def test_imagenet_says_where_to_put_it(tmp_path):
    with pytest.raises(InputError, match=r"image-net\.org"):
        open_source("imagenet", str(tmp_path))


@pytest.mark.parametrize("status", [200, 503])
def test_a_failed_download_names_the_fix(tmp_path, monkeypatch, status):
    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)  # 200 is a hotel's login page
            self.end_headers()

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
        with pytest.raises(InputError, match=r"Couldn't download cifar10 .*`data\.root`"):
            open_source("cifar10", str(tmp_path))
        server.shutdown()
