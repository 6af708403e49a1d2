from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ssl_framework.augment import CROP_AND_FLIP, View, random_patches, take
from ssl_framework.errors import require_between
from ssl_framework.losses import mae_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import PatchDecoder, fix_positions, patchify, unpatchify
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class MAE(Method):
    """MAE (He et al., 2022): a small decoder restores the pixels of the patches that the encoder never saw.

    Judge it by fine-tuning. A linear probe and kNN understate it.

    Args:
        backbone: A timm ViT.
        mask_share: The share of the patches that are hidden.
        normalize_targets: Standardise each patch's pixels before comparing.
        decoder_dim: The decoder's width.
        decoder_depth: Its number of blocks.
        decoder_heads: Its number of attention heads.
    """

    view_count = 1
    _needs_every_patch = True

    def __init__(
        self,
        backbone: str = "timm/vit_base_patch16_224",
        mask_share: float = 0.75,
        normalize_targets: bool = True,
        decoder_dim: int = 512,
        decoder_depth: int = 8,
        decoder_heads: int = 16,
        **kwargs: Any,
    ) -> None:
        require_between(0, 1, mask_share=mask_share)
        super().__init__(backbone=backbone, **kwargs)
        self.mask_share, self.normalize_targets = mask_share, normalize_targets
        self.grid, self.side = self.backbone.maskable_grid(self.views[0].size), self.backbone.patch_size
        fix_positions(self.backbone.net, keep_values=self.starts_pretrained)
        values = self.side**2 * self.backbone.channels
        self.decoder = PatchDecoder(self.backbone.dim, values, self.grid, decoder_dim, decoder_depth, decoder_heads)

    def objective(self, batch: Batch) -> Output:
        (images,) = batch.views
        keep, hidden = random_patches(len(images), self.grid, self.mask_share, images.device)
        predictions, features = self.restore(images, keep, hidden)
        patches = take(patchify(self.backbone.normalize(images), self.side), hidden)
        loss, flat = (mae_loss(x, patches, self.normalize_targets) for x in (predictions, 0 * predictions.detach()))
        return Output(loss, features, {"unexplained": loss.detach() / (flat + 1e-12)})

    def restore(self, images: Tensor, keep: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, hidden, values) predictions from the patches `keep`, and the pooled features of those."""
        tokens = self.backbone.forward_tokens(images, keep=keep)
        return self.decoder(tokens.patches, keep, hidden, tokens.pooled), tokens.pooled

    def own_pictures(self, images: Tensor) -> Mapping[str, Sequence[Tensor]]:
        """What the encoder saw, and the restored image. With normalised targets, patches get their true brightness."""
        if images.shape[2] != self.views[0].size:
            return {}
        keep, hidden = random_patches(len(images), self.grid, self.mask_share, images.device)
        patches = patchify(self.backbone.normalize(images), self.side)
        restored, true = self.restore(images, keep, hidden)[0].to(patches), take(patches, hidden)
        if self.normalize_targets:
            restored = restored * true.std(2, keepdim=True) + true.mean(2, keepdim=True)
        filled = (patches.scatter(1, hidden[..., None].expand_as(true), x) for x in (0 * true, restored))
        pictures = [unpatchify(x, self.side, self.grid) * self.backbone.std + self.backbone.mean for x in filled]
        return {"reconstructions": pictures}

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["unexplained"] > 0.98:
            return "The decoder does no better than a flat patch. Lower lr or mask_share."
        return None

    def default_views(self) -> Sequence[View]:
        return [replace(CROP_AND_FLIP, crop_scale=(0.2, 1.0))]

    def default_optimization(self) -> Optimization:
        return Optimization("adamw", 1.5e-4, 0.05, {"betas": (0.9, 0.95)}, warmup_epochs=40)
