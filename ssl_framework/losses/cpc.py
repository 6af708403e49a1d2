from torch import Tensor
from torch.nn import functional as F

from ssl_framework.distributed import gather, own_positions
from ssl_framework.losses.numerics import dot_products, widen


def cpc_loss(predictions: Tensor, targets: Tensor, offset: int) -> Tensor:
    """Each position's prediction picks the target `offset` rows below it, among all positions of the global batch.

    Both are (B, D, H, W). The predictions of the last `offset` rows have no target, and are left out.
    """
    count, _, height, width = targets.shape
    anchors, candidates = (widen(x).movedim(1, 3).flatten(0, 2) for x in (predictions[:, :, :-offset], targets))
    positives = own_positions(candidates).view(count, height, width)[:, offset:].flatten()
    return F.cross_entropy(dot_products(anchors, gather(candidates)), positives)
