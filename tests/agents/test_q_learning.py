import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssl_framework.agents.actors import Steps
from ssl_framework.agents.q_learning import RecurrentHead, double_q_errors, priorities, rescale, unrescale


def h(x):
    return math.copysign(math.sqrt(abs(x) + 1) - 1, x) + 0.001 * x


def h_inverse(y):
    low, high = -1e9, 1e9
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if h(middle) < y else (low, middle)
    return low


@given(st.floats(-1e6, 1e6, width=32))
def test_rescaling_and_its_inverse_are_accurate_in_float32(x):
    assert rescale(torch.tensor(x)).item() == pytest.approx(h(x), rel=1e-5, abs=1e-12)
    assert unrescale(torch.tensor(h(x))).item() == pytest.approx(x, rel=1e-5, abs=1e-12)


def random_steps(batch, length, actions):
    last = torch.rand(batch, length) < 0.25
    age = torch.cat([torch.ones(batch, 1), ~last[:, :-1]], 1).long()
    rewards = 30 * torch.randn(batch, length, dtype=torch.float64)
    return Steps(torch.randint(actions, (batch, length)), rewards, age, last & (torch.rand(batch, length) < 0.5), last)


@given(seed=st.integers(0, 999), n=st.integers(1, 5), discount=st.floats(0, 1))
def test_errors_follow_the_formula_across_ends_and_time_limits(seed, n, discount):
    torch.manual_seed(seed)
    steps, (q, target_q) = random_steps(2, 6 + n, 3), 5 * torch.randn(2, 2, 6 + n, 3, dtype=torch.float64)
    expected = torch.zeros(2, 6, dtype=torch.float64)
    for b, t in (~steps.last[:, :6]).nonzero().tolist():
        total = 0.0
        for k in range(1, n + 1):
            total += discount ** (k - 1) * steps.reward[b, t + k].item()
            if steps.last[b, t + k]:
                break
        if not steps.terminated[b, t + k]:
            total += discount**k * h_inverse(target_q[b, t + k, q[b, t + k].argmax()].item())
        expected[b, t] = h(total) - q[b, t, steps.previous_action[b, t + 1]]
    torch.testing.assert_close(double_q_errors(q, target_q, steps, discount, n), expected)


def test_only_the_value_of_the_action_taken_gets_a_gradient():
    steps, q, target_q = random_steps(2, 8, 3), *(torch.randn(2, 8, 3, requires_grad=True) for _ in range(2))
    double_q_errors(q, target_q, steps, 0.9, 2).sum().backward()
    taken = torch.nn.functional.one_hot(steps.previous_action[:, 1:7], 3) * ~steps.last[:, :6, None]
    assert target_q.grad is None
    assert torch.equal(q.grad, -torch.cat([taken, torch.zeros(2, 2, 3)], 1))


def test_a_priority_is_mostly_the_largest_error():
    assert priorities(torch.tensor([[1.0, -4.0, 1.0]])).item() == pytest.approx(0.9 * 4 + 0.1 * 2)


def test_the_head_is_a_duelling_lstm_that_forgets_at_each_episode():
    head, steps, features = RecurrentHead(5, 3, 4).double(), random_steps(1, 12, 3), torch.randn(1, 12, 5).double()
    lstm, start = torch.nn.LSTM(9, 4).double(), torch.randn(1, 2, 4).double()
    lstm.load_state_dict({f"{name}_l0": value for name, value in head.lstm.state_dict().items()})
    state, expected = tuple(start.unbind(1)), []
    for t in range(12):
        before = torch.zeros(4).double()
        if steps.age[0, t]:
            before[steps.previous_action[0, t]], before[3] = 1, steps.reward[0, t]
        output, state = lstm(torch.cat([features[0, t], before])[None], state if steps.age[0, t] else None)
        expected.append(head.value(output) + head.advantage(output) - head.advantage(output).mean())
    assert not steps.age.all()
    torch.testing.assert_close(head(features, steps, start), (torch.stack(expected, 1), torch.stack(state, 1)))
