from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.augment import CROP_AND_FLIP, View
from ssl_framework.augment.jigsaw import PIECES, distant_permutations, jigsaw, jigsaw_view
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses.numerics import widen
from ssl_framework.methods.method import Method
from ssl_framework.nn import MLP
from ssl_framework.nn.modes import spare_buffers
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class Jigsaw(Method):
    """Jigsaw puzzles (Noroozi and Favaro, 2016): tell by which of some fixed permutations nine pieces were shuffled.

    The second view is the puzzle. A piece has a quarter of its side.

    Args:
        permutations: How many there are, up to 10,000.
        dim: The width of each piece's embedding.
        hidden_dims: The hidden widths before that embedding. The last layers learn little but where a piece lies,
            so these spare the encoder.
        normalize_pieces: Standardise each piece, so that its brightness and colour don't give its place away.
    """

    view_count = 2
    _ends_with_puzzle = True
    orders: Tensor

    def __init__(
        self,
        permutations: int = 2000,
        dim: int = 1000,
        hidden_dims: Sequence[int] = (),
        normalize_pieces: bool = True,
        **kwargs: Any,
    ) -> None:
        require_between(2, 10_000, permutations=permutations)
        require_positive(dim=dim)
        super().__init__(**kwargs)
        self.normalize_pieces = normalize_pieces
        self.register_buffer("orders", distant_permutations(permutations))
        self.projector = nn.Sequential(MLP(self.backbone.dim, *hidden_dims, dim), nn.BatchNorm1d(dim), nn.ReLU())
        self.head = MLP(PIECES * dim, permutations)

    def objective(self, batch: Batch) -> Output:
        whole, to_cut = batch.views
        with torch.no_grad():  # whole images are what the encoder is used on, so its batch statistics come from them
            features = self.backbone(whole)
        answers = torch.randint(len(self.orders), (len(to_cut),), device=to_cut.device)
        pieces = jigsaw(to_cut, self.orders[answers])
        if self.normalize_pieces:
            pieces = F.instance_norm(pieces, eps=1e-4) * self.backbone.std + self.backbone.mean
        with spare_buffers(self.backbone):
            embeddings = self.projector(self.backbone(pieces))
        logits = widen(self.head(embeddings.view(len(to_cut), -1)))
        accuracy = (logits.argmax(1) == answers).float().mean()
        return Output(F.cross_entropy(logits, answers), features, {"puzzle_top1": accuracy})

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["puzzle_top1"] < 1.5 / len(self.orders):
            return "The puzzles are solved no more often than by chance. Lower lr or permutations."
        return None

    def default_views(self) -> Sequence[View]:
        return CROP_AND_FLIP.edit({"crop_scale": (0.6, 1.0)}), jigsaw_view(self.image_size).edit({"grayscale": 0.66})

    def default_optimization(self) -> Optimization:
        return Optimization("sgd", 0.1, 1e-4, warmup_epochs=5, milestones=[30 / 105, 60 / 105, 90 / 105, 100 / 105])
