"""Compilation and activation checkpointing change the time and the memory, and nothing else."""

from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters

from ssl_framework import InputError, register_backbone
from ssl_framework.augment import BYOL_VIEWS, Pipeline
from ssl_framework.augment.pipeline import _Chain
from ssl_framework.backbones import build_backbone, recompute_blocks
from ssl_framework.callbacks.pace import Pace, is_worth_compiling
from ssl_framework.nn.compiling import compilable, compiling
from tests.commands import RUN, checkpoint, command, logged
from tests.helpers import VARIANTS, assert_identical, data, fit, photos, tiny
from tests.training.tape import as_on_a_gpu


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


def test_a_gpus_views_compile_whole(monkeypatch):
    traced = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: traced.append(graph) or graph)
    )
    monkeypatch.setattr("ssl_framework.nn.compiling.has_compiler", lambda _: True)
    monkeypatch.setattr("ssl_framework.augment.pipeline._made_whole", compilable()(_Chain._make))
    pipeline, images, found = Pipeline(BYOL_VIEWS[1:], 32), photos(4, 40, 40), []
    counters.clear()
    for is_on in (True, True, False):
        torch.manual_seed(0)
        with as_on_a_gpu(), compiling(images.device, is_on):
            found.append(pipeline(images))
    assert (len(traced), dict(counters["graph_break"])) == (1, {})
    torch.testing.assert_close(*found[1:], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("device", "minutes", "steps", "is_worth"),
    [
        ("cuda", None, 9999, False),
        ("cuda", None, 10_000, True),
        ("cuda", 4, 10**9, False),
        ("cuda", 5, 10**9, True),
        ("cpu", 60, 10**9, False),
    ],
)
def test_auto_compiles_only_a_long_run_on_a_gpu(device, minutes, steps, is_worth):
    strategy = SimpleNamespace(root_device=torch.device(device))
    run = SimpleNamespace(callbacks=[Pace(minutes)], estimated_stepping_batches=steps, global_step=0, strategy=strategy)
    assert is_worth_compiling(run) == is_worth
