"""Datasets by name: torchvision's, and the bundled sample."""

import shutil
import socket
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchvision import datasets
from torchvision.datasets import imagenet

from ssl_framework import clock
from ssl_framework.console import announce
from ssl_framework.data.catalog import Catalog
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources.folders import open_folder
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError, first_line, setting
from ssl_framework.storage.atomic import make_folder

_DOWNLOAD_TIMEOUT_SECONDS = 30


def _split(images: np.ndarray | Tensor, labels: ArrayLike, channels_last: bool = False) -> Split:
    images = torch.as_tensor(images)
    if images.ndim == 3:
        images = images[:, None].expand(-1, 3, -1, -1)
    elif channels_last:
        images = images.permute(0, 3, 1, 2).contiguous()
    return Split(images, torch.as_tensor(labels).long())


def _arrays(dataset: type[datasets.VisionDataset], root: Path) -> Catalog:
    train, test = (dataset(root, train=train, download=True) for train in (True, False))
    parts = {"train": _split(train.data, train.targets, True), "test": _split(test.data, test.targets, True)}
    return Catalog(parts, train.classes)


def _stl10(root: Path) -> Catalog:
    train, test = (datasets.STL10(root, split, download=True) for split in ("train+unlabeled", "test"))
    return Catalog({"train": _split(train.data, train.labels), "test": _split(test.data, test.labels)}, train.classes)


def _imagenette(root: Path) -> Catalog:
    def download(partial: Path) -> Path:
        if (archive := root / f"{folder.name}.tgz").is_file():
            shutil.copy(archive, partial)
        datasets.Imagenette(partial, size="320px", download=True)
        return partial / folder.name

    make_folder(folder := root / "imagenette2-320", download)
    if (catalog := open_folder(folder, True, Decoding())) is None:
        raise InputError(f"There are no images in {folder}. Delete it, to download it again.")
    return catalog


def _imagenet(root: Path) -> Catalog:
    def unpack(partial: Path) -> None:
        announce(f"Unpacking ImageNet into {folder / split}. This can take an hour.")
        if not (folder / imagenet.META_FILE).exists():
            imagenet.parse_devkit_archive(folder)
        getattr(imagenet, f"parse_{split}_archive")(folder, folder=partial.name)

    folder = root / "imagenet"
    try:
        for split in ("train", "val"):
            if not (folder / split).exists() and not (folder / imagenet.ARCHIVE_META[split][0]).exists():
                raise RuntimeError(f"The {split} archive is missing.")
            make_folder(folder / split, unpack)
            packed = (archive for archive in (folder / split).glob("n*.tar") if not archive.with_suffix("").is_dir())
            if any(packed) or any((folder / split).glob("*.JPEG")):
                raise InputError(f"{folder / split} is only partly unpacked. Delete it, to unpack it again.")
        train, val = (datasets.ImageNet(folder, split) for split in ("train", "val"))
    except RuntimeError as error:
        raise InputError(
            "ImageNet can't be downloaded without an account. Get the ILSVRC2012 devkit, train and val archives from "
            f"image-net.org and put them in {folder}, or give a folder with train/ and val/ as the data."
        ) from error

    def listed(part: datasets.ImageNet) -> Split:
        return Split(Files.of([path for path, _ in part.samples], Decoding()), torch.tensor(part.targets))

    return Catalog({"train": listed(train), "val": listed(val)}, train.wnids)


def _fashion_mnist_sample(root: Path) -> Catalog:
    with np.load(Path(__file__).parents[1] / "fashion_mnist" / "sample.npz") as arrays:
        train, test = (_split(arrays[f"{split}_images"], arrays[f"{split}_labels"]) for split in ("train", "test"))
    return Catalog({"train": train, "test": test}, datasets.FashionMNIST.classes)


DATASETS: dict[str, Callable[[Path], Catalog]] = {
    "cifar10": partial(_arrays, datasets.CIFAR10),
    "cifar100": partial(_arrays, datasets.CIFAR100),
    "stl10": _stl10,
    "fashion-mnist": partial(_arrays, datasets.FashionMNIST),
    "fashion-mnist-sample": _fashion_mnist_sample,
    "imagenette": _imagenette,
    "imagenet": _imagenet,
}


def open_dataset(name: str, root: Path, decoding: Decoding) -> Catalog:
    """The dataset `name`, downloaded into `root` if it isn't there."""
    # torchvision sets no timeout, and would wait for ever behind a firewall that drops packets.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        with clock.stopped():
            catalog = DATASETS[name](root)
    except (OSError, RuntimeError, HTTPException) as error:
        raise InputError(
            f"Couldn't download {name} into {root}: {first_line(error)}. Check the connection, point "
            f"{setting('data.root')} at a copy that torchvision downloaded, or give a folder of images."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return catalog if decoding.channels == 3 else catalog.with_decoding(decoding)
