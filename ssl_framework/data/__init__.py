"""From a dataset's name or a folder to uint8 batches."""

from ssl_framework.data.datamodule import ImageDataModule
from ssl_framework.data.files import read_image
from ssl_framework.data.loader import Loader
from ssl_framework.data.sources import open_source
from ssl_framework.data.splits import Split, Splits

__all__ = ["ImageDataModule", "Loader", "Split", "Splits", "open_source", "read_image"]
