"""The objective and its backward pass in one CUDA graph. To Lightning, it looks like any loss."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ssl_framework.lightning.internals import noting_use_of_trainer
from ssl_framework.nn.graphs import Graphed, Results
from ssl_framework.types import Batch, Output

if TYPE_CHECKING:
    from ssl_framework.methods import Method


def replayed(graphs: Graphed, method: "Method", work: Callable[[Batch], Output], batch: Batch) -> Output:
    """`work(batch)`, whose loss already knows its gradients. Accumulation, scaling and hooks then work as always."""

    def with_gradients(batch: Batch, scale: Tensor) -> Results:
        output = work(batch)
        with torch.autocast(scale.device.type, enabled=False):
            gradients = torch.autograd.grad(output.loss * scale, graphs.state.weights, allow_unused=True)
        torch.clear_autocast_cache()  # or a recording and a plain step would share their copies of the weights
        scalars = {name: value.detach() for name, value in output.scalars("train").items()}
        return {**scalars, "features": output.features.detach(), "gradient": list(gradients)}

    scale = torch.ones((), device=method.device)
    if scaler := getattr(method.trainer.precision_plugin, "scaler", None):
        scale = scaler.scale(scale)
    phase = method.scheduled.phase._replace(switches=repr(method.scheduled.phase.switches))  # type: ignore[arg-type]
    found = graphs(with_gradients, (batch, scale), phase, partial(noting_use_of_trainer, method))
    terms = {name.removeprefix("train/"): found[name].clone() for name in found if name.startswith("train/")}
    loss = _Known.apply(terms.pop("loss"), scale, found["gradient"], *graphs.state.weights)
    return Output(loss, found["features"].clone(), terms)


class _Known(torch.autograd.Function):
    """A `loss` whose `gradients` for the `weights` have been computed at `scale` times their size."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, scale: Tensor, gradients: list[Tensor | None], *weights: Tensor) -> Tensor:
        ctx.scale, ctx.gradients = scale, gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        # The products are new tensors, so the next replay can't overwrite what accumulates.
        products = iter(torch._foreach_mul([each for each in ctx.gradients if each is not None], factor / ctx.scale))
        return None, None, None, *(None if each is None else next(products) for each in ctx.gradients)
