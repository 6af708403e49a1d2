"""A small pixel game that can't be won without memory."""

from typing import Any

import gymnasium
import numpy as np

DELAY = 6
"""Frames between the shape and the question: more than a stack of four can bridge."""

SHAPES = np.array(
    [
        [[0, 0, 0], [1, 1, 1], [0, 0, 0]],
        [[0, 1, 0], [0, 1, 0], [0, 1, 0]],
        [[1, 0, 1], [0, 1, 0], [1, 0, 1]],
        [[1, 1, 1], [1, 0, 1], [1, 1, 1]],
    ]
)
_DOT, _QUESTION = np.ones((1, 1)), np.ones((4, 4))


class Recall(gymnasium.Env):
    """One of four shapes shows for a frame, then dots, then a large square. The next action must name the shape.

    A right answer earns 1, so random play averages 0.25. Positions and brightness are random. An agent that sees its
    previous action could carry the answer in its actions, so test its LSTM with `feed_action=False`.
    """

    def __init__(self, size: int = 84) -> None:
        self.size, self.shape, self.age = size, 0, 0
        self.observation_space = gymnasium.spaces.Box(0, 255, (size, size), np.uint8)
        self.action_space = gymnasium.spaces.Discrete(len(SHAPES))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.shape, self.age = int(self.np_random.integers(len(SHAPES))), 0
        return self._draw(SHAPES[self.shape]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.age += 1
        is_over = self.age > DELAY + 1
        frame = self._draw(_QUESTION if self.age == DELAY + 1 else _DOT)
        return frame, float(is_over and action == self.shape), is_over, False, {}

    def _draw(self, cells: np.ndarray) -> np.ndarray:
        cell, margin = self.size // 6, self.size // 9
        picture = cells.repeat(cell, 0).repeat(cell, 1) * self.np_random.integers(160, 256)
        top, left = self.np_random.integers(margin, self.size - margin - len(picture) + 1, 2)
        frame = np.zeros((self.size, self.size), np.uint8)
        frame[top : top + len(picture), left : left + len(picture)] = picture
        return frame
