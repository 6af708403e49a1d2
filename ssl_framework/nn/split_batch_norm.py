import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_framework.nn.batch_norms import StandIn, replace_batch_norms


class SplitBatchNorm(StandIn):
    """Batch norm that in training treats the batch as `splits` consecutive groups, as that many devices would."""

    def __init__(self, norm: _BatchNorm, splits: int) -> None:
        super().__init__(norm)
        self.splits = splits

    def normalize(self, x: Tensor) -> Tensor:
        splits = min(self.splits, len(x) // 2)  # one sample alone has no batch statistics
        if not self.training or splits < 2:
            return _BatchNorm.forward(self, x)
        groups = x.tensor_split(splits)
        if self.running_mean is None or self.running_var is None:
            return torch.cat([_BatchNorm.forward(self, group) for group in groups])
        momentum = self.next_momentum()
        means = [self.running_mean.clone() for _ in groups]
        variances = [self.running_var.clone() for _ in groups]
        outputs = [
            F.batch_norm(group, mean, variance, self.weight, self.bias, True, momentum, self.eps)
            for group, mean, variance in zip(groups, means, variances, strict=True)
        ]
        self.running_mean.copy_(torch.stack(means).mean(0))
        self.running_var.copy_(torch.stack(variances).mean(0))
        return torch.cat(outputs)


def split_batch_norms(module: nn.Module, splits: int) -> None:
    """Make every 2-D batch norm inside `module` a `SplitBatchNorm` with `splits` groups."""
    replace_batch_norms(module, lambda norm: SplitBatchNorm(norm, splits), (nn.BatchNorm2d, SplitBatchNorm))
