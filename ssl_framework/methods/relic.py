from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from torch import nn

from ssl_framework.augment import BYOL_VIEWS, SIMCLR_VIEWS, UNAUGMENTED, View
from ssl_framework.errors import require_between, require_known, require_positive
from ssl_framework.losses import euclidean_penalty, relic_terms
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP, Target
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class ReLIC(Method):
    """ReLIC (Mitrovic et al., 2021): a contrastive loss whose distribution over images must not depend on the view.

    Args:
        alpha: The weight of the invariance penalty.
        temperature: Divides the cosine similarities.
        target_network: Score against a moving average of the network, with BYOL's heads. False uses one network.
        hidden_dims: The critic's hidden widths. By default [4096], or with one network [4096, 2048, 1024, 512].
        dim: The width of the embeddings. By default 256, or with one network 128.
        predictor: Whether the online critic is followed by a predictor. By default only with a target network.
        ema_decay: The target's decay: a constant, or [start, end] along a cosine.
        large_crops: How many full-size views there are, unless `views` lists them.
        small_crops: Extra small views, as in ReLICv2. Only the online network sees them.
        small_crop_size: The small views' side. By default 3/7 of `image_size`, in whole ViT patches: 96 px at 224.
        small_crop_scale: The range of their share of the image's area.
        invariance: "kl" is the paper's penalty. "euclidean" is that of its appendix's equation 5, which keeps each
            view's embedding near that of the unaugmented image, and costs one more pass.
        rho: The squared distance, from 0 to 4, up to which the Euclidean penalty is zero.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        temperature: float = 0.2,
        target_network: bool = True,
        hidden_dims: Sequence[int] | None = None,
        dim: int | None = None,
        predictor: bool | None = None,
        ema_decay: float | Sequence[float] = (0.996, 1.0),
        large_crops: int = 2,
        small_crops: int = 0,
        small_crop_size: int | None = None,
        small_crop_scale: Sequence[float] = (0.05, 0.14),
        invariance: str = "kl",
        rho: float = 0.0,
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature, dim=dim, small_crop_size=small_crop_size)
        require_between(0, alpha=alpha, small_crops=small_crops)
        require_between(2, large_crops=large_crops)
        require_known("invariance", invariance, ("kl", "euclidean"))
        require_between(0, 4, rho=rho)
        super().__init__(**kwargs)
        self.is_euclidean, self.rho = invariance == "euclidean", rho
        self.alpha, self.temperature, self.large_crops = alpha, temperature, len(self.views)
        require_between(2, **{"The number of views": self.large_crops})

        patch = 16 if self.image_size >= 96 else 1
        size = small_crop_size or patch * round(self.image_size * 3 / 7 / patch)
        models = islice(cycle(self.views), small_crops)
        small = [replace(view, size=size, crop_scale=small_crop_scale) for view in models]
        self.set_views([*self.views, *small, *[UNAUGMENTED] * self.is_euclidean])

        if hidden_dims is None:
            hidden_dims = [4096] if target_network else [4096, 2048, 1024, 512]
        if predictor is None:
            predictor = target_network
        dim = dim or (256 if target_network else 128)
        self.projector = MLP(self.backbone.dim, *hidden_dims, dim)
        self.predictor = MLP(dim, *hidden_dims[:1], dim) if predictor else nn.Identity()
        self.target = Target(self.backbone, self.projector, decay=ema_decay) if target_network else None

    def objective(self, batch: Batch) -> Output:
        features = [self.backbone(view) for view in batch.views]
        projections = [self.projector(h) for h in features]
        original = projections.pop() if self.is_euclidean else None
        online = [self.predictor(z) for z in projections]
        if self.target is None:
            target = projections[: self.large_crops]
        else:
            target = [self.target(view) for view in batch.views[: self.large_crops]]
        # With one network a crop would be scored against its very own embedding.
        same_crop_pairs = self.target is not None and len(online) > 2
        contrastive, invariance = relic_terms(online, target, self.temperature, same_crop_pairs)
        if original is not None:
            invariance = euclidean_penalty(original, projections, self.rho)
        terms = {"contrastive": contrastive, "invariance": invariance}
        return Output(contrastive + self.alpha * invariance, features[0], terms)

    def default_views(self) -> Sequence[View]:
        views = BYOL_VIEWS if self.hparams["target_network"] else SIMCLR_VIEWS
        return list(islice(cycle(views), self.hparams["large_crops"]))

    def default_optimization(self) -> Optimization:
        return Optimization("lars", lr=0.2 if self.hparams["target_network"] else 0.3, weight_decay=1.5e-6)
