"""Whether an image is like any that a model was fitted on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.seeding import seeded_permutation

FALSE_ALARMS = 0.01
_KEPT = 2000


class Familiar(NamedTuple):
    """The unit-length features of the `known` images, and the `least` cosine to one of them that is usual."""

    known: Tensor
    least: Tensor

    @classmethod
    def of(cls, values: Tensor, groups: Tensor) -> "Familiar":
        """Each image stands in for a new one, and so is compared only with the other groups."""
        kept = seeded_permutation(len(values), 0)[:_KEPT]
        known, groups = F.normalize(values[kept]).half(), groups[kept]
        nearest = (known.float() @ known.float().T).masked_fill(groups[:, None] == groups, -1).amax(1)
        return cls(known, nearest.quantile(FALSE_ALARMS, interpolation="lower"))

    def are_strange(self, values: Tensor) -> Tensor:
        """A read-out's features begin with the encoder's output, which is all that is compared."""
        unit = F.normalize(values[:, : self.known.shape[1]].float().cpu())
        return torch.lt((unit @ self.known.float().T).amax(1), self.least - 1e-3)  # which half precision may lose
