"""From a source of images to uint8 batches."""

from ssl_framework.data.datamodule import ImageDataModule
from ssl_framework.data.files import read_image
from ssl_framework.data.loader import Loader
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources import catalog_of
from ssl_framework.data.splits import Split, Splits
from ssl_framework.data.splitting import open_source

__all__ = ["Decoding", "ImageDataModule", "Loader", "Split", "Splits", "catalog_of", "open_source", "read_image"]
