from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.agents.steps import Steps
from ssl_framework.losses.numerics import no_autocast
from ssl_framework.nn import MLP


class RecurrentHead(nn.Module):
    """From features to action values: an LSTM that also sees the last action and reward, and duelling heads."""

    def __init__(self, features: int, actions: int, width: int, feed_action: bool = True) -> None:
        super().__init__()
        self.actions, self.feed_action = actions, feed_action
        self.lstm = nn.LSTMCell(features + actions + 1, width)
        self.value, self.advantage = MLP(width, width, 1, norm=False), MLP(width, width, actions, norm=False)

    def forward(self, features: Tensor, steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, features) and the (B, 2, width) state before them to (B, T, actions) and the state after."""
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
    """What Q-learning trains: the torsos and the head. It takes the second encoder's features as `given`."""

    def __init__(self, torsos: Sequence[nn.Module], head: RecurrentHead) -> None:
        super().__init__()
        self.torsos, self.head = nn.ModuleList(torsos), head

    def forward(self, images: Tensor, given: list[Tensor], steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
        """`images` are (B x T, stack, H, W), each of `given` is (B x T, dim), and `steps` are (B, T)."""
        features = torch.cat([*(torso(images) for torso in self.torsos), *given], 1)
        return self.head(features.unflatten(0, steps.age.shape), steps, state)
