import numpy as np
import pytest
import torch

pytest.importorskip("ale_py")
pytest.importorskip("gymnasium")

from ssl_framework import InputError
from ssl_framework.agents import aggregate_scores, human_normalized
from ssl_framework.agents.actors import Actors
from ssl_framework.agents.games import make_game
from ssl_framework.agents.recall import DELAY, Recall
from ssl_framework.agents.scores import BASELINES
from tests.commands import python

# ReLIC's returns in Table 10 of Mitrovic et al. (2021), for the games in alphabetical order.
RELIC = """
8766.57 28449.26 92963.07 998426.72 83669.38 1575940.94 1521.38 452831.48 136695.24 146213.60 205.09 100.00 405.05
220886.86 999900.00 272179.68 576405.57 143774.79 24.00 2371.27 68.17 33.00 10156.41 123170.74 4186.09 13615.35 56.39
15632.87 14342.59 137099.65 230241.57 1066.67 13367.55 48669.30 803108.37 0.00 21.00 10154.93 353197.13 23525.44
213173.15 97.65 999999.00 -24761.06 4594.37 3625.52 283499.72 10.00 0.00 309297.74 371.17 577256.03 1929.53 978292.52
123513.74 228704.52 120830.77
"""


def test_the_papers_returns_give_its_summary():
    scores = aggregate_scores(dict(zip(sorted(BASELINES), map(float, RELIC.split()), strict=True)))
    assert (round(scores.capped_mean, 2), round(scores.mean, 1), round(scores.median, 1)) == (91.46, 3003.7, 832.5)
    assert (scores.above_human, scores.games) == (51, 57)


@pytest.mark.parametrize("name", ["ms_pacman", "Ms. Pacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4"])
def test_a_game_as_people_spell_it(name):
    assert (human_normalized(name, 307.3), human_normalized(name, 6951.6)) == pytest.approx((0, 100))


@pytest.mark.parametrize(
    ("returns", "message"),
    [
        ({}, "one return for each"),
        ({"pong": 1, "Pong": 2}, "one return for each"),
        ({"pongg": 1}, "Did you mean 'pong'"),
        ({"pong": float("nan")}, "wasn't played"),
    ],
)
def test_bad_returns(returns, message):
    with pytest.raises(InputError, match=message):
        aggregate_scores(returns)


def test_every_scored_game_has_a_rom():
    import ale_py

    assert BASELINES.keys() <= set(ale_py.roms.get_all_rom_ids())


def always(action, actions):
    return lambda observations, steps, states: (torch.eye(actions)[action].expand(len(states), -1), states)


def test_atari_has_a_time_limit_in_frames_and_then_starts_again():
    actors, moves = Actors(make_game("ALE/Pong-v5", 2, 84, 400, True), torch.zeros(2), 4, 1, seed=2**32 - 1), []
    assert (actors.observations.shape, actors.environments.single_action_space.n) == ((2, 4, 84, 84), 18)
    while not actors.steps.last[0]:
        moves.append(actors.act(always(0, 18)))
    assert (400 - 30) / 4 <= len(moves) <= 400 / 4 + 1
    assert (actors.steps.age[0], actors.steps.terminated[0]) == (len(moves), False)
    assert actors.returns[0] == sum(move.steps.reward[0] for move in moves) + actors.steps.reward[0] < 0
    assert torch.equal(actors.observations[:, :3], torch.stack([move.frames for move in moves[-3:]], 1))
    actors.act(always(0, 18))
    assert (actors.steps.age[0], actors.steps.reward[0], actors.returns[0]) == (0, 0, 0)
    assert (actors.observations[0] == actors.observations[0, -1]).all()


def test_rewards_are_whole_and_a_lost_life_ends_nothing():
    actors = Actors(make_game("space_invaders", 1, 42, 108_000, False), torch.ones(1), 1, 1, seed=0)
    returns, film = actors.play_episodes(always(0, 6), filmed=10_000)
    assert returns[0] >= 30
    assert returns[0] % 5 == 0
    assert actors.steps.terminated[0]
    assert len(film) > 250


def test_evaluation_counts_one_episode_of_each_actor():
    actors = Actors(make_game("recall", 400, 36, 100, False), torch.zeros(400), 4, 1, seed=0)
    shapes = torch.tensor([game.shape for game in actors.environments.envs])
    returns, film = actors.play_episodes(always(2, 4), filmed=5)
    assert torch.equal(returns, (shapes == 2).double())
    assert (returns.mean(), film.shape) == (pytest.approx(0.25, abs=0.07), (5, 36, 36))


def test_recalls_answer_is_in_no_frame_that_a_stack_still_holds():
    films = []
    for shape in range(4):
        game = Recall(36)
        game.reset(seed=0)
        game.shape = shape
        films.append([game.step(0)[0] for _ in range(DELAY + 1)])
        assert game.step(shape)[1:3] == (1, True)
    assert DELAY + 1 > 4
    assert (np.array(films) == films[0]).all()


@pytest.mark.parametrize(("name", "message"), [("breakot", "Did you mean 'breakout'"), ("warlords", "one player")])
def test_a_game_that_cannot_be_played(name, message):
    with pytest.raises(InputError, match=message):
        make_game(name, 1, 84, 400, True)


@pytest.mark.slow
def test_nothing_else_needs_the_extra():
    code = (
        "import sys; sys.modules['gymnasium'] = sys.modules['ale_py'] = None\n"
        "from ssl_framework.agents import human_normalized; from ssl_framework.cli import main\n"
        "print(human_normalized('pong', 14.6)); main(['fit', '-c', 'r2d2/pong-cpu'])"
    )
    result = python("-c", code)
    assert (result.returncode, result.stdout) == (2, "100.0\n")
    assert 'pip install "ssl-framework[atari]"' in result.stderr
