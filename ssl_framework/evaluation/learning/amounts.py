"""`learn`'s head for regression."""

import torch
from torch import Tensor

from ssl_framework.evaluation.heads.regressor import evened, fit_regressor
from ssl_framework.evaluation.learning.learner import Head, Learner


class AmountLearner(Learner):
    """Weighs the parts of the features as for classes. Unlabelled images only help to scale them."""

    def fit(self, train: Tensor, usable: Tensor, taught: Tensor | None = None) -> Head:
        shares, (values, amounts) = self._shares(train), self.labelled.rows(train)
        factors = self._kernels.scale * shares.sqrt().repeat_interleave(torch.tensor(self._kernels.widths))
        is_used = factors > 0
        head = fit_regressor(
            values[:, is_used], amounts, self.rows.groups[train], factors[is_used] * is_used.sum() ** 0.5
        )
        head.weight = head.weight.new_zeros(1, len(factors)).masked_scatter(is_used, head.weight)
        return Head(head, head.kind, self._named(shares))

    def _codes(self, places: Tensor) -> Tensor:
        return evened(self.labelled.labels[self._near[places]])[:, None].float()


def learner_for(targets: Tensor) -> type[Learner]:
    return AmountLearner if targets.is_floating_point() else Learner
