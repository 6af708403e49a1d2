"""Reinforcement learning with a self-supervised encoder. Only playing needs the `atari` extra."""

from ssl_framework.agents.r2d2 import R2D2
from ssl_framework.agents.scores import Aggregate, aggregate_scores, human_normalized

__all__ = ["R2D2", "Aggregate", "aggregate_scores", "human_normalized"]
