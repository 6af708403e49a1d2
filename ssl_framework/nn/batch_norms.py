"""What batch norms share that stand in for a network's own."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class StandIn(_BatchNorm):
    """Takes over the tensors of `norm`, so the state dict stays as it was. A subclass defines `normalize`."""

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


def replace_batch_norms(
    module: nn.Module, stand_in: Callable[[_BatchNorm], nn.Module], kinds: tuple[type[_BatchNorm], ...] = (_BatchNorm,)
) -> None:
    for name, child in module.named_children():
        if isinstance(child, kinds):
            module.add_module(name, stand_in(child))
        else:
            replace_batch_norms(child, stand_in, kinds)
