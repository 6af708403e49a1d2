"""Views as plain data, and the batched kornia operations that make them."""

from ssl_framework.augment.color import ColorJitter, Grayscale, Intensity, Solarize
from ssl_framework.augment.masks import BlockMasking, Mask, TargetMasking, random_patches, take
from ssl_framework.augment.pipeline import Pipeline, center_view
from ssl_framework.augment.randaugment import RandAugmentStep
from ssl_framework.augment.spatial import GaussianBlur, ResizedCrop, Rotation, Shift
from ssl_framework.augment.view import (
    BYOL_VIEWS,
    CROP_AND_FLIP,
    DRQ_VIEW,
    MOCO_V1_VIEW,
    SHIFT_AND_FLIP,
    SIMCLR_VIEWS,
    UNAUGMENTED,
    View,
    dino_views,
    edit_views,
    multi_crop,
)

__all__ = [
    "BYOL_VIEWS",
    "CROP_AND_FLIP",
    "DRQ_VIEW",
    "MOCO_V1_VIEW",
    "SHIFT_AND_FLIP",
    "SIMCLR_VIEWS",
    "UNAUGMENTED",
    "BlockMasking",
    "ColorJitter",
    "GaussianBlur",
    "Grayscale",
    "Intensity",
    "Mask",
    "Pipeline",
    "RandAugmentStep",
    "ResizedCrop",
    "Rotation",
    "Shift",
    "Solarize",
    "TargetMasking",
    "View",
    "center_view",
    "dino_views",
    "edit_views",
    "multi_crop",
    "random_patches",
    "take",
]
