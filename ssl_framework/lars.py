from collections.abc import Callable, Iterable
from typing import Any

import torch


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
            updates = torch._foreach_add([weight.grad for weight in weights], weights, alpha=group["weight_decay"])
            if group["adapt"]:
                weight_norms, update_norms = (torch.stack(torch._foreach_norm(each)) for each in (weights, updates))
                ratios = group["trust"] * weight_norms / update_norms
                torch._foreach_mul_(updates, ratios.where((weight_norms > 0) & (update_norms > 0), 1.0).unbind())
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_sub_(weights, velocities, alpha=group["lr"])
        return loss
