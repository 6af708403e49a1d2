"""The head of the methods that predict something for each pixel."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from ssl_framework.errors import InputError
from ssl_framework.types import Size, Tokens, shape_of


class PixelDecoder(nn.Module):
    """Maps a backbone's `Tokens` to (B, outputs, height, width). No skip connection lets it bypass them.

    Args:
        dim: The width of the pooled features, which are added to every patch.
        patch_shape: The rows, columns and width of the patches.
        widths: Those of the 3x3 convolutions. After each, the map grows towards `size` by the same factor.
    """

    def __init__(
        self, dim: int, patch_shape: tuple[int, int, int], widths: Sequence[int], outputs: int, size: Size
    ) -> None:
        if not widths or min(widths) < 1:
            raise InputError(f"decoder_widths needs positive widths, such as [128, 64], but is {list(widths)}.")
        super().__init__()
        *grid, width = patch_shape
        self.context, self.layers = nn.Linear(dim, width, bias=False), nn.Sequential()
        for depth, (a, b) in enumerate(pairwise([width, *widths]), start=1):
            pairs = zip(grid, shape_of(size), strict=True)
            rows, columns = (round(cells * (side / cells) ** (depth / len(widths))) for cells, side in pairs)
            grow = nn.Upsample((rows, columns), mode="bilinear")
            self.layers.extend([nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU(), grow])
        self.layers.append(nn.Conv2d(widths[-1], outputs, 1))

    def forward(self, tokens: Tokens) -> Tensor:
        patches = tokens.patches + self.context(tokens.pooled)[:, None]
        return self.layers(patches.mT.unflatten(2, tokens.grid))
