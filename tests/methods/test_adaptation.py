"""Adapting a pretrained encoder: what learns, what is kept, and what is saved."""

import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

import ssl_framework as sf
from ssl_framework import InputError, load_encoder
from ssl_framework.backbones import build_backbone
from ssl_framework.backbones.registry import change_channels
from ssl_framework.callbacks import DriftWarning, KeepBest, LastCheckpoint, VerdictCheck
from ssl_framework.data import Splits
from ssl_framework.encoders import export_encoder
from ssl_framework.nn import Adaptation, synchronise_batch_norms
from ssl_framework.nn.adaptation import merged
from ssl_framework.nn.batch_norms import FrozenBatchNorm
from ssl_framework.storage.checkpoint import KEPT
from tests.helpers import TEACHER, VARIANTS, VIT, Hook, assert_identical, data, fit, photos, state, stop_at, tiny

ADAPTERS = {"train_blocks": 1, "adapter_rank": 2, "heads_first": 0.0, "checks": 0}
ONE_OF_EACH_METHOD = {method: name for name, (method, _) in VARIANTS.items() if name != "linear"}.values()


def changed(module, before):
    return {name for name, value in module.state_dict().items() if not torch.equal(value, before[name])}


def callback(fitted, kind):
    return next(each for each in fitted.callbacks if isinstance(each, kind))


@pytest.mark.parametrize("variant", ONE_OF_EACH_METHOD)
def test_any_method_leaves_the_frozen_part_alone_and_pays_nothing_for_it(variant):
    method = tiny(variant, adaptation=ADAPTERS | {"anchor_weight": 0.5})
    before, frozen = state(method.backbone), set(method.backbone.frozen_names)
    gradients = set()
    note = Hook(on_after_backward=lambda _, m: gradients.update(p for p in m.parameters() if p.grad is not None))
    (optimizer,) = fit(method, note, datamodule=data(16), limit_val_batches=0).optimizers

    learning = {name for name, parameter in method.backbone.named_parameters() if parameter.requires_grad}
    assert frozen
    assert changed(method.backbone, before) == learning  # which leaves out the batch statistics too
    assert gradients == {p for p in method.parameters() if p.requires_grad}  # or DDP would hang
    assert {p for group in optimizer.param_groups for p in group["params"]} == gradients
    for copy in (module for module in method.modules() if isinstance(module, type(method.backbone))):
        assert all(copy.get_parameter(name) is method.backbone.get_parameter(name) for name in frozen)


def test_the_last_blocks_and_what_follows_them_learn():
    backbone = build_backbone("timm/test_vit", 16, patch_size=4, embed_dim=16, depth=3)
    Adaptation(train_blocks=1, adapter_rank=2).apply(backbone)
    learning = [name for name, parameter in backbone.net.named_parameters() if parameter.requires_grad]
    whole = {name.rsplit(".", 1)[0][:8] for name in learning if "adapter" not in name}
    assert whole == {"blocks.2", "norm"}
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    assert [n for n in learning if "adapter_up" in n] == [f"blocks.{b}.{x}.adapter_up" for b in "01" for x in layers]


def test_heads_learn_alone_first():
    method, moved = tiny("byol", adaptation={"heads_first": 0.5, "checks": 0}), []
    backbone, head = state(method.backbone), state(method.projector)

    def note(*_):
        moved.append((bool(changed(method.backbone, backbone)), "0.weight" in changed(method.projector, head)))

    fit(method, Hook(on_train_batch_end=note))
    assert moved == [(False, True), (False, True), (True, True), (True, True)]


def test_only_blocks_that_learn_may_update_their_statistics():
    method = tiny("simclr", adaptation={"train_blocks": 1, "frozen_statistics": False, "checks": 0})
    synchronise_batch_norms(method)
    before = state(method.backbone)
    fit(method)
    assert {name for name in changed(method.backbone, before) if "running_mean" in name} == {"net.3.1.running_mean"}
    assert isinstance(method.backbone.net[0][1], FrozenBatchNorm)


