import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssl_framework import InputError
from ssl_framework.agents import replay as replay_module
from ssl_framework.agents.actors import Steps, epsilon_ladder, stacked
from ssl_framework.agents.q_learning import priorities
from ssl_framework.agents.replay import Layout, Replay
from ssl_framework.callbacks import LastCheckpoint
from tests.agents.tiny import agent
from tests.helpers import Hook, trainer


def add(replay):
    """Every field says which time and actor it is of."""
    marks = torch.arange(replay.actors) + replay.time * replay.actors
    frames = (marks % 251).byte().view(-1, 1, 1)
    steps = Steps.zeros(replay.actors)._replace(previous_action=marks, age=torch.full_like(marks, replay.time))
    replay.add(frames, steps, marks.float().view(-1, 1, 1).expand(-1, 2, 1), torch.zeros(replay.actors, 2))


@given(*[st.integers(1, 5)] * 5, st.integers(0, 4), st.integers(1, 9))
def test_a_sequence_is_never_overwritten_while_it_can_be_drawn(actors, length, n, period, stack, burn_in, size):
    layout = Layout(burn_in, length, n, min(period, burn_in + length), stack)
    replay = Replay(size, actors, 1, 1, layout, 0.9)
    for _ in range(replay.steps_until(1)):
        assert not len(replay)
        add(replay)
    for _ in range(2 * len(replay.frames)):
        frames, steps, states, _, _ = replay.sample(200, 0, 0)
        first = steps.previous_action[:, :1]
        assert torch.equal(steps.previous_action, first + actors * torch.arange(layout.span))
        assert torch.equal(states[:, 0], first.float())
        assert not (first // actors % layout.period).any()
        assert len(first.unique()) == len(replay)
        assert first.max() // actors > replay.time - layout.span - layout.period  # the newest is there
        back = torch.arange(stack - 1, -1, -1).minimum(steps.age[..., None])
        assert torch.equal(
            stacked(frames, steps.age)[..., 0, 0], ((steps.previous_action[..., None] - actors * back) % 251).byte()
        )
        add(replay)
    assert size <= len(replay) < size + actors


def sequences(replay):
    """By the mark of its first step: each sequence's observations, marks, state and priority."""
    frames, steps, states, _, keys = replay.sample(600, 0, 0)
    parts = stacked(frames, steps.age), steps.previous_action, states, replay.priorities.flatten()[keys]
    return {row[1][0].item(): [part.tolist() for part in row] for row in zip(*parts, strict=True)}


@given(*[st.integers(1, 4)] * 4, *[st.integers(1, 9)] * 2, st.integers(0, 40), st.integers(0, 2500))
def test_the_newest_sequences_that_fit_come_back_whole(actors, length, period, stack, size, new_size, extra, nbytes):
    layout = Layout(1, length, 2, min(period, 1 + length), stack)
    replay, restored = (Replay(count, actors, 1, 1, layout, 0.9) for count in (size, new_size))
    for _ in range(replay.steps_until(1) + extra):
        add(replay)
    replay.priorities.uniform_()
    before, saved = sequences(replay), replay.newest(nbytes)
    assert replay.newest(math.inf)["priorities"].numel() == len(replay)
    if saved is None:
        assert nbytes < (stack + layout.span + layout.period) * actors * (31 + 12)  # one sequence for each actor
        return
    tensors = [saved[name] for name in ("frames", "values", "states", "priorities")] + saved["steps"]
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) <= nbytes
    restored.restore(saved)
    count = min(saved["priorities"].numel(), restored.priorities.numel())
    assert sequences(restored) == {mark: before[mark] for mark in sorted(before)[-count:]}


def test_a_resumed_replay_ends_its_episodes_where_the_actors_start_new_ones(capsys):
    trainer(LastCheckpoint()).fit(agent(replay_size=300))
    seam, rings = len(torch.load("last.ckpt")["ssl_framework_replay"][0]["values"]), []
    note = Hook(on_train_end=lambda _, player: rings.append(player.replay.steps))
    trainer(note, max_epochs=2).fit(agent(replay_size=300), ckpt_path="last.ckpt")
    assert rings[0].age[seam - 1].all()  # in the middle of an episode
    assert (rings[0].last[seam - 1].all(), rings[0].terminated[seam - 1].any(), rings[0].age[seam].any()) == (1, 0, 0)
    assert capsys.readouterr().err.count("Gathering") == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"saved_replay_gb": 0}, {}),
        ({}, {"actors": 2}),
        ({}, {"n_step": 1}),
        ({"game": "pong", "max_episode_frames": 100}, {"game": "boxing", "max_episode_frames": 100}),
    ],
)
def test_without_a_replay_that_fits_the_run_says_so_and_gathers_one(first, second, capsys):
    trainer(LastCheckpoint()).fit(agent(**first))
    trainer(max_epochs=2).fit(agent(**second), ckpt_path="last.ckpt")
    assert "so the replay starts empty.\nGathering 6 sequences" in capsys.readouterr().err


