from functools import partial

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision

pytest.importorskip("ale_py")
pytest.importorskip("gymnasium")

import gymnasium

from ssl_framework import R2D2, InputError, load_encoder
from ssl_framework.agents.actors import stacked
from ssl_framework.agents.recall import Recall
from ssl_framework.callbacks import LastCheckpoint, OnlineProbe
from tests.agents.tiny import OBJECTIVES, TINY, agent, experience
from tests.helpers import Hook, assert_identical, state, trainer
from tests.losses import reference

SELF_SUPERVISED = OBJECTIVES[:4]


def learning(module):
    return {name for name, p in module.named_parameters() if p.grad is not None and p.grad.any()}


def trainable(module, *prefixes):
    return {name for name, p in module.named_parameters() if p.requires_grad and name.startswith(prefixes)}


def test_the_default_network_is_the_papers():
    player = R2D2(objective="none")
    convolutions = 4 * 32 * 64 + 32 + 32 * 64 * 16 + 64 + 64 * 64 * 9 + 64
    lstm = 4 * 512 * (512 + 18 + 1 + 512 + 2)
    heads = 2 * 513 * 512 + 513 * (1 + 18)
    assert sum(p.numel() for p in player.online.parameters()) == convolutions + 3137 * 512 + lstm + heads


@pytest.mark.parametrize("objective", SELF_SUPERVISED)
def test_each_loss_reaches_its_own_parameters_and_no_others(objective):
    player = agent(objective)
    losses, _ = player.losses(experience(player))
    losses["loss"].backward()
    assert learning(player) == trainable(player, "online.")
    player.zero_grad()
    losses["representation_loss"].backward()
    assert learning(player) == trainable(player, "backbone.", "objective.")

    for_q, for_encoder = player.configure_optimizers()
    names = {p: name for name, p in player.named_parameters()}
    assert {names[p] for p in for_q.param_groups[0]["params"]} == trainable(player, "online.")
    assert {names[p] for p in for_encoder.param_groups[0]["params"]} == learning(player)
    settings = [for_encoder.defaults[name] for name in ("lr", "eps", "betas")]
    assert settings == [1e-3 if objective == "curl" else 5e-4, 0.01, (0.9, 0.999)]
    assert player.objective.target.decay == (0.999 if objective == "curl" else 0.99,) * 2


@pytest.mark.parametrize(("objective", "torsos"), [("augmentation", 2), ("none", 1)])
def test_without_an_objective_q_learning_trains_everything(objective, torsos):
    player = agent(objective)
    sample = experience(player)
    losses, errors = player.losses(sample)
    losses["loss"].backward()
    assert (list(losses), len(player.online.torsos), len(player.configure_optimizers())) == (["loss"], torsos, 1)
    assert learning(player) == trainable(player, "")
    assert torch.equal(player.losses(sample)[1], errors) == (objective == "none")  # or else the views differ
    assert losses["loss"].item() == pytest.approx(
        sum(w * (e**2).sum() / 2 for w, e in zip(sample.weights, errors, strict=True)).item() / 4
    )


def test_the_agent_takes_the_second_encoders_output():
    player = agent()
    sample = experience(player)
    inputs = stacked(sample.frames, sample.steps.age), sample.steps, sample.states
    before, _ = player(*inputs)
    player.backbone.net[-1][1].bias.data += 1
    assert not torch.allclose(player(*inputs)[0], before)


@torch.no_grad()
def test_relic_is_scored_on_the_encoders_last_layer_against_its_target():
    player, (a, b) = agent().double(), torch.rand(2, 5, 4, 36, 36).double()
    encoder, target = player.backbone, player.objective.target
    encoder.net[-1][1].bias.data += 0.3
    expected = reference.relic(encoder(a), encoder(b), target(a), target(b), 1.0, 0.5)
    assert player.objective(encoder, a, b).item() == pytest.approx(float(expected))


def test_one_update_is_one_step_and_the_targets_follow():
    player, states = agent(), []
    start = state(player)
    fitted = trainer(Hook(on_train_batch_end=lambda *_: states.append(state(player))))
    fitted.fit(player)
    assert (fitted.global_step, player.agent_steps) == (4, 3 * (9 + 13 + 4 * 2))
    key = "head.lstm.weight_hh"
    copies = [start, start, states[2], states[2]]
    assert_identical([s[f"target.{key}"] for s in states], [s[f"online.{key}"] for s in copies])
    assert not torch.equal(states[2][f"online.{key}"], start[f"online.{key}"])
    key, average = "net.0.0.weight", start["backbone.net.0.0.weight"]
    for each in states:
        average = 0.99 * average + 0.01 * each[f"backbone.{key}"]
    assert not torch.equal(average, start[f"backbone.{key}"])
    torch.testing.assert_close(player.state_dict()[f"objective.target.network.0.{key}"], average, atol=1e-7, rtol=1e-6)


