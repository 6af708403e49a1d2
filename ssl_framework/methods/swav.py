import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ssl_framework.augment import View, multi_crop
from ssl_framework.distributed import own_rows, world_size
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses import cross_view_loss, sinkhorn
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP, Prototypes, Queue
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class SwAV(Method):
    """SwAV (Caron et al., 2020): the batch is shared evenly among prototypes, and each crop predicts another's share.

    Args:
        prototypes: The number of prototypes.
        temperature: Divides the cosines of the predictions.
        epsilon: Divides the cosines of the assignments. Smaller values make them sharper.
        local_crops: The number of small views beside the two large ones.
        hidden_dim: The projector's hidden width.
        dim: The width of the embeddings.
        freeze_epochs: How long the prototypes stay fixed at first, up to a tenth of the run.
        queue_size: How many earlier embeddings take part in the assignment. Small batches need some.
        queue_start: The share of the run after which they do.
    """

    def __init__(
        self,
        prototypes: int = 3000,
        temperature: float = 0.1,
        epsilon: float = 0.05,
        local_crops: int = 6,
        hidden_dim: int = 2048,
        dim: int = 128,
        freeze_epochs: float = 1,
        queue_size: int = 0,
        queue_start: float = 0.075,
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature, epsilon=epsilon)
        require_between(0, freeze_epochs=freeze_epochs, queue_size=queue_size, queue_start=queue_start)
        super().__init__(**kwargs)
        self.temperature, self.epsilon = temperature, epsilon
        self.freeze_epochs, self.queue_size, self.queue_start = freeze_epochs, queue_size, queue_start
        self.projector, self.prototypes = MLP(self.backbone.dim, hidden_dim, dim), Prototypes(dim, prototypes)
        self.queues = nn.ModuleList(Queue(queue_size, dim) for _ in range(self.views.global_count) if queue_size)

    def objective(self, batch: Batch) -> Output:
        features = self.backbone.forward_views(batch.views)
        z = self.projector(torch.cat(features)).unflatten(0, (len(features), -1))  # (views, B, dim)
        scores = self.prototypes(z)
        targets = torch.stack([self._assign(view, z[view], scores[view]) for view in range(self.views.global_count)])
        return Output(cross_view_loss(targets, scores, self.temperature), features[0])

    @torch.no_grad()
    def _assign(self, view: int, z: Tensor, scores: Tensor) -> Tensor:
        if not (self.queue_size and self.training):
            return sinkhorn(scores, self.epsilon)
        queue = cast(Queue, self.queues[view])
        earlier = self.prototypes(own_rows(queue.vectors))
        queue.push(z, in_place=True)
        is_full = self.scheduled["steps_queued"] * len(z) * world_size() >= self.queue_size
        counted = (torch.arange(len(z) + len(earlier), device=z.device) < len(z)) | is_full
        return sinkhorn(torch.cat([scores, earlier]), self.epsilon, counted=counted)[: len(z)]

    def schedules(self) -> Mapping[str, float]:
        return {"steps_queued": self.progress.step if self.progress.share >= self.queue_start else 0}

    def frozen_parts(self) -> Iterable[nn.Module]:
        return [self.prototypes] * (self.progress.ramp(self.freeze_epochs, at_most=0.1) < 1)

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if abs(terms["loss"] / math.log(len(self.prototypes.weight)) - 1) < 0.002:
            return "The loss is stuck at ln(prototypes). Lower epsilon to 0.03, or raise freeze_epochs."
        return None

    def default_views(self) -> Sequence[View]:
        large = [View(crop_scale=(0.14, 1.0), interpolation="bilinear")] * 2
        return multi_crop(large, self.hparams["local_crops"], (0.05, 0.14), self.image_size, self.backbone.patch_size)

    def default_optimization(self) -> Optimization:
        return Optimization("lars", lr=0.3, weight_decay=1e-6, final_lr_factor=0.001, exempt_biases=False)
