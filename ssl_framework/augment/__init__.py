"""Views as plain data, and the batched kornia operations that make them."""

from ssl_framework.augment.color import ColorJitter, Grayscale, Solarize
from ssl_framework.augment.pipeline import Pipeline, center_view
from ssl_framework.augment.spatial import GaussianBlur, ResizedCrop, Shift
from ssl_framework.augment.view import BYOL_VIEWS, SIMCLR_VIEWS, View, edit_views

__all__ = [
    "BYOL_VIEWS",
    "SIMCLR_VIEWS",
    "ColorJitter",
    "GaussianBlur",
    "Grayscale",
    "Pipeline",
    "ResizedCrop",
    "Shift",
    "Solarize",
    "View",
    "center_view",
    "edit_views",
]
