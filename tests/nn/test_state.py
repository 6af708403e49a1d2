"""`State.refresh` notices every change that listing all values anew would."""

from functools import partial
from unittest.mock import Mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ssl_framework.nn.state import State, holders_of, holders_of_optimizer


def trained():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    net.weight, net.items, net.table, net.long = 0.5, [], {"a": torch.zeros(1)}, [0] * 3000
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    return net, optimizer


def holders(net, optimizer):
    return [*holders_of(net), *holders_of_optimizer(optimizer)]


CHANGES = {
    "number": lambda net, _: setattr(net, "weight", net.weight + 1),
    "new attribute": lambda net, _: setattr(net[0], f"own{len(vars(net[0]))}", 1),
    "mode": lambda net, _: net[1].train(not net[1].training),
    "freezing": lambda net, _: net[0].bias.requires_grad_(not net[0].bias.requires_grad),
    "address": lambda net, _: setattr(net[0].weight, "data", net[0].weight.data.clone()),
    "buffer": lambda net, _: setattr(net[1], "running_mean", net[1].running_mean + 1),
    "layer": lambda net, _: net.append(nn.ReLU()),
    "hook": lambda net, _: net[-1].register_forward_hook(print),
    "appended": lambda net, _: net.items.append(1),
    "item": lambda net, _: net.table.update(a=torch.ones(1)),
    "long list": lambda net, _: net.long.append(1),
    "setting": lambda _, optimizer: optimizer.param_groups[0].update(eps=2 * optimizer.param_groups[0]["eps"]),
    "moment": lambda net, optimizer: optimizer.state[net[0].weight].update(exp_avg=torch.zeros(2, 2)),
    "loading": lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
}


@given(st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=6))
def test_any_change_is_noticed(names):
    net, optimizer = trained()
    state = State(listed := partial(holders, net, optimizer))
    for name in names:
        before = state.facts
        CHANGES[name](net, optimizer)
        state.refresh()
        assert before != state.facts == State(listed).facts, name
        assert list(map(id, state.weights)) == [id(weight) for weight in net.parameters() if weight.requires_grad]


def test_a_step_in_place_at_another_rate_lists_nothing_again():
    net, optimizer = trained()
    state = State(listed := Mock(side_effect=partial(holders, net, optimizer)))
    optimizer.param_groups[0].update(lr=0.5, weight_decay=0.1)
    net(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    state.refresh()
    assert listed.call_count == 1