def test_the_anchor_is_the_cosine_distance_to_the_start_and_holds_features_near_it():
    images, distances = photos(8, 16, 16) / 255, []
    for weight in (1e-6, 100.0):
        method = tiny("simclr", lr=0.5, adaptation={"anchor_weight": weight, "heads_first": 0.0, "checks": 0})
        start = method.eval()(images).detach()
        fit(method, max_epochs=3)
        assert_identical(method._anchor(images), start)
        distances.append(1 - F.cosine_similarity(method.eval()(images).double(), start.double()).mean().item())
        method.views, method.objective = lambda *_: [images], lambda _, start=start: sf.Output(torch.tensor(2.0), start)
        output = method._run_objective(sf.Batch(images, torch.arange(8), torch.arange(8)))
        assert output.loss.item() == pytest.approx(2 + weight * distances[-1], abs=1e-4)
    assert distances[1] < distances[0] / 3


@pytest.mark.parametrize(
    "network", [{}, VIT, {"backbone": "timm/test_resnet", "backbone_args": {"zero_init_last": False}}], ids=str
)
def test_adapters_are_merged_wherever_the_encoder_leaves_the_method(network):
    method, images = tiny("byol", **network | {"lr": 0.2}, adaptation=ADAPTERS), photos(4, 16, 16) / 255
    fit(method, LastCheckpoint())
    expected, plain = method.eval()(images), tiny("byol", **network).backbone
    assert all(p.any() for name, p in method.backbone.named_parameters() if name.endswith("adapter_up"))
    export_encoder(method.backbone, "direct")
    for encoder in (load_encoder("last.ckpt"), load_encoder("direct"), load_encoder(sf.export(method, "copied"))):
        assert encoder.state_dict().keys() == plain.state_dict().keys()
        torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=1e-4)
    assert_identical(method(images), expected)  # exporting left the method as it was
    assert_identical(type(method).load_from_checkpoint("last.ckpt").state_dict(), method.state_dict())
    assert torch.load("last.ckpt")["ssl_framework"]["format"] == 3


def test_an_adapted_vit_loads_strictly_in_timm():
    method = tiny("simclr", **VIT, adaptation=ADAPTERS)
    fit(method, LastCheckpoint())
    sf.export("last.ckpt", "out")
    stock = timm.create_model("test_vit", num_classes=0, img_size=16, **VIT["backbone_args"]).eval()
    stock.load_state_dict(load_file("out/model.safetensors"))
    images = photos(4, 16, 16) / 255
    torch.testing.assert_close(stock(method.backbone.normalize(images)), method.eval()(images), atol=1e-5, rtol=1e-4)


def test_a_layer_that_attention_reads_without_calling_gets_no_adapter():
    backbone = build_backbone("torchvision/vit_b_32", 32)
    Adaptation(train_blocks=0, adapter_rank=1).apply(backbone)
    backbone(torch.rand(1, 3, 32, 32)).sum().backward()
    assert all(p.grad is not None for p in backbone.parameters() if p.requires_grad)


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_new_channels_start_from_the_old_response_and_their_first_layer_learns(channels):
    old = build_backbone("small_cnn", 16, mean=[0.4], std=[0.3]).eval()
    grey = photos(3, 16, 16)[:, :1] / 255
    new = change_channels(old, channels).eval()
    torch.testing.assert_close(new(grey.expand(-1, channels, -1, -1)), old(grey.expand(-1, 3, -1, -1)))

    method = sf.SimCLR(init_from=TEACHER, channels=channels, adaptation={"train_blocks": 1})
    assert [name for name, p in method.backbone.net.named_parameters() if p.requires_grad and name < "1"] == [
        "0.0.weight"
    ]
    again = sf.SimCLR(**method._arguments)  # as a checkpoint rebuilds it
    assert again.backbone.frozen_names == method.backbone.frozen_names


def test_a_grey_encoder_that_is_given_colour_trains_its_first_layer():
    export_encoder(build_backbone("small_cnn", 16, channels=1), "grey")
    method = sf.SimCLR(init_from="grey", channels=3, adaptation={"train_blocks": 1})
    assert method.backbone.net[0][0].weight.requires_grad
    assert sf.SimCLR(**method._arguments).backbone.frozen_names == method.backbone.frozen_names


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("torchvision/efficientnet_b0", "MBConv", 16),
        ("torchvision/mobilenet_v3_small", "InvertedResidual", 11),
        ("torchvision/regnet_y_400mf", "ResBottleneckBlock", 16),
        ("timm/convnext_atto", "ConvNeXtBlock", 12),
        ("resnet18", "BasicBlock", 8),
    ],
)
def test_blocks_are_those_of_the_networks_paper(name, kind, count):
    assert [type(block).__name__ for block in build_backbone(name, 32).blocks()].count(kind) == count


