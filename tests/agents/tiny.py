import pytest
import torch

from ssl_framework import R2D2

OBJECTIVES = ("relic", "simclr", "curl", "byol", "augmentation", "none")
TINY = {
    "game": "recall",
    "image_size": 36,
    "backbone_args": {"widths": [4, 4, 8], "dim": 8},
    "lstm_width": 8,
    "actors": 3,
    "actor_steps": 2,
    "burn_in": 2,
    "sequence_length": 9,
    "n_step": 2,
    "batch_size": 4,
    "encoder_batch_size": 6,
    "replay_size": 30,
    "min_replay_size": 6,
    "target_period": 3,
    "updates_per_epoch": 4,
    "eval_episodes": 5,
    "lr": 0.01,
}


def agent(objective="relic", **changes):
    pytest.importorskip("ale_py")
    pytest.importorskip("gymnasium")
    torch.manual_seed(0)
    return R2D2(objective, **TINY | changes)


def experience(player, steps=40):
    """A sample of what `player` has just played, without a trainer."""
    replay, actors = player._new_replay(), player._new_actors(torch.full([TINY["actors"]], 0.5), seed=0)
    for _ in range(steps):
        replay.add(*actors.act(player.policy))
    return replay.sample(4, 0.9, 0.6)
