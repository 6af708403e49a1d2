"""From a source of images to batches."""

from typing import TYPE_CHECKING

import lazy_loader

from ssl_framework.data.files import read_image
from ssl_framework.data.loader import Loader
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources import catalog_of
from ssl_framework.data.splits import Split, Splits
from ssl_framework.data.train_val import open_source

if TYPE_CHECKING:
    from ssl_framework.data.datamodule import ImageDataModule

# Imported on first use, because it brings in Lightning, which takes seconds.
__getattr__, *_ = lazy_loader.attach(__name__, submod_attrs={"datamodule": ["ImageDataModule"]})
__all__ = ["Decoding", "ImageDataModule", "Loader", "Split", "Splits", "catalog_of", "open_source", "read_image"]
