import json
import re
import signal
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

from ssl_framework import R2D2
from ssl_framework.agents.actors import Actors
from ssl_framework.runs.recipes import recipes
from tests.agents.tiny import TINY
from tests.commands import checkpoint, command, logged, rows, signalled
from tests.helpers import assert_identical, trainer

pytestmark = [pytest.mark.slow, pytest.mark.needs("ale_py", "gymnasium")]

RUN = Path("runs/r2d2/version_0")


@pytest.fixture
def line():
    Path("tiny.yaml").write_text(yaml.dump({"model": {"init_args": TINY}}))
    return "fit -c r2d2/recall-cpu -c tiny.yaml --trainer.max_epochs 2"


UNTIL_IT_HAS_LEARNT = """
trainer:
  callbacks:
    - class_path: EarlyStopping
      init_args: {monitor: val/return, mode: max, stopping_threshold: 0.96, patience: 15}
"""


@pytest.mark.parametrize("objective", ["relic", "none"])
def test_it_learns_a_game_that_needs_memory(cli, objective):
    flags = f"-c r2d2/recall-cpu --model.objective {objective}"
    cli(f"validate {flags}")
    assert logged(Path("runs/r2d2-validate/version_0"))["val/return"] < 0.35
    Path("until.yaml").write_text(UNTIL_IT_HAS_LEARNT)
    cli(f"fit {flags} -c until.yaml --model.updates_per_epoch 50 --trainer.max_epochs 15")
    assert logged(RUN)["val/return"] >= 0.95

    player = R2D2.load_from_checkpoint(RUN / "last.ckpt")
    player.policy = lambda observations, steps, states, own=player.policy: own(observations, steps, 0 * states)
    assert trainer().validate(player, verbose=False)[0]["val/return"] < 0.35, "it must have used its memory"


@pytest.mark.parametrize("name", [name for name in recipes() if name.startswith("r2d2/") and "recall" not in name])
def test_the_atari_recipes_play_and_resume(cli, name):
    # Kung-Fu Master plays for longer because it opens on a still, which a GIF holds as one frame.
    random, human, side, frames = (258.5, 22736.3, 64, 800) if "kung-fu" in name else (-20.7, 14.6, 84, 400)
    sizes = "--model.actors 2 --model.batch_size 2 --model.encoder_batch_size 4 --model.actor_steps 1"
    sizes += " --model.replay_size 4 --model.min_replay_size 2 --model.eval_episodes 1"
    sizes += f" --model.max_episode_frames {frames}"
    printed = cli(f"fit -c {name} {sizes} --model.updates_per_epoch 1 --trainer.max_epochs 1")
    scores = logged(RUN)
    assert scores["val/human_normalized"] == pytest.approx(100 * (scores["val/return"] - random) / (human - random))
    assert re.search(rf"Human-normalised score +{scores['val/human_normalized']:.1f}%", printed)
    with Image.open(RUN / "episode.gif") as film:
        assert (film.size, film.n_frames > 50) == ((side, side), True)
    assert "The replay resumes with 2 saved sequences." in cli(f"fit --ckpt_path {RUN} --trainer.max_epochs 2")
    assert checkpoint(RUN.with_name("version_1"))["global_step"] == 2


def test_what_it_suggests_next_works(cli, line, plots):
    printed = cli(line)
    assert {"config.yaml", "curves.png", "episode.gif", "last.ckpt", "metrics.csv"} <= {p.name for p in RUN.iterdir()}
    assert {"train/loss", "train/representation_loss", "train/return", "train/agent_steps"} <= logged(RUN).keys()
    assert "warning" not in printed
    for suggestion in re.findall(r"ssl-framework ((?:validate|export) .*)", printed):
        cli(suggestion)
    assert logged(Path("runs/r2d2-validate/version_0"))["val/return"] == logged(RUN)["val/return"]
    assert json.loads(Path("encoder/config.json").read_text())["channels"] == 4
    cli(f"fit -c {RUN}/config.yaml")
    assert_identical(checkpoint(RUN.with_name("version_1"))["state_dict"], checkpoint(RUN)["state_dict"])