def test_each_gradient_is_clipped_to_its_own_norm():
    player = agent(max_grad_norm=1e-3, objective_args={"alpha": 1e9})
    player.objective.target.network[0].net[-1][1].bias.data += 1
    trainer(max_steps=1).fit(player)
    norms = [
        torch.cat([p.grad.flatten() for p in part.parameters()]).norm().item()
        for part in (player.online, player.backbone)
    ]
    assert norms == pytest.approx([1e-3, 40], rel=1e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("precision", ["bf16-mixed", "scaled"])
def test_mixed_precision_moves_every_parameter(objective, precision):
    options = {"precision": precision}
    if precision == "scaled":  # 16-mixed's loss scaler, which Lightning doesn't offer on a CPU
        options = {"plugins": MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=64))}
    player = agent(objective, encoder_lr=0.1)
    before = state(player)
    trainer(max_steps=2, **options).fit(player)
    assert [name for name in trainable(player, "") if torch.equal(player.state_dict()[name], before[name])] == []


def test_the_loss_scale_does_not_reach_the_encoders_step():
    weights = []
    for scale in (1, 256):
        player = agent(encoder_lr=0.1)
        trainer(max_steps=1, plugins=MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", scale))).fit(player)
        weights.append(player.backbone.state_dict())
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_checkpoint_is_plain_data_and_holds_an_encoder(objective):
    player, images = agent(objective), torch.rand(2, 4, 36, 36)
    trainer(LastCheckpoint()).fit(player)
    assert_identical(state(R2D2.load_from_checkpoint("last.ckpt")), state(player))
    assert_identical(load_encoder("last.ckpt")(images), player.backbone(images))


def test_a_seed_repeats_a_run_and_validation_leaves_it_alone():
    players = agent(), agent()
    for player, batches in zip(players, (0, 1), strict=True):
        trainer(max_epochs=2, limit_val_batches=batches).fit(player)
    assert_identical(*map(state, players))


def test_a_backbone_with_batch_norm_learns_no_statistics_from_playing():
    player = agent(backbone="small_cnn", backbone_args={"widths": [4, 4]})
    before = state(player)
    experience(player)
    assert_identical(state(player), before)


@pytest.mark.gpu
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_on_a_gpu(objective, precision):
    fitted = trainer(accelerator="gpu", devices=1, precision=precision)
    fitted.fit(agent(objective))
    assert fitted.callback_metrics["train/loss"].isfinite()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "reilc"}, "Did you mean 'relic'"),
        ({"objective_args": {"temp": 1}}, "Did you mean 'temperature'|Choose from: temperature"),
        ({"objective_args": {"temperature": 0}}, "temperature must be a positive"),
        ({"objective": "none", "objective_args": {"alpha": 1}}, "It takes none"),
        ({"min_replay_size": 31}, "is over replay_size"),
        ({"overlap": 11}, "overlap must be a number from 0 to 10"),
        ({"image_size": 32}, "at least 36 px"),
        ({"objective": "byol", "objective_args": {"dim": 2.5}}, "whole number"),
        ({"discount": 99}, "discount must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(InputError, match=message):
        agent(**changes)


def test_a_callback_for_images_is_refused():
    with pytest.raises(InputError, match="OnlineProbe reads batches of images"):
        trainer(OnlineProbe()).fit(agent())


def test_the_backward_pass_is_outside_autocast():
    player, modes = agent(), []
    player.online.head.lstm.weight_hh.register_hook(lambda _: modes.append(torch.is_autocast_enabled("cpu")))
    trainer(max_steps=1, precision="bf16-mixed").fit(player)
    assert modes == [False]


def test_a_run_that_fails_lets_go_of_its_replay():
    player = agent()
    with pytest.raises(ZeroDivisionError):
        trainer(Hook(on_train_batch_end=lambda *_: len(player.replay) / 0)).fit(player)
    assert not {"replay", "actors"} & vars(player).keys()


def own_game(game, **options):
    class Own(R2D2):
        def make_environments(self, count):
            return gymnasium.vector.SyncVectorEnv([game] * count, **options)

    return Own(**TINY | {"game": "pong"})


def test_a_game_of_ones_own_is_not_scored_as_pong():
    fitted = trainer(num_sanity_val_steps=2)
    fitted.fit(own_game(partial(Recall, 36)))
    assert {name for name in fitted.callback_metrics if name.startswith("val/")} == {"val/return"}


def test_a_game_that_the_actors_would_misread_is_refused():
    with pytest.raises(InputError, match="single grey frames"):
        own_game(partial(gymnasium.make, "CartPole-v1"))
    with pytest.raises(InputError, match="autoreset_mode"):
        own_game(partial(Recall, 36), autoreset_mode="SameStep")
