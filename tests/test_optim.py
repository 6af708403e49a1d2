import math
from copy import deepcopy

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ssl_framework import InputError
from ssl_framework.optim import LARS, Muon, Optimization, optimizers
from ssl_framework.optim.optimization import OPTIMIZERS
from ssl_framework.optim.optimizers import orthogonalised
from ssl_framework.runs.recipes import recipes


def test_lars_follows_its_formula():
    layer = nn.Linear(4, 3).double()
    optimizer = Optimization("lars", lr=0.7, weight_decay=0.1).build(layer)
    weight, bias = (p.detach().numpy().copy() for p in layer.parameters())
    weight_velocity = bias_velocity = 0
    for _ in range(3):
        layer.weight.grad, layer.bias.grad = torch.randn_like(layer.weight), torch.randn_like(layer.bias)
        update = layer.weight.grad.numpy() + 0.1 * weight
        weight_velocity = 0.9 * weight_velocity + update * 0.001 * np.linalg.norm(weight) / np.linalg.norm(update)
        bias_velocity = 0.9 * bias_velocity + layer.bias.grad.numpy()
        weight, bias = weight - 0.7 * weight_velocity, bias - 0.7 * bias_velocity
        optimizer.step()
    np.testing.assert_allclose(layer.weight.detach(), weight, rtol=1e-12)
    np.testing.assert_allclose(layer.bias.detach(), bias, rtol=1e-12)


def test_lars_moves_a_weight_that_starts_at_zero():
    weight = nn.Parameter(torch.zeros(2, 2))
    weight.grad = torch.ones(2, 2)
    LARS([weight], lr=0.5).step()
    assert (weight == -0.5).all()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_weights_decay(name):
    net = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.LayerNorm((2, 3, 3)))
    for parameter in net.parameters():
        nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)
    Optimization(name, lr=0.1, weight_decay=0.5).build(net).step()
    assert [name for name, parameter in net.named_parameters() if (parameter != 1).any()] == ["0.weight"]


def test_moments_of_another_layout_resume_a_fused_optimiser():
    plain, settings = nn.Conv2d(4, 4, 3), Optimization(optimizer_args={"fused": True})
    plain(torch.randn(2, 4, 5, 5)).square().sum().backward()
    (first := settings.build(plain)).step()
    other = deepcopy(plain).to(memory_format=torch.channels_last)
    (second := settings.build(other)).load_state_dict(deepcopy(first.state_dict()))
    for layer, optimizer in ((plain, first), (other, second)):
        optimizer.zero_grad()
        layer(torch.arange(100.0).view(1, 4, 5, 5)).sum().backward()
        optimizer.step()
    torch.testing.assert_close(other.weight, plain.weight)


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Adam", {}),
        ("Adam", {"amsgrad": True, "maximize": True, "betas": (0.5, 0.8)}),
        ("AdamW", {"eps": 0.1}),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("SGD", {"momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ],
)
def test_our_optimisers_take_torchs_steps_and_its_saved_state(name, args):
    layers = [nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)]
    layers.append(deepcopy(layers[0]))
    ours, torchs = (
        getattr(module, name)(layer.parameters(), lr=0.1, weight_decay=0.2, **args)
        for module, layer in zip((optimizers, torch.optim), layers, strict=True)
    )
    for step in range(6):
        images = torch.randn(2, 2, 3, 3).double()
        for layer, optimizer in zip(layers, (ours, torchs), strict=True):
            optimizer.param_groups[0].update(lr=0.1 / (1 + step), weight_decay=0.1 * step)
            optimizer.zero_grad()
            layer(images).square().sum().backward()
            layer.bias.grad = layer.bias.grad if step > 1 else None  # frozen at first
            optimizer.step()
        if step == 3:
            ours.load_state_dict(deepcopy(torchs.state_dict()))
        torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "layout", [lambda x: x.to(memory_format=torch.channels_last), lambda x: x.repeat(1, 2, 1, 1)[:, :3]]
)
def test_a_step_does_not_depend_on_how_the_weight_lies_in_memory(name, layout):
    values, gradients, stepped = torch.randn(2, 3, 2, 2), torch.randn(2, 2, 3, 2, 2), []
    for weight in (nn.Parameter(values.clone()), nn.Parameter(layout(values))):
        optimizer = OPTIMIZERS[name].build([weight], lr=0.1, weight_decay=0.1)
        for gradient in gradients:
            weight.grad = gradient.clone()  # as gradient surgery leaves it
            optimizer.step()
        stepped.append(weight)
    torch.testing.assert_close(*stepped)


def test_muons_count_survives_saving_in_half_precision():
    bias = nn.Parameter(torch.zeros(2, dtype=torch.bfloat16))
    bias.grad, first, second = torch.ones_like(bias), Muon([bias], 0.1), Muon([bias], 0.1)
    for _ in range(257):  # bfloat16 has no 257
        first.step()
    second.load_state_dict(first.state_dict())
    second.step()
    assert second.state_dict()["state"][0]["count"] == 258


