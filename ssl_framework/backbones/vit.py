"""Masks and attention on an unchanged timm vision transformer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.nn.compiling import compilable

_MODULE = "timm.models.vision_transformer"


def has_tokens(net: nn.Module) -> bool:
    patch_embed = getattr(net, "patch_embed", None)
    return hasattr(net, "num_prefix_tokens") and hasattr(patch_embed, "dynamic_feat_size")


def is_plain_vit(net: nn.Module) -> bool:
    """Whether this is timm's `VisionTransformer` itself, whose steps `tokens` repeats."""
    kind = f"{type(net).__module__}.{type(net).__name__}"
    return has_tokens(net) and kind == f"{_MODULE}.VisionTransformer"


def needs_only_its_class_token(net: Any) -> bool:
    """Whether `features` may skip work on the patches in the last block. A hook would expect to see it."""
    if not is_plain_vit(net) or net.global_pool != "token" or net.grad_checkpointing:
        return False
    # A block that is run again in the backward pass has its own `forward`, and needn't be if little is left of it.
    if "forward" in vars(net) or type(vars(net.blocks[-1]).get("forward")) not in (type(None), partial):
        return False
    is_watched = any(
        part._forward_hooks or part._forward_pre_hooks for part in (net, net.blocks, net.blocks[-1], net.norm)
    )
    return f"{type(net.blocks[-1]).__module__}.{type(net.blocks[-1]).__name__}" == f"{_MODULE}.Block" and not is_watched


@compilable()
def features(net: Any, x: Tensor, keep: Tensor | None) -> Tensor:
    """The pooled features, from the patches `keep` or from all."""
    if not needs_only_its_class_token(net):
        return tokens(net, x, keep, None, None)[0]
    *earlier, last = net.blocks
    x = net.norm_pre(net.patch_drop(_embedded(net, x)) if keep is None else _embedded(net, x, keep))
    for block in earlier:
        x = block(x)
    x = x[:, :1] + last.drop_path1(last.ls1(last.attn(last.norm1(x))[:, :1]))
    return net.forward_head(net.norm(x + last.drop_path2(last.ls2(last.mlp(last.norm2(x))))))


@compilable()
def tokens(
    net: Any, x: Tensor, keep: Tensor | None, mask: Tensor | None, mask_token: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The pooled features and the patch tokens. `Backbone.forward_tokens` describes the arguments."""
    if keep is None and mask is None:
        x = net.forward_features(x)
    else:
        x = net.norm(net.blocks(net.norm_pre(_embedded(net, x, keep, mask, mask_token))))
    return net.forward_head(x), x[:, net.num_prefix_tokens :]


def _embedded(
    net: Any, x: Tensor, keep: Tensor | None = None, mask: Tensor | None = None, mask_token: Tensor | None = None
) -> Tensor:
    x, prefix = net.patch_embed(x), net.num_prefix_tokens
    if mask is not None:
        x = torch.where(mask.view(*x.shape[:-1], 1), 0 if mask_token is None else mask_token.to(x.dtype), x)
    x = net._pos_embed(x)
    if keep is None:
        return x
    return torch.cat([x[:, :prefix], x[:, prefix:].gather(1, keep[..., None].expand(-1, -1, x.shape[2]))], 1)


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
