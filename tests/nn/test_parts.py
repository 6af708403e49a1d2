from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn import functional as F

from ssl_framework import InputError
from ssl_framework.nn import MLP, MapHead, MemoryBank, PatchDecoder, Queue, Target, split_batch_norms
from ssl_framework.nn.memory import keeping_addresses
from tests.helpers import assert_identical, state


def test_mlp_layers():
    assert [type(layer) for layer in MLP(3, 5, 2)] == [nn.Linear, nn.BatchNorm1d, nn.ReLU, nn.Linear]
    assert [type(layer) for layer in MLP(3, 5, 2, norm=False)] == [nn.Linear, nn.ReLU, nn.Linear]
    assert MLP(3, 2, output_norm=True)[-1].bias is None
    with pytest.raises(InputError, match="positive"):
        MLP(3, 0, 2)


def test_a_map_head_starts_near_the_identity():
    x = torch.rand(2, 4, 3, 3)
    torch.testing.assert_close(MapHead(4, 6).eval()(x), F.pad(x, (0, 0, 0, 0, 0, 2)), atol=0.04, rtol=0)


def test_a_target_averages_every_parameter_and_no_buffer():
    online = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    target = Target(online)
    before = state(target.network[0])
    for tensor in online.state_dict().values():
        tensor.add_(2)
    target.update(0.75)
    parameters = dict(online.named_parameters())
    expected = {name: value + 0.5 if name in parameters else value for name, value in before.items()}
    torch.testing.assert_close(target.network[0].state_dict(), expected)
    assert not target(torch.rand(5, 3, requires_grad=True)).requires_grad


def test_a_copied_target_follows_the_copied_network():
    online = nn.Linear(2, 2)
    copied_online, copied_target = deepcopy(nn.ModuleList([online, Target(online)]))
    nn.init.ones_(copied_online.weight)
    copied_target.update(0.0)
    assert_identical(copied_target.network[0].weight, torch.ones(2, 2))


@given(size=st.integers(1, 9), batches=st.lists(st.integers(1, 12), min_size=1, max_size=5))
def test_a_queue_holds_the_newest_keys_for_any_batch_size(size, batches):
    queue = Queue(size, 3)
    history = list(queue.vectors)
    for count in batches:
        keys = torch.randn(count, 3)
        queue.push(keys)
        history += list(F.normalize(keys))
        assert_identical(queue.vectors, torch.stack(history[-size:]))


def test_a_bank_moves_only_the_given_slots():
    bank, embeddings = MemoryBank(5, 3, momentum=0.8), torch.randn(2, 3)
    expected = bank.vectors.clone()
    expected[[3, 1]] = F.normalize(0.8 * expected[[3, 1]] + 0.2 * F.normalize(embeddings))
    bank.update(torch.tensor([3, 1]), embeddings)
    torch.testing.assert_close(bank.vectors, expected)


@pytest.mark.parametrize("block", [nullcontext, keeping_addresses])
def test_memories_can_change_before_the_backward_pass(block):
    queue, bank, z = Queue(5, 3), MemoryBank(5, 3), torch.randn(2, 3, requires_grad=True)
    expected = (queue.vectors + bank.vectors).sum(0).expand(2, 3)
    held = queue.vectors, bank.vectors
    with block([queue, bank]):
        loss = (z @ queue.vectors.T + z @ bank.vectors.T).sum()
        queue.push(z)
        bank.update(torch.tensor([0, 1]), z)
    assert (held[0] is queue.vectors) == (held[1] is bank.vectors) == (block is keeping_addresses)
    torch.testing.assert_close(torch.autograd.grad(loss, z)[0], expected)


def test_memories_stand_still_outside_training():
    memories = nn.ModuleList([Queue(5, 3), MemoryBank(5, 3)]).eval()
    before = state(memories)
    memories[0].push(torch.randn(2, 3))
    memories[1].update(torch.tensor([0, 1]), torch.randn(2, 3))
    assert_identical(memories.state_dict(), before)


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, BatchNormAct2d])
@pytest.mark.parametrize("batch", [12, 13])
def test_split_batch_norm_acts_as_separate_devices(kind, batch):
    net, x = nn.Sequential(kind(3)), torch.randn(batch, 3, 4, 4)
    nn.init.normal_(net[0].bias)
    devices = [deepcopy(net) for _ in range(4)]
    expected = torch.cat([device(share) for device, share in zip(devices, x.tensor_split(4), strict=True)])
    split_batch_norms(net, 4)
    torch.testing.assert_close(net(x), expected)
    torch.testing.assert_close(net[0].running_var, torch.stack([d[0].running_var for d in devices]).mean(0))

    devices[0].load_state_dict(net.state_dict())
    torch.testing.assert_close(net.eval()(x), devices[0].eval()(x))


@pytest.mark.parametrize("depth", [1, 3])
def test_the_decoder_equals_whole_blocks_though_its_last_one_skips_the_visible_tokens(depth):
    decoder = PatchDecoder(6, 5, (3, 3), 8, depth, 2).double()
    tokens, order = torch.randn(4, 5, 6, dtype=torch.float64), torch.rand(4, 9).argsort(1)
    keep, wanted = order[:, :5], order[:, 5:]
    inputs = [decoder.embed(tokens) + decoder.positions[keep], decoder.mask_token + decoder.positions[wanted]]
    whole = decoder.predict(decoder.norm(decoder.blocks(torch.cat(inputs, 1))))[:, 5:]
    outputs = decoder(tokens, keep, wanted), whole
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), [*decoder.parameters()]) for x in outputs))
