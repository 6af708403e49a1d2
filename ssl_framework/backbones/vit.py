"""Masks and attention on an unchanged timm vision transformer."""

from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.nn.compiling import compilable


def has_tokens(net: nn.Module) -> bool:
    patch_embed = getattr(net, "patch_embed", None)
    return hasattr(net, "num_prefix_tokens") and hasattr(patch_embed, "dynamic_feat_size")


def is_plain_vit(net: nn.Module) -> bool:
    """Whether this is timm's `VisionTransformer` itself, whose steps `tokens` repeats."""
    kind = f"{type(net).__module__}.{type(net).__name__}"
    return has_tokens(net) and kind == "timm.models.vision_transformer.VisionTransformer"


@compilable()
def tokens(
    net: Any, x: Tensor, keep: Tensor | None, mask: Tensor | None, mask_token: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The pooled features and the patch tokens. `Backbone.forward_tokens` describes the arguments."""
    prefix = net.num_prefix_tokens
    if keep is None and mask is None:
        x = net.forward_features(x)
    else:
        x = net.patch_embed(x)
        if mask is not None:
            x = torch.where(mask.view(*x.shape[:-1], 1), 0 if mask_token is None else mask_token.to(x.dtype), x)
        x = net._pos_embed(x)
        if keep is not None:
            kept = x[:, prefix:].gather(1, keep[..., None].expand(-1, -1, x.shape[2]))
            x = torch.cat([x[:, :prefix], kept], 1)
        x = net.norm(net.blocks(net.norm_pre(x)))
    return net.forward_head(x), x[:, prefix:]


@torch.no_grad()
def last_attention(net: Any, x: Tensor) -> Tensor:
    """(B, heads, patches): where the last block's class token looks, or if that isn't the output, all tokens."""
    attention, inputs = net.blocks[-1].attn, []
    with attention.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        net.forward_features(x)
    queries, keys, _ = attention.qkv(inputs[0]).unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
    queries = queries[:, :, :1] if net.global_pool == "token" else queries
    weights = (attention.q_norm(queries) @ attention.k_norm(keys).mT * attention.scale).softmax(3)
    return weights.mean(2)[..., net.num_prefix_tokens :]
