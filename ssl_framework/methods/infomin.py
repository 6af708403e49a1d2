from collections.abc import Sequence
from typing import Any

from ssl_framework.augment import View
from ssl_framework.augment.jigsaw import PIECES, encode_jigsaw, jigsaw_view
from ssl_framework.distributed import shuffled
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses import moco_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP, JigsawHead, Queue, Target, split_batch_norms
from ssl_framework.optim import PYCONTRAST, Optimization
from ssl_framework.types import Batch, Output


class InfoMin(Method):
    """InfoMin Aug. (Tian et al., 2020): MoCo with views that share less, by RandAugment and a jigsaw.

    Args:
        temperature: Divides the cosine similarities.
        jigsaw_weight: The jigsaw's share of the loss.
        hidden_dim: The heads' hidden width. By default the backbone's.
        dim: The width of the embeddings.
        queue_size: The number of negatives. Keep it well under the number of training images.
        ema_decay: The key encoder's decay: a constant, or [start, end] along a cosine.
        bn_splits: The number of batch-norm groups in the global batch, as in `MoCo`.
    """

    view_count = 3
    _ends_with_puzzle = True
    sync_batchnorm = False

    def __init__(
        self,
        temperature: float = 0.15,
        jigsaw_weight: float = 0.5,
        hidden_dim: int | None = None,
        dim: int = 128,
        queue_size: int = 65536,
        ema_decay: float | Sequence[float] = 0.999,
        bn_splits: int = 8,
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature, hidden_dim=hidden_dim, queue_size=queue_size, bn_splits=bn_splits)
        require_between(0, 1, jigsaw_weight=jigsaw_weight)
        super().__init__(**kwargs)
        self.temperature, self.jigsaw_weight, self.bn_splits = temperature, jigsaw_weight, bn_splits
        widths = self.backbone.dim, hidden_dim or self.backbone.dim, dim
        self.projector, self.jigsaw_head = MLP(*widths, norm=False), JigsawHead(PIECES, *widths)
        self.target = Target(self.backbone, self.projector, decay=ema_decay)
        self.queue = Queue(queue_size, dim)
        split_batch_norms(self, bn_splits, across_ranks=True)

    def objective(self, batch: Batch) -> Output:
        query_view, key_view, to_cut = batch.views
        features = self.backbone(query_view)
        queries = self.projector(features), self.jigsaw_head(encode_jigsaw(self.backbone, to_cut))
        keys = shuffled(self.target, key_view)
        image, pieces = (moco_loss(query, keys, self.queue.vectors, self.temperature) for query in queries)
        self.queue.push(keys, in_place=True)
        return Output(image.lerp(pieces, self.jigsaw_weight), features, {"image": image, "jigsaw": pieces})

    def default_views(self) -> Sequence[View]:
        view = View(crop_scale=(0.2, 1.0), interpolation="bilinear", randaugment=0.5)
        return view, view, jigsaw_view(self.image_size)

    def default_optimization(self) -> Optimization:
        return PYCONTRAST