def test_a_second_fit_without_a_checkpoint_speaks_of_none(capsys):
    player = agent()
    for _ in range(2):
        trainer().fit(player)
    assert "checkpoint" not in capsys.readouterr().err


@pytest.mark.parametrize(("saved_replay_gb", "warns"), [(0.04, False), (0.06, True)])
def test_a_checkpoint_that_would_not_fit_in_memory_is_foretold(saved_replay_gb, warns, monkeypatch, capsys):
    player = agent(replay_size=10_000, saved_replay_gb=saved_replay_gb)
    monkeypatch.setattr("ssl_framework.agents.player.machine_memory", lambda: player._new_replay().nbytes + 1e8)
    trainer(LastCheckpoint()).fit(player)
    assert ("about 0.12 GB of memory, and a full replay leaves 0.1 GB" in capsys.readouterr().err) == warns


def test_draws_follow_the_priorities_and_weights_undo_them():
    replay = Replay(4, 2, 1, 1, Layout(0, 2, 1, 2, 1), 0.9)
    for _ in range(replay.steps_until(4)):
        add(replay)
    sizes = torch.tensor([1.0, 2.0, 4.0, 8.0])
    replay.update(torch.arange(4), sizes[:, None])
    sample = replay.sample(20_000, 0.9, 0.6)
    chances = sizes**0.9 / (sizes**0.9).sum()
    torch.testing.assert_close(sample.keys.bincount() / 20_000, chances, atol=0.01, rtol=0)
    weights = (4 * chances) ** -0.6
    torch.testing.assert_close(sample.weights, (weights / weights.max())[sample.keys])


def test_the_learner_sees_what_the_actors_saw():
    """Stacks, stored states and burn-in all line up, so before any update its errors are the actors' own."""
    player = agent(replay_size=9, sequence_length=10)
    replay, actors, seen = player._new_replay(), player._new_actors(torch.full([3], 0.5), seed=0), []
    for _ in range(70):
        seen.append(actors.observations)
        replay.add(*actors.act(player.policy))
    sample = replay.sample(16, 0, 0)
    for observations, key in zip(stacked(sample.frames, sample.steps.age), sample.keys, strict=True):
        start = replay.numbers[key // 3] * player.layout.period
        assert torch.equal(observations, torch.stack(seen)[start : start + player.layout.span, key % 3])
    _, errors = player.losses(sample)
    torch.testing.assert_close(priorities(errors), replay.priorities.flatten()[sample.keys])
    assert not torch.allclose(player.losses(sample._replace(states=sample.states + 1))[1], errors)


def test_epsilons_are_the_papers():
    torch.testing.assert_close(epsilon_ladder(8), torch.tensor([0.4 ** (1 + 7 * i / 7) for i in range(8)]))
    assert epsilon_ladder(1).tolist() == pytest.approx([0.4])


def test_the_papers_replay_keeps_each_frame_once():
    with torch.device("meta"):
        replay = Replay(100_000, 256, 84, 512, Layout(40, 80, 5, 80, 4), 0.997)
    assert replay.frames.dtype == torch.uint8
    assert 1 < replay.nbytes / (100_000 * 80 * 84 * 84) < 1.02


@pytest.mark.parametrize("budget", [1, 4])
def test_a_replay_over_its_budget_is_refused_with_the_largest_size_that_fits(budget):
    papers = {"image_size": 84, "actors": 256, "burn_in": 40, "sequence_length": 80, "replay_budget_gb": budget}
    with pytest.raises(InputError, match=rf"needs 57 GB, over replay_budget_gb \({budget}\)") as refusal:
        trainer().fit(agent(replay_size=100_000, **papers))
    size = int(str(refusal.value).split()[-1].rstrip("."))
    agent(replay_size=size, **papers).require_room()
    with pytest.raises(InputError, match=f"lower replay_size and min_replay_size to {size}"):
        agent(replay_size=size + 1, min_replay_size=size + 1, **papers).require_room()


def test_so_is_one_over_the_machines_memory(monkeypatch):
    monkeypatch.setattr(replay_module, "machine_memory", lambda: 2e9)
    agent(replay_size=100_000).require_room(processes=1)
    with pytest.raises(InputError, match="in each of 2 processes, and this machine allows 2 GB"):
        agent(replay_size=100_000).require_room(processes=2)


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(replay_module, "_CGROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert 1e8 < replay_module.machine_memory() < 1e14
    (tmp_path / "memory.max").write_text("12345\n")
    assert replay_module.machine_memory() == 12345
