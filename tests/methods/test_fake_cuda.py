"""GPU code without a GPU. Fake CUDA tensors have shapes and devices and no values, so mixing devices raises."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ssl_framework import Batch
from ssl_framework.nn import Frozen, Target
from tests.agents.tiny import OBJECTIVES, agent, experience
from tests.helpers import UNLIKE, VARIANTS, ready, tiny

pytestmark = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build of torch"
)


class Synchronises(AssertionError):
    pass


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class NoTransfers(TorchDispatchMode):
    """Fake tensors refuse to be read. This also refuses copies and indices that cross to or from the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_copy = function in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)
        devices = {t.device.type for t in tensors(args, kwargs, result) if t.numel() and (t.ndim or is_copy)}
        if len(devices) > 1:
            raise Synchronises(function)
        return result


class NoUploads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_upload = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and result.is_cuda
        if is_upload and not isinstance(args[-1], torch.Tensor):
            raise Synchronises(function)
        return result


@contextmanager
def on_fake_cuda(method):
    with FakeTensorMode():
        teachers = [part.encoder for part in method.modules() if isinstance(part, Frozen)]
        for module in torch.nn.ModuleList([method, *teachers]).modules():
            for name, value in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                fake = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
                is_parameter = isinstance(value, torch.nn.Parameter)
                setattr(module, name, torch.nn.Parameter(fake, value.requires_grad) if is_parameter else fake)
        yield


def steps(method, with_photos=False):
    """What `training_step` on small images makes, and then perhaps one on the crops of photos."""

    def pixels(side):
        return torch.empty(8, 3, side, side, dtype=torch.uint8, device="cuda")

    def step(images, crops):
        with patch("ssl_framework.training.step.show_in_bar"), patch.object(method, "log_dict") as log_dict:
            outputs = method.training_step(Batch(images, numbers, numbers, crops), 0)
        return [*outputs.values(), *log_dict.call_args.args[0].values()]

    numbers = torch.arange(8, device="cuda")
    step(pixels(40), ())  # moves the operations there
    with NoUploads(), NoTransfers():
        results = step(pixels(40), ())
        results += step(None, [pixels(view.size) for view in method.views]) if with_photos else []
        for target in method.modules():
            if isinstance(target, Target):
                target.update(0.99)
    return [*results, *method.buffers()]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_step_and_the_ema_stay_on_the_device_and_never_wait_for_it(variant):
    # An objective gets only the views, and all methods share the code that makes those.
    is_thorough = variant in UNLIKE
    rarer = {"views": {"blur": 0.5, "solarize": 0.2, "shift": 0.5, "rotate": 0.5}} if is_thorough else {}
    method = ready(variant, **rarer)
    with on_fake_cuda(method):
        assert {result.device.type for result in steps(method, with_photos=is_thorough)} == {"cuda"}


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_so_do_an_agents_losses(objective):
    player = agent(objective)
    sample = experience(player)
    with on_fake_cuda(player):
        sample = tree_map(lambda x: torch.empty(x.shape, dtype=x.dtype, device="cuda"), sample)
        player.losses(sample)
        with NoUploads(), NoTransfers():
            assert {result.device.type for result in tensors(player.losses(sample))} == {"cuda"}


@pytest.mark.parametrize(
    "fault",
    [
        lambda z: z * z.sum().item(),
        lambda z: z[z.sum(1) > 0],
        lambda z: z + torch.ones(z.shape[1]),
        lambda z: z + torch.ones(z.shape[1]).to(z.device),
        lambda z: z + torch.tensor([1.0], device=z.device),
        lambda z: z[torch.randperm(len(z))],
        lambda z: z.cpu().to(z.device),
    ],
    ids=["item", "mask", "left on the CPU", "copied", "uploaded", "indexed from the CPU", "round trip"],
)
def test_the_check_catches(fault):
    method = tiny("simclr")
    method.projector.register_forward_hook(lambda _, __, z: fault(z))
    with on_fake_cuda(method), pytest.raises((Synchronises, RuntimeError), match=r"aten\.|method tensor|[dD]evice"):
        steps(method)
