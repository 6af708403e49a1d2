"""Optimisers whose steps a CUDA graph can hold: they read their rates from tensors, and read nothing to the host.

torch's own keep the weight decay as a Python number, and on a CPU they read their step counts.
"""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from ssl_framework.distributed.sharding import norms, own_shard, sharded_like, whole
from ssl_framework.optim.scalars import Scalars, scalar

Group = dict[str, Any]

_SQUARE_DECAY = 0.999


class Capturable(torch.optim.Optimizer):
    """The base of these optimisers. A subclass defines `update`.

    A group's `lr` and `weight_decay` stay Python numbers, which schedulers and Lightning's tools read and set.

    Attributes:
        through: What runs the updates, given them as a function and the gradients as its argument.
    """

    through: Callable[..., object] | None = None

    def update(self, group: Group, weights: list[Tensor], lr: Tensor, weight_decay: Tensor) -> None:
        """Take one step for the `weights` of `group` that have a gradient."""
        raise NotImplementedError

    @cached_property
    def _rates(self) -> Scalars:
        return Scalars()

    def write_rates(self) -> None:
        """Copy each group's `lr` and `weight_decay` to its device, if they have changed."""
        for number, group in enumerate(self.param_groups):
            if group["params"]:
                rates = {(number, name): group[name] for name in ("lr", "weight_decay")}
                self._rates.write(rates, group["params"][0].device)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.write_rates()
        if self.through:
            self.through(self._update_with, ([weight.grad for weight in self._weights()],))
        else:
            self._update_groups()
        return loss

    def _weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"]]

    def _update_with(self, gradients: list[Tensor | None]) -> dict[str, Tensor]:
        for weight, gradient in zip(self._weights(), gradients, strict=True):
            weight.grad = gradient
        self._update_groups()
        return {}

    def _update_groups(self) -> None:
        for number, group in enumerate(self.param_groups):
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self.update(group, weights, self._rates[number, "lr"], self._rates[number, "weight_decay"])

    def moments(self, name: str, weights: Iterable[Tensor]) -> list[Tensor]:
        """This rank's rows of each weight's state `name`, which starts as zeros."""
        for weight in weights:
            if self.state[weight].get(name) is None:
                self.state[weight][name] = torch.zeros_like(weight)
        return [own_shard(self.state[weight][name]) for weight in weights]


class Adam(Capturable, torch.optim.Adam):
    def update(self, group: Group, weights: list[Tensor], lr: Tensor, weight_decay: Tensor) -> None:
        own, gradients = _shards(weights, group["maximize"])
        if group["decoupled_weight_decay"]:
            torch._foreach_mul_(own, 1 - lr * weight_decay)
        else:
            gradients = _decayed(gradients, own, weight_decay)
        means, squares = self.moments("exp_avg", weights), self.moments("exp_avg_sq", weights)
        largest = self.moments("max_exp_avg_sq", weights) if group["amsgrad"] else []
        states = [self.state[weight] for weight in weights]
        for state in states:  # torch loads a count onto the CPU
            state["step"] = torch.as_tensor(state.get("step", 0), dtype=torch.float32, device=lr.device)
        # The fused kernel walks through memory, so it needs every tensor laid out as its weight is.
        gradients = [laid_out_like(weight, gradient) for weight, gradient in zip(own, gradients, strict=True)]
        is_dense = all(weight.stride() == mean.stride() for weight, mean in zip(own, means, strict=True))
        beta1, beta2 = group["betas"]
        settings = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "amsgrad": group["amsgrad"], "maximize": False}
        steps = [state["step"] for state in states]
        adam(own, gradients, means, squares, largest, steps, fused=is_dense, lr=lr, weight_decay=0.0, **settings)


class AdamW(Adam, torch.optim.AdamW):
    pass


class SGD(Capturable, torch.optim.SGD):
    def update(self, group: Group, weights: list[Tensor], lr: Tensor, weight_decay: Tensor) -> None:
        own, gradients = _shards(weights, group["maximize"])
        updates, momentum = _decayed(gradients, own, weight_decay), group["momentum"]
        if momentum:
            are_new = [self.state[weight].get("momentum_buffer") is None for weight in weights]
            velocities = self.moments("momentum_buffer", weights)
            for velocity, update, is_new in zip(velocities, updates, are_new, strict=True):
                if is_new:  # so that the first step isn't damped, as in torch
                    velocity.add_(update, alpha=group["dampening"] / momentum)
            torch._foreach_mul_(velocities, momentum)
            torch._foreach_add_(velocities, updates, alpha=1 - group["dampening"])
            updates = [*torch._foreach_add(updates, velocities, alpha=momentum)] if group["nesterov"] else velocities
        torch._foreach_sub_(own, torch._foreach_mul(updates, lr))


