"""The half of an agent that plays: its environments, its replay, and its evaluation episodes."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from ssl_framework.agents.actors import Actors, Steps, count_actions, epsilon_ladder
from ssl_framework.agents.games import ACTION_REPEAT, make_game
from ssl_framework.agents.replay import Layout, Replay, machine_memory, require_room
from ssl_framework.agents.scores import game_key, has_baselines, human_normalized
from ssl_framework.callbacks import BeforeAfter, FeatureMonitor, OnlineProbe, Pictures, RRMGaps, Throughput
from ssl_framework.console import announce, progress
from ssl_framework.data.loader import Resumable
from ssl_framework.distributed import gather, own_rows, to_first_rank
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.lightning.internals import attached_trainer, batches_done, callbacks_of, number_logs_from
from ssl_framework.loggers import publish_film
from ssl_framework.seeding import derive_seed, draw_seed, seeded
from ssl_framework.storage.checkpoint import HEADER, REPLAY, read_header
from ssl_framework.training.trainable import Trainable

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv

_FILLING, _EVALUATING = 1, 2  # keys of random streams that are separate from the training steps' stream
_FOR_IMAGES = (BeforeAfter, FeatureMonitor, OnlineProbe, Pictures, RRMGaps, Throughput)
_NO_REPLAY = "The checkpoint has no replay for this game, actors and sequences, so the replay starts empty."
_COPIES_WHILE_SAVING = (2, 4)  # of the saved replay, with one process and with several
_FILMED_STEPS = 450  # half a minute of Atari


@dataclass(eq=False)
class Ticks(Resumable):
    """Yields only step numbers, since batches come from the replay. `done` gives the step at which an epoch resumes."""

    count: int
    done: Callable[[], int] = lambda: 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        yield from range(self.done(), self.count)


class Player(Trainable):
    """Plays a game with a subclass's `policy`, and stores the experience in a replay buffer.

    Args:
        game: An Atari game such as pong or ms_pacman, or recall, a small test of memory.
        image_size: The side of the grey frames.
        frame_stack: The number of frames in an observation.
        full_action_space: All 18 actions, or only those that matter in the game.
        max_episode_frames: An Atari episode's time limit.
        actors: Environments in each process.
        actor_steps: Steps that each actor takes before each update.
        burn_in: Steps that only warm up the LSTM, from the state that the actor stored.
        sequence_length: Steps that are trained on, after the burn-in.
        overlap: Steps shared by consecutive sequences. By default `burn_in`, so each step is trained on once.
        n_step: Rewards in a return before it bootstraps.
        discount: The discount factor per step.
        lstm_width: The width of the LSTM and of the heads' hidden layers.
        replay_size: Sequences that each process keeps.
        replay_budget_gb: The memory limit of each process's replay. A larger replay is refused at the start.
        min_replay_size: Sequences to gather before learning starts.
        updates_per_epoch: Updates in an epoch, the unit in which Lightning saves and validates.
        eval_episodes: Episodes in each validation, over all processes.
        eval_epsilon: The probability of a random action in validation.
        saved_replay_gb: How much of the newest experience a checkpoint keeps, over all processes. 0 keeps none.

    Attributes:
        agent_steps: Steps taken so far by the actors of all processes. An Atari step is four frames.
    """

    def __init__(
        self,
        game: str = "pong",
        image_size: int = 84,
        frame_stack: int = 4,
        full_action_space: bool = True,
        max_episode_frames: int = 108_000,
        actors: int = 256,
        actor_steps: int = 25,
        burn_in: int = 40,
        sequence_length: int = 80,
        overlap: int | None = None,
        n_step: int = 5,
        discount: float = 0.997,
        lstm_width: int = 512,
        replay_size: int = 100_000,
        replay_budget_gb: float = 64.0,
        min_replay_size: int = 5000,
        updates_per_epoch: int = 2500,
        eval_episodes: int = 16,
        eval_epsilon: float = 0.001,
        saved_replay_gb: float = 4.0,
    ) -> None:
        super().__init__()
        self._save_arguments()
        require_positive(frame_stack=frame_stack, actors=actors, actor_steps=actor_steps, lstm_width=lstm_width)
        require_positive(sequence_length=sequence_length, n_step=n_step, replay_budget_gb=replay_budget_gb)
        require_positive(updates_per_epoch=updates_per_epoch, eval_episodes=eval_episodes)
        require_between(0, 1, discount=discount, eval_epsilon=eval_epsilon)
        require_between(0, burn_in=burn_in, saved_replay_gb=saved_replay_gb)
        require_between(0, burn_in + sequence_length - 1, overlap=overlap)
        require_between(1, 2**24 - actors, replay_size=replay_size)  # torch samples from at most 2 ** 24
        require_between(1, min_replay_size=min_replay_size)
        require_between(9, image_size=image_size)
        require_between(100, max_episode_frames=max_episode_frames)
        if min_replay_size > replay_size:
            raise InputError(f"min_replay_size ({min_replay_size:,}) is over replay_size ({replay_size:,}). Lower it.")
        period = burn_in + sequence_length - (burn_in if overlap is None else overlap)
        self.layout = Layout(burn_in, sequence_length, n_step, period, frame_stack)
        self.agent_steps = 0
        self._seed = draw_seed()
        self._recent_returns: deque[float] = deque(maxlen=100)
        self._is_named_game = False
        self._saved_replay: dict[str, Any] | None = None
        with closing(self.make_environments(1)) as trial:
            self.actions = count_actions(trial, image_size)

    def make_environments(self, count: int) -> "VectorEnv":
        """A gymnasium vector environment of (image_size, image_size) uint8 frames. Override it for another game.

        The constructor calls this method once, to count the actions.
        """
        self._is_named_game = True
        names = "image_size", "max_episode_frames", "full_action_space"
        return make_game(self.hparams["game"], count, *(self.hparams[name] for name in names))

    def policy(self, observations: Tensor, steps: Steps, states: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    # Gathering experience

    def train_dataloader(self) -> Ticks:
        return Ticks(self.hparams["updates_per_epoch"], lambda: batches_done(self.trainer))

    def require_room(self, processes: int = 1) -> None:
        """Refuse a replay that is over its budget, or over the memory of a machine with that many processes."""

        def nbytes_of(size: int) -> int:
            with torch.device("meta"):
                return self._new_replay(size).nbytes

        given = self.hparams
        require_room(nbytes_of, given["replay_size"], given["min_replay_size"], given["replay_budget_gb"], processes)

    def configure_callbacks(self) -> list[Callback]:
        for callback in callbacks_of(self.trainer):
            if isinstance(callback, _FOR_IMAGES):
                name = type(callback).__name__
                raise InputError(f"{name} reads batches of images, and an agent has none. Leave it out.")
        return [*super().configure_callbacks(), _Release()]

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.require_room(self.trainer.num_devices)

    def on_fit_start(self) -> None:
        """Fill the replay. A signal at this stage ends the process at once, since there is nothing to save yet."""
        super().on_fit_start()
        self.replay, least = self._new_replay(), self.hparams["min_replay_size"]
        # Interleave the epsilons across ranks, so that every replay holds both exploratory and greedy play.
        ladder = epsilon_ladder(self.hparams["actors"] * self.trainer.world_size)
        position = self._seed, self.global_rank, self.agent_steps, _FILLING
        self.actors = self._new_actors(ladder[self.global_rank :: self.trainer.world_size], derive_seed(*position))
        if self._saved_replay:
            self.replay.restore(self._saved_replay)
        self._saved_replay, held = None, len(self.replay)
        if self.trainer.ckpt_path:
            announce(f"The replay resumes with {held:,} saved sequences." if held else _NO_REPLAY)
        if held < least:
            announce(f"Gathering {least - held:,} sequences for a replay of up to {self.replay.nbytes / 1e9:.2g} GB.")
        self._warn_if_saving_overflows()
        with seeded(*position, device=self.device):
            for _ in progress(range(self.replay.steps_until(least)), "Filling the replay"):
                self.act()

    def on_train_batch_start(self, *_: object) -> None:
        number_logs_from(self.trainer, self.global_step)

    def act(self) -> None:
        """Step every actor once, and add the steps to the replay."""
        self.replay.add(*self.actors.act(self.policy))
        self._recent_returns.extend(self.actors.returns[self.actors.steps.last].tolist())
        self.agent_steps += self.hparams["actors"] * self.trainer.world_size

    def log_play(self) -> None:
        self.log("train/agent_steps", torch.tensor(float(self.agent_steps)))
        if self._recent_returns:
            self.log("train/return", torch.tensor(fmean(self._recent_returns)))

    def release(self) -> None:
        """Close the emulators and free the replay's memory."""
        vars(self).pop("replay", None)
        if actors := vars(self).pop("actors", None):
            actors.close()

    def _new_replay(self, size: int | None = None) -> Replay:
        given = self.hparams
        sizes = size or given["replay_size"], given["actors"], given["image_size"], given["lstm_width"]
        return Replay(*sizes, self.layout, given["discount"])

    def _new_actors(self, epsilons: Tensor, seed: int) -> Actors:
        environments = self.make_environments(len(epsilons))
        return Actors(environments, epsilons, self.layout.stack, self.hparams["lstm_width"], seed)

    # Evaluation

    def val_dataloader(self) -> Ticks:
        return Ticks(1)

    def validation_step(self, *_: object) -> None:
        if self.trainer.sanity_checking:  # an untrained agent's episodes could take many minutes
            return
        episodes, ranks, game = self.hparams["eval_episodes"], self.trainer.world_size, self.hparams["game"]
        epsilons = own_rows(torch.full([math.ceil(episodes / ranks) * ranks], float(self.hparams["eval_epsilon"])))
        position = self._seed, self.global_rank, 0, _EVALUATING  # fixed, so that validations are comparable
        with (
            closing(self._new_actors(epsilons, derive_seed(*position))) as actors,
            seeded(*position, device=self.device),
        ):
            returns, film = actors.play_episodes(self.policy, _FILMED_STEPS)
        scores = {"val/return": gather(returns.float().to(self.device))[:episodes].mean().item()}
        if self._is_named_game and has_baselines(game):
            scores["val/human_normalized"] = human_normalized(game, scores["val/return"])
        self.log_dict(scores, batch_size=1, sync_dist=True)
        self.log("val return", scores["val/return"], batch_size=1, sync_dist=True, prog_bar=True, logger=False)
        if self.trainer.is_global_zero:
            publish_film(self.trainer, "episode", film, frames_per_second=60 / ACTION_REPEAT)

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[HEADER]["agent_steps"] = self.agent_steps
        if "optimizer_states" in checkpoint and hasattr(self, "replay"):  # weights alone don't resume
            share = self.hparams["saved_replay_gb"] * 1e9 / self.trainer.world_size
            checkpoint[REPLAY] = to_first_rank(self.replay.newest(share))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.agent_steps = read_header(checkpoint)["agent_steps"]
        trainer, replays = attached_trainer(self), checkpoint.get(REPLAY)
        if trainer and trainer.state.fn == "fit" and replays:
            is_same_game = game_key(checkpoint["hyper_parameters"]["game"]) == game_key(self.hparams["game"])
            # If there are more ranks than saved replays, the extra ranks start from copies.
            self._saved_replay = replays[trainer.global_rank % len(replays)] if is_same_game else None

    def _warn_if_saving_overflows(self) -> None:
        saved = min(self.hparams["saved_replay_gb"] * 1e9, self.replay.nbytes * self.trainer.world_size)
        needed = _COPIES_WHILE_SAVING[self.trainer.world_size > 1] * saved
        spare = machine_memory() - self.replay.nbytes * self.trainer.num_devices
        if self.trainer.checkpoint_callbacks and needed > spare:
            sizes = f"about {needed / 1e9:.2g} GB of memory, and a full replay leaves {spare / 1e9:.2g} GB"
            announce(f"Saving a checkpoint will take {sizes}. Lower {setting('model.saved_replay_gb')}.")


class _Release(Callback):
    """Releases the agent when a run ends. It is a callback because a module has no hook for exceptions."""

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        pl_module.release()

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.release()
