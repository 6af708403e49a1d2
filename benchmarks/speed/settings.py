"""What every contender is given."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

BATCH, PHOTO_BATCH = 256, 64
STEPS = 4  # in a round
HIDDEN, DIM, QUEUE, LR = 512, 128, 4096, 1e-3
# SimCLR's views, as lightly has them: bilinear, and without blur at 32 px.
SMALL_VIEWS = {"interpolation": "bilinear", "blur": 0.0, "solarize": 0.0}
SMALL_VIEWS |= {"crop_scale": (0.08, 1.0), "jitter_strength": (0.8, 0.8, 0.8, 0.2)}
VIT = "vit_tiny_patch16_224"
VIT_ARGS = {"patch_size": 4, "embed_dim": 128, "depth": 4, "num_heads": 4, "mlp_ratio": 2}
VIT_BATCH, LOCAL_CROPS, LOCAL_SIZE, PROTOTYPES = 64, 6, 16, 4096
VIT_STEPS = {"dino": STEPS, "mae": 5 * STEPS}  # rounds of about three seconds
DECODER = {"decoder_dim": 128, "decoder_depth": 2, "decoder_heads": 4}
PHOTO_VIEWS = SMALL_VIEWS | {"blur": 0.5}


def _work(backbone: str, image_size: int, batch: int, steps: int) -> dict[str, Any]:
    return {"backbone": backbone, "image_size": image_size, "batch": batch, "steps": steps}


# SimCLR on the usual networks, and DINO with the paper's head and eight small crops.
# Above 32 px, the images are photos on disk.
# A GPU's round is as long as the queue of 16 workers, so that only the first gains from what they did in the warm-up.
NETWORKS = {
    "cifar": {"cpu": _work("resnet18_cifar", 32, 32, 1), "cuda": _work("resnet18_cifar", 32, 512, 32)},
    "resnet": {"cpu": _work("resnet18", 112, 32, 2), "cuda": _work("resnet50", 224, 128, 32)},
    "vit": {"cpu": _work(f"timm/{VIT}", 112, 32, 2), "cuda": _work("timm/vit_small_patch16_224", 224, 128, 32)},
    "dino-photos": {"cpu": _work(f"timm/{VIT}", 112, 8, 2), "cuda": _work("timm/vit_small_patch16_224", 224, 64, 16)},
}


@dataclass
class Data:
    """`small` is a file of uint8 images and their labels, read once for all contenders."""

    small: str
    photos: list[str]
    device: str = "cpu"

    def images(self, count: int = 10_000) -> tuple[Tensor, Tensor]:
        images, labels = torch.load(Path(self.small), mmap=True)
        rows = torch.arange(count) % len(images)
        return images[rows], labels[rows]

    def photo_paths(self, count: int = 2000) -> list[str]:
        return [self.photos[index % len(self.photos)] for index in range(count)]
