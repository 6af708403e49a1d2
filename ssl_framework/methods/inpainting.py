from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ssl_framework.augment import CROP_AND_FLIP, BlockMasking, View
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses import restoration_terms
from ssl_framework.methods.method import Method
from ssl_framework.nn import PixelDecoder
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class Inpainting(Method):
    """Context encoders (Pathak et al., 2016): paint in the regions of an image that were filled with the mean colour.

    Args:
        mask_share: The share of each image that is hidden.
        cells: The hidden regions are rectangles on a grid of this many cells along each side.
        decoder_widths: The widths of the decoder's convolutions.
    """

    view_count = 1
    _needs_every_patch = True

    def __init__(
        self, mask_share: float = 0.25, cells: int = 8, decoder_widths: Sequence[int] = (256, 128, 64), **kwargs: Any
    ) -> None:
        require_positive(mask_share=mask_share)
        require_between(0, 1, mask_share=mask_share)
        super().__init__(**kwargs)
        self.cells, net, size = cells, self.backbone, self.views[0].size
        require_between(2, size, cells=cells)
        self.masking = BlockMasking((cells, cells), (mask_share, mask_share), probability=1.0)
        self.decoder = PixelDecoder(
            net.dim, net.patch_shape(size), decoder_widths, net.channels, net.framing.shape(size)
        )

    def objective(self, batch: Batch) -> Output:
        (images,) = batch.views
        holed, hidden = self.cut_holes(images)
        tokens = self.backbone.forward_tokens(holed)
        loss, unexplained = restoration_terms(self.decoder(tokens), self.backbone.normalize(images), hidden)
        return Output(loss, tokens.pooled, {"unexplained": unexplained})

    def cut_holes(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The images with holes, and (B, 1, H, W) booleans for where those are."""
        cells = self.masking(images).hidden.view(-1, 1, self.cells, self.cells)
        hidden = F.interpolate(cells.float(), images.shape[2:], mode="nearest-exact").bool()
        return images.where(~hidden, self.backbone.mean), hidden

    def own_pictures(self, images: Tensor) -> Mapping[str, Sequence[Tensor]]:
        if min(images.shape[2:]) != self.views[0].size:
            return {}
        holed, hidden = self.cut_holes(images)
        painted = self.decoder(self.backbone.forward_tokens(holed)) * self.backbone.std + self.backbone.mean
        return {"reconstructions": [holed, images.where(~hidden, painted)]}

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["unexplained"] > 0.98:
            return "The decoder does no better than the mean colour. Lower lr or mask_share."
        return None

    def default_views(self) -> Sequence[View]:
        return [CROP_AND_FLIP.edit({"crop_scale": (0.35, 1.0)})]

    def default_optimization(self) -> Optimization:
        return Optimization("adam", 2e-3, 0.0, {"betas": (0.5, 0.999)}, "none", warmup_epochs=0)
