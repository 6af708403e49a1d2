"""Optimisers, and the settings that choose and schedule one."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ssl_framework.distributed.sharding import norms, own_shard, sharded_like, whole

_SQUARE_DECAY = 0.999


class LARS(torch.optim.Optimizer):
    """SGD with momentum whose step for each tensor is in proportion to that tensor's norm (You et al., 2017).

    A group with `adapt=False` takes plain momentum steps.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.9, trust: float = 0.001
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "trust": trust, "adapt": True}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            own, velocities = [*map(own_shard, weights)], [own_shard(self.state[w]["velocity"]) for w in weights]
            updates = torch._foreach_add([own_shard(w.grad) for w in weights], own, alpha=group["weight_decay"])
            if group["adapt"]:
                weight_norms, update_norms = norms(weights), norms(updates, like=weights)
                ratios = group["trust"] * weight_norms / update_norms
                torch._foreach_mul_(updates, ratios.where((weight_norms > 0) & (update_norms > 0), 1.0).unbind())
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_sub_(own, velocities, alpha=group["lr"])
        return loss


class Muon(torch.optim.Optimizer):
    """Momentum whose step for each weight is orthogonalised (Jordan et al., 2024). torch's own takes no convolutions.

    Steps are scaled to AdamW's usual size (Liu et al., 2025), so one rate serves both. A group with `adapt=False`,
    and any parameter that isn't a matrix or a stack of filters, takes AdamW's steps.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.9, iterations: int = 5
    ) -> None:
        if not 0 <= momentum < 1 or iterations < 1:
            raise ValueError("momentum is from 0 to below 1, and iterations at least 1")
        own = {"momentum": momentum, "iterations": iterations, "adapt": True}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **own})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, momentum = self.state[weight], group["momentum"]
                is_matrix = group["adapt"] and weight.ndim > 1 and len(weight) > 1
                if not state:
                    state["mean"] = torch.zeros_like(weight)
                    state |= {} if is_matrix else {"square": torch.zeros_like(weight), "count": 0}
                mean = state["mean"].lerp_(weight.grad, 1 - momentum)
                if is_matrix:
                    ahead = whole(weight.grad.lerp(mean, momentum)).flatten(1)  # Nesterov's momentum
                    update = sharded_like(orthogonalised(ahead, group["iterations"]).view(weight.shape), weight)
                    size = 0.2 * math.sqrt(max(ahead.shape))
                else:
                    state["count"] += 1
                    square = state["square"].lerp_(weight.grad.square(), 1 - _SQUARE_DECAY)
                    update = mean / ((square / (1 - _SQUARE_DECAY ** state["count"])).sqrt() + 1e-8)
                    size = 1 / (1 - momentum ** state["count"])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"] * size)
        return loss


def orthogonalised(matrix: Tensor, iterations: int = 5) -> Tensor:
    """`matrix` with its singular values brought near 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T, iterations).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(iterations):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
