"""Parts of the methods that predict hidden patches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.errors import InputError, require_positive


def sine_positions(grid: tuple[int, int], width: int) -> Tensor:
    """(patches, width) fixed positions, row by row: sines and cosines of the column, and then of the row."""
    if width % 4:
        raise InputError(f"Fixed positions need a width that is a multiple of 4, not {width}. Change it.")
    rows, columns = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
    rates = 10_000 ** -(torch.arange(width // 4) / (width // 4))
    angles = [axis.flatten()[:, None] * rates for axis in (columns, rows)]
    return torch.cat([wave(angle) for angle in angles for wave in (torch.sin, torch.cos)], 1)


@torch.no_grad()
def fix_positions(vit: Any, keep_values: bool) -> None:
    """Stop a timm ViT's positions from learning. Unless they are pretrained, they become `sine_positions`."""
    if (positions := vit.pos_embed) is not None:
        positions.requires_grad_(False)
        if not keep_values:
            waves = sine_positions(vit.patch_embed.grid_size, positions.shape[2])
            positions.zero_()[0, -len(waves) :] = waves


class PatchDecoder(nn.Module):
    """A transformer that predicts something about hidden patches from the tokens of visible ones.

    Args:
        inputs: The width of the tokens.
        outputs: The width of each prediction.
        grid: The rows and columns of the patches.
        width: The transformer's own width.
        depth: Its number of blocks.
        heads: Its number of attention heads.
    """

    positions: Tensor

    def __init__(self, inputs: int, outputs: int, grid: tuple[int, int], width: int, depth: int, heads: int) -> None:
        from timm.models.vision_transformer import Block  # slow to import, and most runs don't need it

        super().__init__()
        require_positive(width=width, depth=depth, heads=heads)
        if width % heads:
            raise InputError(f"A width of {width} can't be shared among {heads} attention heads. Change one of them.")
        norm: Any = partial(nn.LayerNorm, eps=1e-6)
        self.embed = nn.Linear(inputs, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.register_buffer("positions", sine_positions(grid, width))
        self.blocks = nn.Sequential(*(Block(width, heads, qkv_bias=True, norm_layer=norm) for _ in range(depth)))
        self.norm, self.predict = norm(width), nn.Linear(width, outputs)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, tokens: Tensor, keep: Tensor, wanted: Tensor, pooled: Tensor | None = None) -> Tensor:
        """(B, m, outputs) for the (B, m) patches `wanted`, from the (B, n, inputs) `tokens` of the patches `keep`.

        `pooled` is a (B, inputs) token without a position, such as the class token.
        """
        # Attention doesn't depend on the tokens' order, so they needn't go back to their places.
        known = self.embed(tokens) + nn.functional.embedding(keep, self.positions)
        known = known if pooled is None else torch.cat([self.embed(pooled)[:, None], known], 1)
        blanks, (first, *later) = self.mask_token + self.positions, self.blocks
        x = torch.cat([known, nn.functional.embedding(wanted, blanks)], 1)
        # A hidden patch enters the same in every image, so the first block projects each place only once.
        qkv = torch.cat([_qkv(first, known), nn.functional.embedding(wanted, _qkv(first, blanks))], 1)
        if later:
            x = self.blocks[1:-1](_last_tokens(first, x, qkv, x.shape[1]))
            qkv = _qkv(later[-1], x)
        return self.predict(self.norm(_last_tokens(self.blocks[-1], x, qkv, wanted.shape[1])))


def _qkv(block: Any, x: Tensor) -> Tensor:
    return block.attn.qkv(block.norm1(x))


def _last_tokens(block: Any, x: Tensor, qkv: Tensor, count: int) -> Tensor:
    """`block(x)[:, -count:]` of a plain timm block, given `_qkv(block, x)`. The others are only keys and values."""
    queries, keys, values = qkv.unflatten(2, (3, block.attn.num_heads, -1)).unbind(2)
    heads = (part.transpose(1, 2) for part in (queries[:, -count:], keys, values))
    x = x[:, -count:] + block.attn.proj(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
    return x + block.mlp(block.norm2(x))


def patchify(images: Tensor, side: int) -> Tensor:
    """(B, C, H, W) -> (B, patches, side x side x C), with each patch's values by row, column and channel."""
    return images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(patches: Tensor, side: int, grid: tuple[int, int]) -> Tensor:
    cells = patches.reshape(len(patches), *grid, side, side, -1)
    return cells.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)
