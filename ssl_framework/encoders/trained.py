import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.checkpoint import require_fit


@dataclass
class Trained:
    """What rebuilds an encoder: the arguments of `build_backbone`, and the weights by the bare network's keys."""

    name: str
    image_size: int | None
    args: dict[str, Any]
    weights: dict[str, Tensor]
    value_range: list[float] | None = None

    def build(self, image_size: int | None, fix: str) -> Backbone:
        encoder = build_backbone(self.name, image_size or self.image_size, **self.args)
        own = encoder.net.state_dict()
        # Old files lack these.
        counters = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}
        weights = counters | self.weights
        if "pos_embed" in own.keys() & weights.keys() and hasattr(encoder.net, "num_prefix_tokens"):
            weights["pos_embed"] = _resized(weights["pos_embed"], own["pos_embed"], encoder.net)
        require_fit(encoder.net, weights, fix)
        encoder.net.load_state_dict(weights)
        encoder.value_range = self.value_range
        return encoder.eval()


def _resized(saved: Tensor, wanted: Tensor, net: Any) -> Tensor:
    """A timm transformer's position embedding, for another image size."""
    from timm.layers import resample_abs_pos_embed

    prefix = 0 if getattr(net, "no_embed_class", False) else net.num_prefix_tokens
    if saved.shape == wanted.shape or saved.ndim != 3 or math.sqrt(max(0, saved.shape[1] - prefix)) % 1:
        return saved
    return resample_abs_pos_embed(saved, list(net.patch_embed.grid_size), num_prefix_tokens=prefix)
