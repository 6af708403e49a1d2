"""Games by name. This and `recall` are the only modules that load gymnasium or ale-py."""

from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ssl_framework.agents.scores import game_key
from ssl_framework.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv

RECALL = "recall"
ACTION_REPEAT = 4


def make_game(name: str, count: int, image_size: int, max_frames: int, full_action_space: bool) -> "VectorEnv":
    """A gymnasium vector environment of `count` copies, with R2D2's preprocessing and single grey frames."""
    if not (find_spec("gymnasium") and find_spec("ale_py")):
        raise InputError('Games need the atari extra. Run: pip install "ssl-framework[atari]"')
    import ale_py
    from gymnasium.vector import SyncVectorEnv

    from ssl_framework.agents.recall import Recall

    if game_key(name) == RECALL:
        return SyncVectorEnv([partial(Recall, image_size)] * count)
    roms = {game_key(rom): rom for rom in ale_py.roms.get_all_rom_ids()}
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if game_key(name) not in roms:
        raise InputError(
            f"Unknown game {name!r}.{did_you_mean(name, [*roms.values(), RECALL])} The games are recall and those of "
            "ale_py.roms.get_all_rom_ids(), such as pong and ms_pacman."
        )
    rom = roms[game_key(name)]
    file = ale_py.roms.get_rom_path(rom)
    if not (file and ale_py.ALEInterface.isSupportedROM(file)):  # loading such a ROM would kill the process
        raise InputError(f"ale-py can't play {rom} with one player. Choose another game.")
    return ale_py.AtariVectorEnv(
        rom,
        count,
        max_num_frames_per_episode=max_frames,
        full_action_space=full_action_space,
        img_height=image_size,
        img_width=image_size,
        stack_num=1,
        frameskip=ACTION_REPEAT,
        maxpool=True,
        noop_max=30,
        repeat_action_probability=0.0,
        episodic_life=False,
        reward_clipping=False,
        use_fire_reset=False,
    )
