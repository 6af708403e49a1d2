"""n-step double Q-learning on rescaled values (Kapturowski et al., 2019)."""

import torch
from torch import Tensor

from ssl_framework.agents.steps import Steps

_EPSILON = 1e-3
_SHARE_OF_MAX = 0.9


def rescale(x: Tensor) -> Tensor:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x"""
    return x / ((x.abs() + 1).sqrt() + 1) + _EPSILON * x


def unrescale(y: Tensor) -> Tensor:
    """The inverse of h, in a form that subtracts no near-equal numbers."""
    slope = 1 + 2 * _EPSILON
    root = 2 * y.abs() / (slope + (slope**2 + 4 * _EPSILON * y.abs()).sqrt())  # sqrt(|x| + 1) - 1
    return y.sign() * root * (root + 2)


def double_q_errors(q: Tensor, target_q: Tensor, steps: Steps, discount: float, n: int) -> Tensor:
    """(B, T + n, actions) values to (B, T) errors. The online network picks the action that the target values."""
    taken = q[:, :-1].gather(2, steps.previous_action[:, 1:, None])[..., 0]
    best = target_q.gather(2, q.argmax(2, keepdim=True))[..., 0]
    return td_errors(taken, best, steps, discount, n)


def td_errors(taken: Tensor, best: Tensor, steps: Steps, discount: float, n: int) -> Tensor:
    """The n-step target less the value of the action `taken`, or 0 at an episode's final frame.

    A return stops at the end of its episode. After a time limit it still counts the `best` value there.
    """
    returns = future = unrescale(best.detach()).masked_fill(steps.terminated, 0)
    for _ in range(n):
        length = returns.shape[1] - 1
        further = steps.reward[:, 1 : length + 1] + discount * returns[:, 1:]
        returns = torch.where(steps.last[:, :length], future[:, :length], further)
    return (rescale(returns) - taken[:, :length]).masked_fill(steps.last[:, :length], 0)


def priorities(errors: Tensor) -> Tensor:
    """Of (B, T) errors: mostly the largest, as the mean of a long sequence washes them out."""
    sizes = errors.detach().abs()
    return sizes.mean(1).lerp(sizes.amax(1), _SHARE_OF_MAX)