def test_a_network_without_blocks_is_told_what_would_work():
    with pytest.raises(InputError, match=r"no blocks .* Set train_blocks to null"):
        sf.SimCLR(backbone="timm/regnetx_002", image_size=32, adaptation={})


def test_an_anchor_drops_nothing_out_and_raises_no_warning(recwarn):
    network = VIT | {"backbone_args": VIT["backbone_args"] | {"proj_drop_rate": 0.5}}
    method, images = (
        tiny("simclr", **network, adaptation={"train_blocks": 1, "anchor_weight": 1}),
        photos(4, 16, 16) / 255,
    )
    fit(method)
    assert_identical(method._anchor(images), method._anchor(images))
    assert not [each for each in recwarn if "eval mode" in str(each.message)]


def adapted(*callbacks, variant="simclr", datamodule=None, ckpt_path=None, **settings):
    adaptation = {"train_blocks": 3, "adapter_rank": 2, "heads_first": 0.2, "anchor_weight": 0.1, "checks": 4}
    method = tiny(variant, adaptation=adaptation, **settings)
    datamodule = datamodule or data(64, 150, batch_size=16)
    options = {"max_epochs": 3, "limit_val_batches": 0, "ckpt_path": ckpt_path}
    return method, fit(method, *callbacks, LastCheckpoint(), datamodule=datamodule, **options)


def wreck_after(step):
    def wreck(trainer, method):
        if trainer.global_step > step:
            method.backbone.net[3][1].weight.data[1:] = 0

    return Hook(on_train_batch_end=wreck)


def whole_only_at(step):
    def mend(trainer, method):
        method.backbone.net[3][1].weight.data[1:] = float(trainer.global_step == step)

    return Hook(on_train_start=mend, on_train_batch_end=mend)


def test_a_run_that_wrecks_the_encoder_keeps_its_start():
    start = state(tiny("simclr").backbone)
    _, fitted = adapted(wreck_after(0))
    assert_identical(load_encoder(".").state_dict(), start)
    assert_identical(load_encoder(sf.export(".", "out")).state_dict(), start)
    verdict = json.loads(Path("verdict.json").read_text())
    assert (verdict["kept_step"], verdict["end"], verdict["outcome"]) == (0, verdict["start"], "unclear")
    assert verdict["last"] < verdict["start"] - 0.1
    assert "keeps that" in str(callback(fitted, VerdictCheck).verdict)


def test_a_run_keeps_its_best_step_and_only_what_can_change():
    states = {}
    note = Hook(on_train_batch_end=lambda trainer, method: states.update({trainer.global_step: state(method.backbone)}))

    method, fitted = adapted(whole_only_at(6), note, lr=0.01)
    verdict = callback(fitted, VerdictCheck).verdict
    assert (verdict.kept_step, verdict.outcome) == (6, "better")
    assert verdict.end > verdict.last + 0.1
    assert_identical(load_encoder(".").state_dict(), merged(states[6]))
    assert not torch.load("last.ckpt")[KEPT].keys() & set(method.backbone.frozen_names)


@pytest.mark.parametrize(("variant", "stop"), [("simclr", 3), ("dino", 9)])
def test_an_adaptation_resumes_exactly(variant, stop):
    whole, unbroken = adapted(variant=variant)
    kept = state(load_encoder("."))
    adapted(stop_at(stop), variant=variant)
    resumed, fitted = adapted(variant=variant, ckpt_path="last.ckpt")
    assert_identical((resumed.state_dict(), load_encoder(".").state_dict()), (whole.state_dict(), kept))
    assert callback(fitted, VerdictCheck).verdict == callback(unbroken, VerdictCheck).verdict


def test_the_check_at_a_stop_counts_only_until_the_run_resumes():
    def run(*callbacks, **options):
        _, fitted = adapted(whole_only_at(2), *callbacks, lr=0.01, **options)
        return callback(fitted, VerdictCheck).verdict, state(load_encoder("."))

    unbroken, kept = run()
    assert (run(stop_at(2))[0].kept_step, unbroken.kept_step % 3) == (2, 0)
    resumed, kept_again = run(ckpt_path="last.ckpt")
    assert resumed == unbroken
    assert_identical(kept_again, kept)


