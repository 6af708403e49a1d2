"""Human-normalised scores, in percent: 0 is random play and 100 the average human."""

import math
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from ssl_framework.errors import InputError, did_you_mean

BASELINES = {
    "alien": (227.8, 7127.7),
    "amidar": (5.8, 1719.5),
    "assault": (222.4, 742.0),
    "asterix": (210.0, 8503.3),
    "asteroids": (719.1, 47388.7),
    "atlantis": (12850.0, 29028.1),
    "bank_heist": (14.2, 753.1),
    "battle_zone": (2360.0, 37187.5),
    "beam_rider": (363.9, 16926.5),
    "berzerk": (123.7, 2630.4),
    "bowling": (23.1, 160.7),
    "boxing": (0.1, 12.1),
    "breakout": (1.7, 30.5),
    "centipede": (2090.9, 12017.0),
    "chopper_command": (811.0, 7387.8),
    "crazy_climber": (10780.5, 35829.4),
    "defender": (2874.5, 18688.9),
    "demon_attack": (152.1, 1971.0),
    "double_dunk": (-18.6, -16.4),
    "enduro": (0.0, 860.5),
    "fishing_derby": (-91.7, -38.7),
    "freeway": (0.0, 29.6),
    "frostbite": (65.2, 4334.7),
    "gopher": (257.6, 2412.5),
    "gravitar": (173.0, 3351.4),
    "hero": (1027.0, 30826.4),
    "ice_hockey": (-11.2, 0.9),
    "jamesbond": (29.0, 302.8),
    "kangaroo": (52.0, 3035.0),
    "krull": (1598.0, 2665.5),
    "kung_fu_master": (258.5, 22736.3),
    "montezuma_revenge": (0.0, 4753.3),
    "ms_pacman": (307.3, 6951.6),
    "name_this_game": (2292.3, 8049.0),
    "phoenix": (761.4, 7242.6),
    "pitfall": (-229.4, 6463.7),
    "pong": (-20.7, 14.6),
    "private_eye": (24.9, 69571.3),
    "qbert": (163.9, 13455.0),
    "riverraid": (1338.5, 17118.0),
    "road_runner": (11.5, 7845.0),
    "robotank": (2.2, 11.9),
    "seaquest": (68.4, 42054.7),
    "skiing": (-17098.1, -4336.9),
    "solaris": (1236.3, 12326.7),
    "space_invaders": (148.0, 1668.7),
    "star_gunner": (664.0, 10250.0),
    "surround": (-10.0, 6.5),
    "tennis": (-23.8, -8.3),
    "time_pilot": (3568.0, 5229.2),
    "tutankham": (11.4, 167.6),
    "up_n_down": (533.4, 11693.2),
    "venture": (0.0, 1187.5),
    "video_pinball": (0.0, 17667.9),
    "wizard_of_wor": (563.5, 4756.5),
    "yars_revenge": (3092.9, 54576.9),
    "zaxxon": (32.5, 9173.3),
}
"""The returns of random play and of the average human in the 57 games, from the ReLIC appendix's Table 10."""


@dataclass(frozen=True)
class Aggregate:
    """Over games. `capped_mean` first clips each score to [0, 100], and `above_human` counts those over 100."""

    capped_mean: float
    mean: float
    median: float
    above_human: int
    games: int


def game_key(name: str) -> str:
    """The same for ms_pacman, "Ms. Pacman", MsPacmanNoFrameskip-v4 and ALE/MsPacman-v5."""
    return re.sub(r"^ale/|(noframeskip|deterministic)?-v\d$|[^a-z0-9]", "", name.strip().lower())


_BY_KEY = {game_key(game): baselines for game, baselines in BASELINES.items()}


def has_baselines(game: str) -> bool:
    return game_key(game) in _BY_KEY


def human_normalized(game: str, episode_return: float) -> float:
    """100 (return - random) / (human - random)."""
    if not has_baselines(game):
        raise InputError(
            f"There is no human score for {game!r}.{did_you_mean(game, BASELINES)} Only Atari-57 has them."
        )
    if not math.isfinite(episode_return):
        raise InputError(f"The return of {game} is {episode_return}. Leave out a game that wasn't played.")
    random, human = _BY_KEY[game_key(game)]
    return 100 * (episode_return - random) / (human - random)


def aggregate_scores(returns: Mapping[str, float]) -> Aggregate:
    """From each game's mean return."""
    if not returns or len({game_key(game) for game in returns}) < len(returns):
        raise InputError("Give one return for each game, as in {'pong': 21.0, 'breakout': 405.0}.")
    scores = [human_normalized(game, float(episode_return)) for game, episode_return in returns.items()]
    capped = [min(max(score, 0), 100) for score in scores]
    means = statistics.fmean(capped), statistics.fmean(scores), statistics.median(scores)
    return Aggregate(*means, above_human=sum(score > 100 for score in scores), games=len(scores))
