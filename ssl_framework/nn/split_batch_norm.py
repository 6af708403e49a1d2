import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SplitBatchNorm(nn.BatchNorm2d):
    """Batch norm that in training treats the batch as `splits` consecutive groups, as that many devices would.

    It takes over the tensors of `norm`, so the state dict is a plain batch norm's.
    """

    def __init__(self, norm: nn.BatchNorm2d, splits: int) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
        self.splits = splits
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(norm, name))
        for name, child in norm.named_children():  # timm keeps the activation inside its norm layers
            self.add_module(name, child)
        self.train(norm.training)

    def forward(self, x: Tensor) -> Tensor:
        splits = min(self.splits, len(x) // 2)  # one sample alone has no batch statistics
        x = self._normalize_groups(x.tensor_split(splits)) if self.training and splits > 1 else super().forward(x)
        for child in self.children():
            x = child(x)
        return x

    def _normalize_groups(self, groups: tuple[Tensor, ...]) -> Tensor:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return torch.cat([nn.BatchNorm2d.forward(self, group) for group in groups])
        self.num_batches_tracked += 1
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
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
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            module.add_module(name, SplitBatchNorm(child, splits))
        else:
            split_batch_norms(child, splits)
