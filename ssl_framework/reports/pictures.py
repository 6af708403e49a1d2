"""Pictures of an encoder's inputs, its nearest neighbours and its feature space."""

from collections.abc import Sequence

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.augment import center_view
from ssl_framework.backbones import Backbone
from ssl_framework.backbones.vit import last_attention
from ssl_framework.data import Split
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.pixels import in_8_bits
from ssl_framework.evaluation.features import Features
from ssl_framework.types import Tokens

TILE = 96
_GAP = 3
_MAX_LEGEND = 20


def printable(name: str) -> str:
    """A folder's name needn't be valid Unicode, and matplotlib can't draw one that isn't."""
    return name.encode(errors="replace").decode()


def thumbnails(images: Tensor) -> Tensor:
    """Convert (B, C, H, W) images to uint8 RGB squares of at most `TILE` px, from their first one or three channels."""
    small = center_view(images[:, :3] if images.shape[1] >= 3 else images[:, :1], min(TILE, *images.shape[2:]))
    return (small.nan_to_num().clamp(0, 1) * 255).round().byte().expand(-1, 3, -1, -1).cpu()


def thumbnail_of(images: Split, position: int) -> Image.Image | None:
    """The whole image, at most `TILE` px on its longer side. None if it can't be read."""
    picture = images.store.reader(torch.tensor([position]))(position)
    if isinstance(picture, UnreadableImage):
        return None
    return ImageOps.contain(in_8_bits(picture), (TILE, TILE)).convert("RGB")


def grid(columns: Sequence[Tensor], set_apart: int = 0) -> Image.Image:
    """Batches of `thumbnails` side by side, with a wider gap after the first `set_apart` of them."""
    pitch, apart = TILE + _GAP, 4 * _GAP * (set_apart > 0)
    sheet = Image.new("RGB", (len(columns) * pitch + apart + _GAP, len(columns[0]) * pitch + _GAP), "white")
    for x, column in enumerate(columns):
        for y, pixels in enumerate(column):
            tile = Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((TILE, TILE), Image.Resampling.NEAREST)
            sheet.paste(tile, (_GAP + x * pitch + apart * (x >= set_apart), _GAP + y * pitch))
    return sheet


def neighbours(features: Tensor, images: Tensor, queries: int = 8, count: int = 8) -> Image.Image:
    """A row for each of the first `queries` images: the image, then its `count` nearest neighbours by cosine."""
    unit = F.normalize(features)
    cosines = (unit[:queries] @ unit.T).fill_diagonal_(-torch.inf)
    nearest = cosines.topk(min(count, len(unit) - 1)).indices
    return grid([images[:queries], *images[nearest.T]], set_apart=1)


def attention(encoder: Backbone, images: Tensor) -> list[Tensor]:
    """For up to six heads of a ViT's last block, (B, 3, rows, columns) maps of where it looks."""
    weights = last_attention(encoder.net, encoder.normalize(images)).float().cpu()[:, :6]
    weights = (weights / weights.amax(2, keepdim=True)).unflatten(2, encoder.maskable_grid(images.shape[2]))
    return list(torch.from_numpy(colormaps["inferno"](weights.numpy())[..., :3]).permute(1, 0, 4, 2, 3))


def patch_components(tokens: Tokens) -> Tensor:
    """(B, 3, rows, columns): the first three principal components of all these images' patches, as colours."""
    patches = tokens.patches.flatten(0, 1).cpu().double()
    components = F.pad(torch.linalg.svd(patches - patches.mean(0), full_matrices=False)[0], (0, 3))[:, :3]
    components *= (components**3).sum(0).sign()  # so that the colours don't flip between epochs
    colours = (1.5 * components * len(components) ** 0.5).sigmoid()
    return colours.view(-1, *tokens.grid, 3).permute(0, 3, 1, 2)


def embedding(features: Features, classes: Sequence[str] = (), kind: str = "validation images") -> Figure:
    """The first two principal components of the unit-length features, coloured by class."""
    unit = F.normalize(features.values.double())
    left, lengths, _ = torch.linalg.svd(unit - unit.mean(0), full_matrices=False)
    points, lengths = F.pad(left * lengths, (0, 1))[:, :2], F.pad(lengths, (0, 1))
    points *= (points**3).sum(0).sign()  # an axis's direction is arbitrary, and shouldn't flip between epochs
    shares = lengths**2 / (lengths**2).sum().clamp(min=1e-30)

    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[], title=f"Features of {len(unit):,} {kind}")
    axes.set(xlabel=f"First component ({shares[0]:.0%} of the variance)", ylabel=f"Second ({shares[1]:.0%})")
    labels = features.labels.unique().tolist()
    palette = colormaps["tab10" if len(labels) <= 10 else "tab20"]
    colours = ["0.85" if label < 0 < len(labels) - 1 else palette(i % palette.N) for i, label in enumerate(labels)]
    dots = [
        axes.plot(*points[features.labels == label].T, "o", ms=3, mew=0, color=colour)[0]
        for label, colour in zip(labels, colours, strict=True)
    ]
    if 1 < len(labels) <= _MAX_LEGEND:
        names = [
            "no label" if label < 0 else printable(str(classes[label] if classes else label)[:30]) for label in labels
        ]
        for text in figure.legend(dots, names, loc="outside right center", frameon=False, markerscale=2).texts:
            text.set_parse_math(False)
    return figure