def test_warmup_then_cosine():
    rates = [Optimization(lr=2.0, warmup_epochs=2).rate(step, 110, 5, 256) for step in (0, 4, 9, 10, 35, 60, 110)]
    assert rates == pytest.approx([0.2, 1, 2, 2, 1 + math.sqrt(0.5), 1, 0])


def test_milestones():
    steps = Optimization(lr=1.0, warmup_steps=2, milestones=[0.6, 0.8])
    assert [steps.rate(step, 200, 1, 256) for step in (0, 119, 120, 159, 160)] == pytest.approx(
        [0.5, 1, 0.1, 0.1, 0.01]
    )


@given(total=st.integers(1, 60), warmup=st.integers(0, 100))
def test_any_run_reaches_its_rate_and_wastes_no_step(total, warmup):
    rates = [Optimization(lr=1.0, warmup_steps=warmup).rate(step, total, 1, 256) for step in range(total)]
    assert max(rates) == 1
    assert min(rates) > 0


@pytest.mark.parametrize(("scaling", "rate"), [("linear", 1.2), ("sqrt", 4.8), ("none", 0.075)])
def test_the_rate_follows_the_global_batch(scaling, rate):
    assert Optimization(lr=0.075, lr_scaling=scaling, warmup_epochs=0).rate(0, 10, 1, 4096) == pytest.approx(rate)


def test_another_optimizer_does_not_inherit_the_papers_rate():
    paper = Optimization("lars", lr=0.3, weight_decay=1e-6, optimizer_args={"trust": 0.002}, warmup_steps=500)
    edited = paper.edit(optimizer="adamw", weight_decay=0.0, lr=None, warmup_epochs=1)
    assert edited == Optimization("adamw", lr=1e-3, weight_decay=0.0, warmup_epochs=1)
    assert paper.edit(optimizer="lars") == paper
    assert paper.edit(optimizer_args={"momentum": 0.5}).optimizer_args == {"trust": 0.002, "momentum": 0.5}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "AdamW"}, "Did you mean 'adamw'"),
        ({"lr": -1}, "lr must be a number at least 0"),
        ({"milestones": [120, 160]}, "fractions of the run"),
        ({"optimizer_args": {"beta": 0.9}}, "Did you mean 'betas'"),
        ({"optimizer_args": {"eps": -1}}, "refused optimizer_args"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        Optimization().edit(**settings).build(nn.Linear(1, 1))


def test_muon_follows_its_formula_and_gives_biases_adamws_steps():
    layer = nn.Conv2d(2, 3, 2).double().to(memory_format=torch.channels_last)
    optimizer = Optimization("muon", lr=0.1, weight_decay=0.2).build(layer)
    weight, mean, bias = (
        layer.weight.detach().numpy().reshape(3, 8).copy(),
        0,
        nn.Parameter(layer.bias.detach().clone()),
    )
    adamw = torch.optim.AdamW([bias], lr=0.1, weight_decay=0)
    for _ in range(3):
        layer.weight.grad, layer.bias.grad = torch.randn_like(layer.weight), torch.randn_like(layer.bias)
        gradient, bias.grad = layer.weight.grad.numpy().reshape(3, 8), layer.bias.grad.clone()
        mean = 0.9 * mean + 0.1 * gradient
        u, s, v = np.linalg.svd(0.9 * mean + 0.1 * gradient, full_matrices=False)
        s = s / (np.linalg.norm(s) + 1e-7)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        weight = (1 - 0.1 * 0.2) * weight - 0.1 * 0.2 * math.sqrt(8) * (u * s) @ v
        optimizer.step()
        adamw.step()
    np.testing.assert_allclose(layer.weight.detach().reshape(3, 8), weight, rtol=1e-9)
    torch.testing.assert_close(layer.bias, bias)


@given(rows=st.integers(1, 6), columns=st.integers(7, 20), tall=st.booleans(), scale=st.sampled_from([1e-3, 1, 1e6]))
def test_orthogonalising_brings_singular_values_near_one(rows, columns, tall, scale):
    torch.manual_seed(rows + columns)
    matrix = scale * torch.randn((columns, rows) if tall else (rows, columns))
    values = torch.linalg.svdvals(orthogonalised(matrix))
    assert 0.65 < values.min() <= values.max() < 1.25


@pytest.mark.parametrize(
    ("recipe", "authors"), [("simclr/imagenet", 1e-6), ("simclr/cifar10", 1e-4), ("simclrv2/imagenet", 1e-4)]
)
def test_simclrs_recipes_step_as_the_authors_do_with_their_doubled_loss(recipe, authors):
    def stepped(scale, decay):
        weight = torch.nn.Parameter(torch.tensor([[3.0, 4.0]], dtype=torch.float64))
        weight.grad = scale * authors * torch.tensor([[4.0, -3.0]], dtype=torch.float64)
        LARS([weight], lr=100.0, weight_decay=decay).step()
        return weight

    ours = yaml.safe_load(recipes()[recipe].read_text())["model"]["init_args"]["weight_decay"]
    torch.testing.assert_close(stepped(1, ours), stepped(2, authors))
