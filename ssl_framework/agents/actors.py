"""Actors: environments that step together, each with its own epsilon, and the record of their steps."""

from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.errors import InputError

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv


class Steps(NamedTuple):
    """What comes with each frame. Every field has the same shape: (actors,), or (B, T) for sequences.

    An episode's final frame is a step of its own, whose action is ignored. The next step begins a new episode.

    Attributes:
        previous_action: The action that led to this frame.
        reward: What that action earned.
        age: How many steps of its episode came before.
        terminated: The game is over, so the future is worth nothing.
        last: The episode ends here, by the game or by the time limit.
    """

    previous_action: Tensor
    reward: Tensor
    age: Tensor
    terminated: Tensor
    last: Tensor

    @classmethod
    def zeros(cls, *shape: int) -> "Steps":
        kinds = torch.long, torch.float32, torch.long, torch.bool, torch.bool
        return cls(*(torch.zeros(shape, dtype=kind) for kind in kinds))

    def during(self, times: slice | None) -> "Steps":
        """Slice (B, T) steps in time. With None, turn (B,) steps into sequences of length 1."""
        return Steps(*(field[:, times] for field in self))

    def to(self, device: torch.device) -> "Steps":
        return Steps(*(field.to(device) for field in self))


def stacked(frames: Tensor, age: Tensor) -> Tensor:
    """Stack (B, stack - 1 + T, H, W) frames into (B, T, stack, H, W) observations, oldest frame first.

    `age` is (B, T). At the start of an episode, copies of its first frame fill the stack.
    """
    batch, length = age.shape
    back = torch.arange(frames.shape[1] - length, -1, -1, device=frames.device)
    now = torch.arange(length, device=frames.device) + len(back) - 1
    return frames[torch.arange(batch, device=frames.device)[:, None, None], now[:, None] - back.minimum(age[..., None])]


Policy = Callable[[Tensor, Steps, Tensor], tuple[Tensor, Tensor]]
"""Maps (N, stack, H, W) uint8 observations, (N,) steps and LSTM states to (N, actions) Q-values and new states."""


class Move(NamedTuple):
    """Each actor's inputs at one step. `values` is (N, 2): the Q-values of the chosen action and of the best action."""

    frames: Tensor
    steps: Steps
    states: Tensor
    values: Tensor


def epsilon_ladder(actors: int) -> Tensor:
    """An exploration rate for each actor, from 0.4 down to 0.4 ** 8."""
    return 0.4 ** torch.linspace(1, 8, actors)


def count_actions(environments: "VectorEnv", image_size: int) -> int:
    """The number of actions of a vector environment. Refuses an environment that `Actors` can't drive."""
    frames, mode = environments.single_observation_space, environments.metadata.get("autoreset_mode", "NextStep")
    if frames.shape not in ((image_size, image_size), (1, image_size, image_size)) or frames.dtype != "uint8":
        raise InputError(
            f"A game must give single grey frames, ({image_size}, {image_size}) uint8, not {frames.shape} "
            f"{frames.dtype}. Wrap it in gymnasium's GrayscaleObservation and ResizeObservation."
        )
    if getattr(mode, "value", mode) != "NextStep":
        raise InputError("A game must reset on the step after an episode's end. Leave autoreset_mode at its default.")
    actions: Any = environments.single_action_space
    if actions.shape != () or getattr(actions, "start", None) != 0:
        raise InputError(f"Q-learning needs Discrete actions that count from 0, not {actions}.")
    return int(actions.n)


class Actors:
    """Drives a gymnasium vector environment of grey uint8 frames that resets on the step after an episode's end.

    Attributes:
        returns: Each actor's total reward so far in its current episode.
    """

    def __init__(self, environments: "VectorEnv", epsilons: Tensor, stack: int, width: int, seed: int) -> None:
        self.environments, self.epsilons = environments, epsilons
        frames, _ = environments.reset(seed=seed % 2**30)  # the emulator adds each actor's index, in 32 bits
        self.observations = _as_frames(frames).repeat(1, stack, 1, 1)
        self.steps, self.states = Steps.zeros(len(epsilons)), torch.zeros(len(epsilons), 2, width)
        self.returns = torch.zeros(len(epsilons), dtype=torch.float64)

    def act(self, policy: Policy) -> Move:
        q, states = policy(self.observations, self.steps, self.states)
        q = q.float().cpu()
        actions = torch.where(torch.rand(len(q)) < self.epsilons, torch.randint(q.shape[1], [len(q)]), q.argmax(1))
        values = torch.stack([q.gather(1, actions[:, None])[:, 0], q.amax(1)], 1)
        move = Move(self.observations[:, -1], self.steps, self.states, values)

        frames, *outcome, _ = self.environments.step(actions.numpy())
        rewards, terminated, truncated = map(torch.tensor, outcome)
        frames, begins = _as_frames(frames), self.steps.last
        shifted = torch.cat([self.observations[:, 1:], frames], 1)
        self.observations, self.states = torch.where(begins.view(-1, 1, 1, 1), frames, shifted), states
        age = (self.steps.age + 1).masked_fill(begins, 0)
        self.steps = Steps(actions, rewards.float(), age, terminated, terminated | truncated)
        self.returns = self.returns.masked_fill(begins, 0) + rewards
        return move

    def play_episodes(self, policy: Policy, filmed: int) -> tuple[Tensor, Tensor]:
        """Return each actor's score in its first episode, and up to `filmed` frames of the first actor's episode.

        Every actor counts once, because taking the first episodes to finish would favour short episodes.
        """
        returns, playing = torch.zeros_like(self.returns), torch.ones_like(self.steps.last)
        film = [self.observations[0, -1].clone()]
        for _ in progress(count(), "Playing"):
            if not playing.any():
                break
            self.act(policy)
            if playing[0] and len(film) < filmed:
                film.append(self.observations[0, -1].clone())
            returns = torch.where(playing, self.returns, returns)
            playing &= ~self.steps.last
        return returns, torch.stack(film)

    def close(self) -> None:
        self.environments.close()


def _as_frames(frames: np.ndarray) -> Tensor:
    """Copy frames into an (N, 1, H, W) tensor, because an environment may reuse its buffer."""
    return torch.tensor(frames).view(len(frames), 1, *frames.shape[-2:])
