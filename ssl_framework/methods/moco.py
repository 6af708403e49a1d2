from collections.abc import Sequence
from typing import Any

import torch

from ssl_framework.augment import MOCO_V1_VIEW, View
from ssl_framework.distributed import shuffled
from ssl_framework.errors import InputError, require_positive
from ssl_framework.losses import moco_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP, Queue, Target, split_batch_norms
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class MoCo(Method):
    """MoCo (He et al., 2020; v2, Chen et al., 2020): each query picks its key against a queue of earlier keys.

    Args:
        version: 1 or 2. It sets the defaults of the head, the temperature, the views and the schedule.
        temperature: Divides the cosine similarities. By default 0.07 in v1 and 0.2 in v2.
        hidden_dim: The head's hidden width. By default v1's head is linear, and v2's as wide as the backbone.
        dim: The width of the embeddings.
        queue_size: The number of negatives. Keep it well under the number of training images.
        ema_decay: The key encoder's decay: a constant, or [start, end] along a cosine.
        bn_splits: The number of batch-norm groups in the global batch, like the paper's 8 devices. Keys are shuffled
            among them, so that a query can't find its key by their common batch statistics.
        symmetric: Let each view be the query in turn, and add the two losses.
    """

    view_count = 2
    sync_batchnorm = False

    def __init__(
        self,
        version: int = 2,
        temperature: float | None = None,
        hidden_dim: int | None = None,
        dim: int = 128,
        queue_size: int = 65536,
        ema_decay: float | Sequence[float] = 0.999,
        bn_splits: int = 8,
        symmetric: bool = False,
        **kwargs: Any,
    ) -> None:
        if version not in (1, 2):
            raise InputError(f"MoCo's version must be 1 or 2, but is {version!r}. The third is the class MoCoV3.")
        require_positive(temperature=temperature, hidden_dim=hidden_dim, dim=dim)
        require_positive(queue_size=queue_size, bn_splits=bn_splits)
        super().__init__(**kwargs)
        self.temperature = temperature or (0.07 if version == 1 else 0.2)
        self.bn_splits, self.symmetric = bn_splits, symmetric
        hidden = [hidden_dim or self.backbone.dim] if hidden_dim or version == 2 else []
        self.projector = MLP(self.backbone.dim, *hidden, dim, norm=False)
        self.target = Target(self.backbone, self.projector, decay=ema_decay)
        self.queue = Queue(queue_size, dim)
        split_batch_norms(self, bn_splits, across_ranks=True)

    def objective(self, batch: Batch) -> Output:
        a, b = batch.views
        pairs = [(a, b), (b, a)] if self.symmetric else [(a, b)]
        features = [self.backbone(query_view) for query_view, _ in pairs]
        queries = torch.cat([self.projector(h) for h in features])
        keys = torch.cat([shuffled(self.target, key_view) for _, key_view in pairs])
        loss = len(pairs) * moco_loss(queries, keys, self.queue.vectors, self.temperature)
        self.queue.push(keys, in_place=True)
        return Output(loss, features[0])

    def default_views(self) -> Sequence[View]:
        view = MOCO_V1_VIEW
        if self.hparams["version"] == 2:
            view = view.edit({"jitter": 0.8, "jitter_strength": (0.4, 0.4, 0.4, 0.1), "blur": 0.5})
        return view, view

    def default_optimization(self) -> Optimization:
        milestones = (0.6, 0.8) if self.hparams["version"] == 1 else ()
        return Optimization("sgd", lr=0.03, weight_decay=1e-4, warmup_epochs=0, milestones=milestones)
