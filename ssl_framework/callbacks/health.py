import warnings

from pytorch_lightning import LightningModule

from ssl_framework.callbacks.monitor import FeatureMonitor
from ssl_framework.errors import require_between
from ssl_framework.evaluation import Features, rankme, spread


class CollapseWarning(UserWarning):
    """The encoder gives nearly the same features for every image."""


class HealthMonitor(FeatureMonitor):
    """Logs `val/rank` (RankMe) and `val/spread` of the backbone's features, and warns of a collapse. Needs no labels.

    Args:
        min_rank: Warn below this effective rank. Features on one line have rank 1.
        min_spread: Warn below this spread. Equal features have 0, and evenly scattered ones 1.
    """

    def __init__(self, min_rank: float = 1.5, min_spread: float = 0.01) -> None:
        super().__init__()
        require_between(0, min_rank=min_rank, min_spread=min_spread)
        self.min_rank, self.min_spread = min_rank, min_spread

    def measure(self, method: LightningModule, val: Features) -> dict[str, float]:
        rank, scatter = rankme(val.values), spread(val.values)
        if (
            (rank < self.min_rank or scatter < self.min_spread)
            and len(val.values) > 2
            and method.trainer.is_global_zero
        ):
            warnings.warn(
                f"The encoder may have collapsed: after {method.global_step} steps its features have rank {rank:.1f} "
                f"and spread {scatter:.3f}. If that lasts, lower lr, lengthen the warm-up or raise ema_decay.",
                CollapseWarning,
                stacklevel=1,
            )
        return {"val/rank": rank, "val/spread": scatter}
