"""n-step double Q-learning on rescaled values (Kapturowski et al., 2019), and the network that it trains."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.agents.actors import Steps
from ssl_framework.losses.numerics import no_autocast
from ssl_framework.nn import MLP

_EPSILON = 1e-3
_SHARE_OF_MAX = 0.9


class RecurrentHead(nn.Module):
    """Maps features to Q-values with an LSTM, which also sees the last action and reward, and duelling heads."""

    def __init__(self, features: int, actions: int, width: int, feed_action: bool = True) -> None:
        super().__init__()
        self.actions, self.feed_action = actions, feed_action
        self.lstm = nn.LSTMCell(features + actions + 1, width)
        self.value, self.advantage = MLP(width, width, 1, norm=False), MLP(width, width, actions, norm=False)

    def forward(self, features: Tensor, steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, T, features) and the initial (B, 2, width) state to (B, T, actions) Q-values and the final state."""
        with no_autocast(features):  # half precision would round away the differences between actions
            goes_on = (steps.age > 0)[..., None].to(self.lstm.weight_ih.dtype)
            action = F.one_hot(steps.previous_action, self.actions) * self.feed_action
            before = torch.cat([action, steps.reward[..., None]], 2).to(goes_on) * goes_on
            (hidden, cell), outputs = state.to(goes_on).unbind(1), []
            for x, kept in zip(torch.cat([features, before], 2).unbind(1), goes_on.unbind(1), strict=True):
                hidden, cell = self.lstm(x, (hidden * kept, cell * kept))
                outputs.append(hidden)
            output = torch.stack(outputs, 1)
            advantage = self.advantage(output)
            return self.value(output) + advantage - advantage.mean(2, keepdim=True), torch.stack([hidden, cell], 1)


class QNetwork(nn.Module):
    """The torsos and the head, which Q-learning trains. The second encoder's features are passed in as `given`."""

    def __init__(self, torsos: Sequence[nn.Module], head: RecurrentHead) -> None:
        super().__init__()
        self.torsos, self.head = nn.ModuleList(torsos), head

    def forward(self, images: Tensor, given: list[Tensor], steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
        """`images` are (B x T, stack, H, W), each of `given` is (B x T, dim), and `steps` are (B, T)."""
        features = torch.cat([*(torso(images) for torso in self.torsos), *given], 1)
        return self.head(features.unflatten(0, steps.age.shape), steps, state)


def rescale(x: Tensor) -> Tensor:
    """h(x) = sign(x) (sqrt(|x| + 1) - 1) + 0.001 x"""
    return x / ((x.abs() + 1).sqrt() + 1) + _EPSILON * x


def unrescale(y: Tensor) -> Tensor:
    """The inverse of `rescale`, in a form that avoids cancellation."""
    slope = 1 + 2 * _EPSILON
    root = 2 * y.abs() / (slope + (slope**2 + 4 * _EPSILON * y.abs()).sqrt())  # sqrt(|x| + 1) - 1
    return y.sign() * root * (root + 2)


def double_q_errors(q: Tensor, target_q: Tensor, steps: Steps, discount: float, n: int) -> Tensor:
    """(B, T) TD errors of (B, T + n, actions) Q-values. The online network picks the action and the target rates it."""
    taken = q[:, :-1].gather(2, steps.previous_action[:, 1:, None])[..., 0]
    best = target_q.gather(2, q.argmax(2, keepdim=True))[..., 0]
    return td_errors(taken, best, steps, discount, n)


def td_errors(taken: Tensor, best: Tensor, steps: Steps, discount: float, n: int) -> Tensor:
    """The n-step target minus the Q-value of the action `taken`, or 0 at an episode's final frame.

    A return stops at the end of its episode. If a time limit ended the episode, it bootstraps from `best` there.
    """
    returns = future = unrescale(best.detach()).masked_fill(steps.terminated, 0)
    for _ in range(n):
        length = returns.shape[1] - 1
        further = steps.reward[:, 1 : length + 1] + discount * returns[:, 1:]
        returns = torch.where(steps.last[:, :length], future[:, :length], further)
    return (rescale(returns) - taken[:, :length]).masked_fill(steps.last[:, :length], 0)


def priorities(errors: Tensor) -> Tensor:
    """Each sequence's priority: mostly the largest of its (B, T) errors, since a long mean would hide large errors."""
    sizes = errors.detach().abs()
    return sizes.mean(1).lerp(sizes.amax(1), _SHARE_OF_MAX)
