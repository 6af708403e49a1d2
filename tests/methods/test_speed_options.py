"""Compilation and activation checkpointing change the time and the memory, and nothing else."""

from copy import deepcopy

import pytest
import torch
from torch._dynamo.utils import counters

from ssl_framework import InputError, register_backbone
from ssl_framework.backbones import build_backbone, recompute_blocks
from tests.commands import RUN, checkpoint, command, logged
from tests.helpers import VARIANTS, assert_identical, data, fit, photos, tiny


@pytest.mark.parametrize("variant", VARIANTS)
def test_checkpointing_activations_gives_the_same_run(variant):
    plain, recomputed = tiny(variant), tiny(variant, checkpoint_activations=True)
    for method in (plain, recomputed):
        fit(method, datamodule=data(24), limit_val_batches=0)
    assert_identical(recomputed.state_dict(), plain.state_dict())


def bytes_kept(backbone, images):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        backbone(images).square().sum().backward()
    weights = {parameter.untyped_storage().data_ptr() for parameter in backbone.parameters()}
    return sum(size for pointer, size in storages.items() if pointer not in weights)


@pytest.mark.parametrize(
    ("name", "args"),
    [("small_cnn", {}), ("wide_resnet28_2", {}), ("timm/test_vit", {"drop_path_rate": 0.5}), ("resnet18_cifar", {})],
)
def test_checkpointing_keeps_fewer_activations_for_the_same_gradients(name, args):
    plain, images = build_backbone(name, 32, **args), photos(4) / 255
    recomputed = deepcopy(plain)
    recompute_blocks(recomputed.net)
    recomputed = deepcopy(recomputed)  # as a target is
    assert bytes_kept(recomputed, images) < 0.7 * bytes_kept(plain, images)
    assert_identical([p.grad for p in recomputed.parameters()], [p.grad for p in plain.parameters()])
    assert_identical(recomputed.state_dict(), plain.state_dict())


def test_checkpointing_and_compiling_are_refused_together():
    with pytest.raises(InputError, match="don't work together"):
        tiny("moco-v2", compile=True, checkpoint_activations=True)


@pytest.mark.parametrize(("name", "converted"), [("timm/repvgg_a0", False), ("timm/test_resnet", True)])
def test_channels_last_spares_a_network_that_it_would_crash(name, converted):
    backbone = build_backbone(name, 64)
    assert any(not parameter.is_contiguous() for parameter in backbone.parameters()) == converted
    for _ in range(2):
        backbone(photos(2, 64, 64) / 255).square().mean().backward()


def test_a_network_without_blocks_cannot_be_checkpointed():
    register_backbone("flat", image_size=8)(lambda: torch.nn.Conv2d(3, 4, 3))
    with pytest.raises(InputError, match="needs a backbone with blocks"):
        tiny("simclr", backbone="flat", backbone_args={}, checkpoint_activations=True)


@pytest.mark.slow
def test_a_compiled_run_is_the_plain_one_under_the_same_keys(monkeypatch, tmp_path):
    # torch's shared cache may hold code that was generated for other vector instructions, which then gives NaN.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
    # Otherwise torch tries out the processor's instructions in new processes, each of which imports it.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)
    settings = {"optimizer": "sgd", "lr": 0.1, "backbone_args": {"widths": [4, 8]}}
    plain, compiled = tiny("byol", **settings), tiny("byol", compile=True, **settings)
    fit(plain, datamodule=data(16))
    counters.clear()
    fit(compiled, datamodule=data(16))
    assert counters["stats"]["unique_graphs"] >= 4  # the online network, the target, the blend and the hue
    assert not counters["graph_break"]
    torch.testing.assert_close(compiled.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_without_a_compiler_a_run_says_so_and_goes_on(tiny_fit, cli, tmp_path):
    missing = {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    result = command(f"{tiny_fit} --model.compile true --name relic", fresh=True, **missing)
    assert result.returncode == 0, result.stderr
    assert "Going on without compilation" in result.stderr
    assert "val/loss" in logged(RUN)
    assert "already reached its end" in cli(f"{tiny_fit} --name relic --ckpt_path last")  # it is the same run without
    assert checkpoint(RUN)["global_step"] == 6