class LARS(Capturable):
    """SGD with momentum whose step for each tensor is in proportion to that tensor's norm (You et al., 2017).

    A group with `adapt=False` takes plain momentum steps.
    """

    def __init__(
        self, params: ParamsT, lr: float, weight_decay: float = 0.0, momentum: float = 0.9, trust: float = 0.001
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "trust": trust, "adapt": True}
        super().__init__(params, defaults)

    def update(self, group: Group, weights: list[Tensor], lr: Tensor, weight_decay: Tensor) -> None:
        own, gradients = _shards(weights)
        updates, velocities = _decayed(gradients, own, weight_decay), self.moments("velocity", weights)
        if group["adapt"]:
            weight_norms, update_norms = norms(weights), norms(updates, like=weights)
            ratios = group["trust"] * weight_norms / update_norms
            torch._foreach_mul_(updates, ratios.where((weight_norms > 0) & (update_norms > 0), 1.0).unbind())
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, updates)
        torch._foreach_sub_(own, torch._foreach_mul(velocities, lr))


class Muon(Capturable):
    """Momentum whose step for each weight is orthogonalised (Jordan et al., 2024). torch's own takes no convolutions.

    Steps are scaled to AdamW's usual size (Liu et al., 2025), so one rate serves both. A group with `adapt=False`,
    and any parameter that isn't a matrix or a stack of filters, takes AdamW's steps.
    """

    def __init__(
        self, params: ParamsT, lr: float, weight_decay: float = 0.0, momentum: float = 0.9, iterations: int = 5
    ) -> None:
        if not 0 <= momentum < 1 or iterations < 1:
            raise ValueError("momentum is from 0 to below 1, and iterations at least 1")
        own = {"momentum": momentum, "iterations": iterations, "adapt": True}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, **own})

    def update(self, group: Group, weights: list[Tensor], lr: Tensor, weight_decay: Tensor) -> None:
        momentum, kept = group["momentum"], 1 - lr * weight_decay
        for weight, own, gradient, mean in zip(weights, *_shards(weights), self.moments("mean", weights), strict=True):
            mean.lerp_(gradient, 1 - momentum)
            size: float | Tensor
            if group["adapt"] and weight.ndim > 1 and len(weight) > 1:
                ahead = whole(weight.grad.lerp(self.state[weight]["mean"], momentum))  # type: ignore[union-attr]
                matrix = orthogonalised(ahead.flatten(1), group["iterations"])
                update = own_shard(sharded_like(matrix.view(weight.shape), weight))
                size = 0.2 * math.sqrt(max(matrix.shape))
            else:
                (square,), count = self.moments("square", [weight]), self._count_step(weight)
                square.lerp_(gradient.square(), 1 - _SQUARE_DECAY)
                update, size = mean / ((square / (1 - _SQUARE_DECAY**count)).sqrt() + 1e-8), 1 / (1 - momentum**count)
            own.mul_(kept).addcmul_(update, lr * size, value=-1)

    def _count_step(self, weight: Tensor) -> Tensor:
        state = self.state[weight]
        if not isinstance(count := state.get("count", 0), Tensor):
            state["count"] = scalar(count, weight.device)
        return state["count"].add_(1)

    def state_dict(self) -> dict[str, Any]:
        """The counts are saved as whole numbers, because loading would round a tensor to its weight's precision."""
        saved = super().state_dict()
        counted = {key: own | {"count": int(own["count"])} for key, own in saved["state"].items() if "count" in own}
        return saved | {"state": saved["state"] | counted}


def clip_each(weights: Iterable[Tensor], limit: float) -> None:
    """Scale each weight's gradient down to a norm of at most `limit`."""
    if gradients := [weight.grad for weight in weights if weight.grad is not None]:
        factors = (limit / (norms(gradients) + 1e-6)).clamp(max=1)
        torch._foreach_mul_([*map(own_shard, gradients)], factors.unbind())


def orthogonalised(matrix: Tensor, iterations: int = 5) -> Tensor:
    """`matrix` with its singular values brought near 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T, iterations).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(iterations):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def laid_out_like(weight: Tensor, x: Tensor) -> Tensor:
    return x if x.stride() == weight.stride() else torch.empty_like(weight).copy_(x)


def _shards(weights: list[Tensor], maximize: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """This rank's rows of the weights and of their gradients."""
    gradients = [own_shard(weight.grad) for weight in weights]
    return [*map(own_shard, weights)], [*torch._foreach_neg(gradients)] if maximize else gradients


def _decayed(gradients: list[Tensor], weights: list[Tensor], weight_decay: Tensor) -> list[Tensor]:
    sums = torch._foreach_mul(weights, weight_decay)
    torch._foreach_add_(sums, gradients)
    return [*sums]
