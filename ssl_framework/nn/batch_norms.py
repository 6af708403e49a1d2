"""Replacements for a network's batch norms, which take their statistics from more or from fewer images."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_framework.distributed import gather, world_size
from ssl_framework.errors import InputError


class StandIn(_BatchNorm):
    """Base class for a replacement of `norm`. It keeps the tensors and their keys. Subclasses define `normalize`."""

    def __init__(self, norm: _BatchNorm) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, norm.affine, norm.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(norm, name))
        for name, child in norm.named_children():  # timm keeps the activation inside its norm layers
            self.add_module(name, child)
        self.train(norm.training)

    def normalize(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        x = self.normalize(x)
        for child in self.children():
            x = child(x)
        return x

    def next_momentum(self) -> float:
        """Counts a batch, and gives its weight in the running statistics."""
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        return 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum

    def _check_input_dim(self, input: Tensor) -> None:
        pass


class FrozenBatchNorm(StandIn):
    """Batch norm that always uses its running statistics, and never updates them. Nothing replaces it."""

    def normalize(self, x: Tensor) -> Tensor:
        has_none = self.running_mean is None
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, has_none, 0.0, self.eps)


def replace_batch_norms(
    module: nn.Module, stand_in: Callable[[_BatchNorm], nn.Module], kinds: tuple[type[_BatchNorm], ...] = (_BatchNorm,)
) -> None:
    for name, child in module.named_children():
        if isinstance(child, FrozenBatchNorm):
            continue
        if isinstance(child, kinds):
            module.add_module(name, stand_in(child))
        else:
            replace_batch_norms(child, stand_in, kinds)


class GlobalBatchNorm(StandIn):
    """Batch norm that in training takes its statistics from the batches of all ranks.

    On a GPU it runs torch's `SyncBatchNorm`. Unlike `SyncBatchNorm`, it also runs on CPUs and keeps timm's activations.
    """

    process_group = None
    _check_non_zero_input_channels = nn.SyncBatchNorm._check_non_zero_input_channels

    def normalize(self, x: Tensor) -> Tensor:
        if not self.training or world_size() == 1:
            return _BatchNorm.forward(self, x)
        if x.is_cuda:
            return nn.SyncBatchNorm.forward(self, x)  # type: ignore[arg-type]
        wide = x.to(torch.promote_types(x.dtype, torch.float32)).movedim(1, -1)
        mean, variance = self._moments(wide.flatten(0, -2))
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        return ((wide - mean) * scale + (0 if self.bias is None else self.bias)).movedim(-1, 1).to(x.dtype)

    def _moments(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        own = torch.stack([*torch.var_mean(rows, 0, correction=0), torch.full_like(rows[0], len(rows))])
        variances, means, counts = gather(own[None]).unbind(1)  # each (ranks, channels)
        count = counts.sum(0)
        mean = (counts * means).sum(0) / count
        variance = (counts * (variances + (means - mean) ** 2)).sum(0) / count
        if self.running_mean is not None and self.running_var is not None:
            momentum = self.next_momentum()
            self.running_mean.lerp_(mean.detach().to(self.running_mean), momentum)
            self.running_var.lerp_((variance * count / (count - 1)).detach().to(self.running_var), momentum)
        return mean, variance


def synchronise_batch_norms(module: nn.Module) -> None:
    """Make every batch norm inside `module` a `GlobalBatchNorm`."""
    replace_batch_norms(module, GlobalBatchNorm)


def settle_batch_norms(module: nn.Module, synchronise: bool, ranks: int) -> None:
    """Before a run, give all batch norms the same kind, including those that a subclass has added."""
    if split := next((m for m in module.modules() if isinstance(m, SplitBatchNorm) and m.across_ranks), None):
        if synchronise:
            raise InputError("Synchronised batch norm would undo MoCo's shuffling. Set sync_batchnorm to false.")
        split_batch_norms(module, split.splits, across_ranks=True)
    elif synchronise and ranks > 1:
        synchronise_batch_norms(module)


class SplitBatchNorm(StandIn):
    """Batch norm that in training treats the batch as `splits` consecutive groups, as that many devices would.

    With `across_ranks`, `splits` counts the groups of the global batch, and each rank takes its share of them.
    """

    def __init__(self, norm: _BatchNorm, splits: int, across_ranks: bool = False) -> None:
        super().__init__(norm)
        self.splits, self.across_ranks = splits, across_ranks

    def normalize(self, x: Tensor) -> Tensor:
        own = math.ceil(self.splits / world_size()) if self.across_ranks else self.splits
        splits = min(own, len(x) // 2)  # one sample alone has no batch statistics
        if not self.training or splits < 2:
            return _BatchNorm.forward(self, x)
        # The backward pass of `tensor_split` would write a whole batch of zeros for each group.
        groups = x.split([len(x) // splits + (group < len(x) % splits) for group in range(splits)])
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


def split_batch_norms(module: nn.Module, splits: int, across_ranks: bool = False) -> None:
    """Make every 2-D batch norm inside `module` a `SplitBatchNorm` with `splits` groups."""
    kinds = nn.BatchNorm2d, SplitBatchNorm
    replace_batch_norms(module, lambda norm: SplitBatchNorm(norm, splits, across_ranks), kinds)
