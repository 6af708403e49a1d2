"""Human-normalised scores, in percent: 0 is random play and 100 the average human."""

import csv
import math
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ssl_framework.errors import InputError, did_you_mean

with Path(__file__).with_name("atari_baselines.csv").open() as _file:
    BASELINES = {row["game"]: (float(row["random"]), float(row["human"])) for row in csv.DictReader(_file)}
"""The returns of random play and of the average human in the 57 games, from the ReLIC appendix's Table 10."""


@dataclass(frozen=True)
class Aggregate:
    """Statistics over games. `capped_mean` clips each score to [0, 100], and `above_human` counts scores over 100."""

    capped_mean: float
    mean: float
    median: float
    above_human: int
    games: int


def game_key(name: str) -> str:
    """A key that is the same for ms_pacman, "Ms. Pacman", MsPacmanNoFrameskip-v4 and ALE/MsPacman-v5."""
    return re.sub(r"^ale/|(noframeskip|deterministic)?-v\d$|[^a-z0-9]", "", name.strip().lower())


_BY_KEY = {game_key(game): baselines for game, baselines in BASELINES.items()}


def has_baselines(game: str) -> bool:
    return game_key(game) in _BY_KEY


def human_normalized(game: str, episode_return: float) -> float:
    """100 (return - random) / (human - random)."""
    if not has_baselines(game):
        raise InputError(f"There is no human score for {game!r}.{did_you_mean(game, BASELINES)} Use an Atari-57 game.")
    if not math.isfinite(episode_return):
        raise InputError(f"The return of {game} is {episode_return}. Leave out a game that wasn't played.")
    random, human = _BY_KEY[game_key(game)]
    return 100 * (episode_return - random) / (human - random)


def aggregate_scores(returns: Mapping[str, float]) -> Aggregate:
    """Summarise the human-normalised scores, given each game's mean return."""
    if not returns or len({game_key(game) for game in returns}) < len(returns):
        raise InputError("Give one return for each game, as in {'pong': 21.0, 'breakout': 405.0}.")
    scores = [human_normalized(game, float(episode_return)) for game, episode_return in returns.items()]
    capped = [min(max(score, 0), 100) for score in scores]
    means = statistics.fmean(capped), statistics.fmean(scores), statistics.median(scores)
    return Aggregate(*means, above_human=sum(score > 100 for score in scores), games=len(scores))
