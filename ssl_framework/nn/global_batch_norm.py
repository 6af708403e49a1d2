import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_framework.distributed import gather, world_size
from ssl_framework.nn.batch_norms import StandIn, replace_batch_norms


class GlobalBatchNorm(StandIn):
    """Batch norm that in training takes its statistics from the batches of all ranks.

    On a GPU it is torch's `SyncBatchNorm`. Unlike that, it also runs on CPUs, and keeps timm's activations.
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