def test_a_signal_saves_and_the_run_goes_on_from_that_update(cli, line, monkeypatch):
    line = f"{signalled(line)} --name r2d2 --ckpt_path last --trainer.log_every_n_steps 1"
    monkeypatch.setenv("SIGNAL_AT", "SIGTERM 6 0 self")
    with pytest.raises(SystemExit) as stop:
        cli(line)
    first = checkpoint(RUN)
    assert (stop.value.code, first["global_step"]) == (128 + signal.SIGTERM, 6)
    monkeypatch.delenv("SIGNAL_AT")
    cli(line)
    last = checkpoint(RUN)
    assert [row["step"] for row in rows(RUN) if "train/loss" in row] == list(range(8))
    assert [optimizer["state"][0]["step"] for optimizer in last["optimizer_states"]] == [8, 8]
    assert last["ssl_framework"]["agent_steps"] == first["ssl_framework"]["agent_steps"] + 3 * 2 * 2  # none to refill


@pytest.mark.parametrize(
    ("start", "number"),
    [("fit", signal.SIGINT), ("validate", signal.SIGINT), ("fit --trainer.enable_checkpointing false", signal.SIGTERM)],
)
def test_a_signal_with_nothing_to_save_still_gives_its_own_status(cli, line, monkeypatch, start, number):
    act, handler = Actors.act, signal.getsignal(signal.SIGINT)

    def interrupted(actors, policy):
        if callable(signal.getsignal(number)):  # or else it would kill pytest
            signal.raise_signal(number)
        return act(actors, policy)

    monkeypatch.setattr(Actors, "act", interrupted)
    with pytest.raises(SystemExit) as stop:
        cli(line.replace("fit", start))
    assert (stop.value.code, signal.getsignal(signal.SIGINT)) == (128 + number, handler)


def test_steps_are_numbered_on_after_a_stop_within_an_epoch(cli, line):
    cli(f"{line} --trainer.log_every_n_steps 1 --trainer.max_steps 6")
    cli(f"fit --ckpt_path {RUN} --trainer.max_steps -1")
    assert [row["step"] for row in rows(RUN.with_name("version_1")) if "train/loss" in row] == list(range(8))


def test_a_flag_wins_over_the_saved_optimisers(cli, line):
    cli(line)
    cli(f"fit --ckpt_path {RUN} --trainer.max_epochs 3 --model.lr 0 --model.encoder_lr 0")
    before, after = (checkpoint(RUN.with_name(f"version_{n}"))["state_dict"] for n in range(2))
    for key in ("online.head.lstm.weight_hh", "backbone.net.0.0.weight"):
        assert torch.equal(before[key], after[key])


RECORDER = """
import torch
from pytorch_lightning import Callback

class Recorder(Callback):
    def on_train_batch_end(self, trainer, agent, *_):
        seen = agent.state_dict(), agent.replay.frames[:10], agent.actors.epsilons
        torch.save(seen, f"{trainer.global_rank}.pt")
"""


def test_two_ranks_play_apart_and_learn_together(line):
    Path("recorder.py").write_text(RECORDER)
    line += " --model.eval_episodes 41"
    result = command(f"{line} -c ddp --trainer.devices 2 --import recorder.py --trainer.callbacks+ Recorder")
    assert result.returncode == 0, result.stderr
    weights, frames, epsilons = zip(torch.load("0.pt"), torch.load("1.pt"), strict=True)
    assert_identical(*weights)
    assert not torch.equal(*frames)
    torch.testing.assert_close(torch.stack(epsilons, 1).flatten(), 0.4 ** (1 + 7 * torch.arange(6) / 5))
    saved = [replay["frames"][3:13] for replay in checkpoint(RUN)["ssl_framework_replay"]]
    assert_identical(saved, list(frames))
    assert logged(RUN)["train/agent_steps"] == 6 * (22 + 8 * 2)
    wins = logged(RUN)["val/return"] * 41  # of 41 episodes, which two ranks can't share evenly
    assert wins == pytest.approx(round(wins), abs=1e-4)
    assert 0 < wins < 41


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model.game pnog", "Unknown game 'pnog'. Did you mean 'pong'"),
        ("--model.gaem pong", "Did you mean 'game'"),
        ("--data.source cifar10", "Use --model.game"),
        ("--model.replay_size 10000000", "over replay_budget_gb"),
        ("-c probe", "OnlineProbe reads batches of images"),
        ("--trainer.gradient_clip_val 1", "Set its max_grad_norm"),
    ],
)
def test_bad_commands(refusal, line, flags, message):
    assert message in refusal(f"{line} {flags}")
    assert not RUN.exists()
