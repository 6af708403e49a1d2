"""The puzzle of Jigsaw, PIRL and InfoMin: a view of 255 px gives 3 x 3 cells of 85, and a patch of 64 from each."""

import numpy as np
import torch
from torch import Tensor, nn

from ssl_framework.augment.view import CROP_AND_FLIP, View
from ssl_framework.nn.modes import spare_buffers

PIECES = 9


def jigsaw_view(image_size: int) -> View:
    """The view to cut into pieces. Its size is to `image_size` as 255 is to 224."""
    size = 3 * round(image_size * 85 / 224)
    return CROP_AND_FLIP.edit({"interpolation": "bilinear", "size": size, "crop_scale": (0.6, 1.0)})


def piece_size(view_size: int) -> int:
    return round(view_size // 3 * 64 / 85)


def distant_permutations(count: int) -> Tensor:
    """(count, 9) orders of the pieces. Of a fixed random pool, each is the farthest from its nearest predecessor."""
    pool = np.unique(np.random.RandomState(0).rand(4 * count + 1000, PIECES).argsort(1), axis=0).astype(np.int8)
    places, chosen, distances = pool.T.copy(), [], np.full(len(pool), PIECES, np.int8)
    for _ in range(count):
        chosen.append(farthest := pool[distances.argmax()])
        distances = np.minimum(distances, (places != farthest[:, None]).sum(0, np.int8))  # Hamming distances
    return torch.tensor(np.stack(chosen), dtype=torch.long)


def jigsaw(view: Tensor, cells: Tensor | None = None) -> Tensor:
    """(B, C, S, S) -> (B x 9, C, P, P): each image's pieces, in the order of the (B, 9) `cells` or a random one."""
    count, cell, size = len(view), view.shape[2] // 3, piece_size(view.shape[2])
    cells = torch.rand(count, PIECES, device=view.device).argsort(1) if cells is None else cells
    gaps = torch.randint(cell - size + 1, (2, count, PIECES), device=view.device)  # so that edges don't line up
    corners = torch.stack([cells // 3, cells % 3]) * cell + gaps
    rows, columns = corners[..., None] + torch.arange(size, device=view.device)  # each (B, 9, P)
    images = torch.arange(count, device=view.device)[:, None, None, None]
    return view[images, :, rows[..., None], columns[:, :, None]].flatten(0, 1).permute(0, 3, 1, 2).contiguous()


def encode_jigsaw(backbone: nn.Module, view: Tensor) -> Tensor:
    """Encode the pieces without updating batch norm's running statistics, which evaluation uses."""
    with spare_buffers(backbone):
        return backbone(jigsaw(view))