@pytest.mark.parametrize("change", [{"layer_decay": 0.5}, {"adaptation": {"train_blocks": 1}}], ids=str)
def test_resuming_with_other_groups_of_parameters_is_refused(change):
    fit(tiny("simclr", adaptation={}), LastCheckpoint())
    with pytest.raises(InputError, match="fits only its own train_blocks"):
        fit(tiny("simclr", **{"adaptation": {}} | change), ckpt_path="last.ckpt", max_epochs=2)


@pytest.mark.parametrize("is_separate", [False, True])
def test_the_test_images_never_choose_the_encoder(small_folder, photo_folder, is_separate):
    sources = {"source": photo_folder, "labelled": small_folder} if is_separate else {"source": small_folder}
    module = sf.ImageDataModule(**sources, batch_size=16, num_workers=0)
    check = callback(adapted(datamodule=module)[1], VerdictCheck)
    ((train, test),) = check.folds.repeats[0]  # `Choice` looks only at rows that aren't marked `is_test`
    assert_identical(test, check.folds.rows.is_test)
    assert_identical(check.images.labels[train], module.splits.for_classifiers.labels)
    assert (int(test.sum()), module.splits.val_part) == (18, "test")


def test_a_method_in_memory_says_that_it_holds_the_last_encoder(capsys):
    sf.export(adapted()[0], "out")
    assert "holds its last encoder" in capsys.readouterr().err


def unlabelled():
    module = data(64, 50, batch_size=16)
    module.splits = Splits(module.splits.train.without_labels(), module.splits.val.without_labels(), [])
    return module


def test_a_run_that_resumes_without_its_labels_watches_for_drift():
    adapted(stop_at(3), lr=1e-4)
    with pytest.warns(DriftWarning, match="After 9 steps"):
        adapted(wreck_after(7), datamodule=unlabelled(), lr=1e-4, ckpt_path="last.ckpt")


def test_without_labels_the_last_encoder_is_kept_and_damage_is_warned_of(recwarn):
    adapted(datamodule=unlabelled(), lr=1e-4)
    assert not [each for each in recwarn if each.category is DriftWarning]
    with pytest.warns(DriftWarning, match="After 9 steps .* rank has gone from"):
        method, _ = adapted(wreck_after(7), datamodule=unlabelled(), lr=1e-4)
    assert_identical(load_encoder(".").state_dict(), merged(method.backbone.state_dict()))


def test_a_classifier_keeps_the_encoder_that_its_head_was_trained_on():
    method, fitted = adapted(wreck_after(0), variant="finetune")
    assert callback(fitted, KeepBest).choice is None
    assert_identical(load_encoder(".").state_dict(), merged(method.backbone.state_dict()))


@pytest.mark.parametrize(
    ("variant", "changes", "is_told"),
    [("simclr", {}, True), ("simclr", {"adaptation": {}}, False), ("finetune", {}, False), ("distill", {}, False)],
)
def test_from_scratch_settings_on_a_pretrained_encoder_point_to_the_recipe(capsys, variant, changes, is_told):
    fit(tiny(variant, init_from=TEACHER, **changes), max_steps=1, limit_val_batches=0)
    assert ("adapt/folder" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocks": 2}, "Did you mean 'train_blocks'"),
        ({"train_blocks": 5}, "train_blocks is 5, and the backbone has 4"),
        ({"train_blocks": 1.5}, "whole numbers"),
        ({"train_blocks": 0}, "No weight of the backbone would learn"),
        ({"train_blocks": None, "adapter_rank": 4}, "Adapters go on frozen blocks"),
        ({"heads_first": 5}, "heads_first must be a number from 0 to 1"),
        ({"frozen_statistics": "no"}, "true or false"),
        (True, "adaptation is a dict"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        tiny("simclr", adaptation=settings)


def test_frozen_batch_norm_is_batch_norm_in_evaluation_mode():
    norm, x = nn.BatchNorm2d(3), torch.randn(4, 3, 2, 2)
    norm(x + 1)
    assert_identical(FrozenBatchNorm(norm).train()(x), norm.eval()(x))
