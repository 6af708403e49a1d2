"""Checkpoints laid out as other projects save them, around networks from plain torchvision and timm."""

from argparse import Namespace
from collections import defaultdict, deque
from functools import cache, reduce
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from skimage.color import rgb2ydbdr
from torch import nn
from torch.nn import functional as F
from torchvision import models

from ssl_framework import InputError, SimCLR, export_encoder, load_encoder
from ssl_framework.backbones import build_backbone
from tests.helpers import assert_identical, photos

IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
HEAD = {"weight": torch.ones(10, 4)}


class AttrDict(dict):
    pass


@cache
def resnet(stem_padding=None):
    net = models.resnet18()
    net.fc = nn.Identity()
    if stem_padding:
        net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=stem_padding, bias=False), nn.Identity()
    net(torch.rand(2, 3, 32, 32))
    return net.eval()


def under(prefix, state):
    return {prefix + key: value for key, value in (state if isinstance(state, dict) else state.state_dict()).items()}


def decoy(prefix):
    return under(prefix, {"conv1.weight": torch.zeros(64, 3, 7, 7)})


def assert_gives(net, source="theirs.pth", statistics=IMAGENET, size=32, **options):
    images, (mean, std) = photos(2, size, size) / 255, torch.tensor(statistics)[..., None, None]
    with torch.no_grad():
        torch.testing.assert_close(load_encoder(source, **options)(images), net((images - mean) / std))


def test_pycontrasts_cmc():
    def half_width_resnet(channels):
        net = models.resnet50()
        net.conv1, net.inplanes, net.fc = nn.Conv2d(channels, 64, 7, 2, 3, bias=False), 64, nn.Identity()
        for stage, blocks in enumerate((3, 4, 6, 3)):
            layer = net._make_layer(models.resnet.Bottleneck, 32 * 2**stage, blocks, stride=2 if stage else 1)
            setattr(net, f"layer{stage + 1}", layer)
        return net.eval()

    first, second = half_width_resnet(1), half_width_resnet(2)
    state = under("module.encoder1.", first) | under("module.encoder2.", second) | under("module.head1.0.", HEAD)
    torch.save({"model": state, "contrast": {}}, "theirs.pth")
    images = photos(2) / 255
    ydbdr = (rgb2ydbdr(images.movedim(1, 3).numpy()) - [0.457, -0.082, -0.052]) / [0.5, 1.331, 1.333]
    y, dbdr = torch.tensor(ydbdr).float().movedim(3, 1).split([1, 2], dim=1)
    torch.testing.assert_close(load_encoder("theirs.pth")(images), torch.cat([first(y), second(dbdr)], dim=1))


LAYOUTS = {
    "moco": lambda n: {
        "arch": "resnet18",
        "state_dict": decoy("module.encoder_k.")
        | under("module.encoder_q.", n)
        | under("module.encoder_q.fc.0.", HEAD),
    },
    "moco v3": lambda n: {
        "state_dict": decoy("module.momentum_encoder.")
        | under("module.base_encoder.", n)
        | under("module.base_encoder.fc.0.", HEAD)
    },
    "pycontrast": lambda n: {
        "model_ema": decoy("module.encoder."),
        "model": under("module.encoder.", n) | under("module.head.0.", HEAD),
    },
    "vissl": lambda n: {
        "classy_state_dict": {"base_model": {"model": {"trunk": under("_feature_blocks.", n), "heads": HEAD}}},
        "config": AttrDict(a=1),
    },
    "vissl converted": lambda n: {"model_state_dict": under("_feature_blocks.", n)},
    "vissl bare": lambda n: under("_feature_blocks.", n),
    "solo-learn": lambda n: {
        "state_dict": decoy("momentum_backbone.") | under("backbone.", n) | under("classifier.", HEAD)
    },
    "old solo-learn": lambda n: {
        "state_dict": decoy("momentum_encoder.") | under("encoder.", n),
        "loops": defaultdict(dict, a={}),
    },
    "lightly benchmark": lambda n: {
        "state_dict": decoy("student_backbone.") | under("backbone.", n) | under("projection_head.", HEAD)
    },
    "lightly example": lambda n: {
        "state_dict": decoy("backbone_momentum.") | under("backbone.", nn.Sequential(*list(n.children())[:-1]))
    },
    "dino": lambda n: {
        "student": decoy("module.backbone."),
        "teacher": under("backbone.", n) | under("head.", HEAD),
        "args": Namespace(out=Path("x"), lr=np.float64(1)),
    },
    "any Lightning module": lambda n: {"state_dict": under("model.", n), "losses": deque([1.0, 2.0])},
    "dino student": lambda n: {"student": under("module.backbone.", n)},
    "bare, without counters": lambda n: (
        {k: v for k, v in n.state_dict().items() if "num_batches" not in k} | under("fc.", HEAD)
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout):
    torch.save(LAYOUTS[layout](resnet()), "theirs.pth", _use_new_zipfile_serialization=layout not in ("moco", "dino"))
    assert_gives(resnet())


def test_solo_learns_cifar_stem_and_statistics_are_not_lightlys():
    torch.save(LAYOUTS["solo-learn"](resnet(2)), "theirs.pth")
    assert_gives(resnet(2), statistics=([0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]))
    for layout in ("lightly benchmark", "lightly example", "dino", "pycontrast"):
        torch.save(LAYOUTS[layout](resnet(1)), "theirs.pth")
        assert_gives(resnet(1))


def test_a_small_stem_of_an_unknown_project_is_asked_about():
    state = under("backbone.", resnet(2)) | under("classifier.", {"weight": torch.ones(7, 4)})
    for content in ({"state_dict": state}, {"state_dict": under("model.", resnet(2))}, resnet(2).state_dict()):
        torch.save(content, "theirs.pth")
        with pytest.raises(InputError, match="Set stem_padding"):
            SimCLR(init_from="theirs.pth", backbone="resnet18_cifar")
        assert_gives(resnet(2), stem_padding=2)
    groups = [{"name": name} for name in ("backbone", "classifier", "projector")]  # solo-learn names them
    torch.save({"state_dict": state, "optimizer_states": [{"param_groups": groups}]}, "theirs.pth")
    assert_gives(resnet(2))


@pytest.mark.parametrize(("layout", "patch", "heads"), [("dino", 8, 6), ("moco v3", 16, 12)])
def test_small_transformers_have_their_projects_heads(layout, patch, heads):
    net = timm.models.VisionTransformer(32, patch, num_classes=0, embed_dim=384, num_heads=heads).eval()
    torch.save(LAYOUTS[layout](net), "theirs.pth")
    assert_gives(net)


def test_a_bottleneck_resnet_from_safetensors():
    net = models.resnet50().eval()
    save_file(net.state_dict(), "model.safetensors")
    net.fc = nn.Identity()
    assert_gives(net.to(memory_format=torch.channels_last), "model.safetensors")  # as ours is, to round alike


def test_any_other_network_by_name():
    net = timm.create_model("test_efficientnet").eval()
    torch.save(LAYOUTS["solo-learn"](net), "theirs.pth")
    net.reset_classifier(0)
    with pytest.raises(InputError, match="`backbone='timm/NAME'`"):
        load_encoder("theirs.pth")
    assert_gives(net, backbone="timm/test_efficientnet")
    assert_identical(
        SimCLR(init_from="theirs.pth", backbone="timm/test_efficientnet").backbone.net.state_dict(), net.state_dict()
    )


def test_a_name_settles_what_only_resembles_a_resnet():
    net = timm.create_model("seresnet18", num_classes=0, in_chans=1)
    torch.save(net.state_dict(), "theirs.pth")
    assert_identical(
        SimCLR(init_from="theirs.pth", backbone="timm/seresnet18").backbone.net.state_dict(), net.state_dict()
    )


def amdim(side, batch_norm):
    """The authors' keys, with a forward pass written from the paper's table: width 2, dim 20, depth 2."""
    state, steps, top = {}, [], 8 if side == 32 else 16

    def new(key, *shape):
        return state.setdefault(f"encoder.module.layer_list.{key}", 0.2 * torch.randn(shape))

    def norm(key, width, used):
        mean, variance, *affine = (
            new(f"{key}.bn.{name}", width).abs_() for name in ("running_mean", "running_var", "weight", "bias")
        )
        return lambda x: F.batch_norm(x, mean, variance, *affine) if used else x

    def stem(key, inputs, kernel, stride, pad):
        weight, bias = new(f"{key}.conv.weight", 2, inputs, kernel, kernel), new(f"{key}.conv.bias", 2)
        norm(f"{key}.bn", 2, used=False)
        return lambda x: F.conv2d(F.pad(x, [pad] * 4, "reflect"), weight, bias, stride).relu()

    def unit(key, inputs, outputs, kernel, stride):
        first, last = (
            new(f"{key}.conv1.weight", outputs, inputs, kernel, kernel),
            new(f"{key}.conv2.weight", outputs, outputs, 1, 1),
        )
        middle, growth = norm(f"{key}.bn1", outputs, batch_norm), (0, 0, 0, 0, 0, outputs - inputs)
        return lambda x: (
            F.conv2d(middle(F.conv2d(x, first, stride=stride)).relu(), last)
            + F.pad(F.avg_pool2d(x, kernel, stride), growth)
        )

    def block(key, inputs, outputs, kernel, stride):
        a, b = (
            unit(f"{key}.layer_list.0", inputs, outputs, kernel, stride),
            unit(f"{key}.layer_list.1", outputs, outputs, 1, 1),
        )
        return lambda x: b(a(x))

    start = (
        [(stem, 3, 3, 1, 0), (unit, 2, 2, 1, 1)]
        if side == 32
        else [(stem, 3, 5, 2, 2), (stem, 2, 3, 1, 0), (block, 2, 4, 4, 2)]
    )
    middle = [(block, top // 4, top // 2, 4, 2), (block, top // 2, top, 2, 2), (norm, top, batch_norm)]
    for key, (make, *sizes) in enumerate(
        [*start, *middle, *[(block, top, top, 3, 1)] * 2, (unit, top, 20, 3, 1), (norm, 20, True)]
    ):
        steps.append(make(key, *sizes))
    return state, lambda x: reduce(lambda x, step: step(x), steps, x).flatten(1)


@pytest.mark.parametrize(
    ("side", "batch_norm", "statistics"),
    [(32, 1, (np.array([[125.3, 123.0, 113.9], [63.0, 62.1, 66.7]]) / 255).tolist()), (128, 0, IMAGENET)],
)
def test_amdim(side, batch_norm, statistics):
    state, forward = amdim(side, batch_norm)
    sizes = {"ndf": 2, "n_rkhs": 20, "n_depth": 2, "encoder_size": side, "use_bn": batch_norm, "tclip": 20.0}
    torch.save({"model": state | under("encoder.module.rkhs_block_5.conv1.", HEAD), "hyperparams": sizes}, "theirs.pth")
    assert_gives(forward, statistics=statistics, size=side)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            lambda n: {k: v for k, v in n.state_dict().items() if k != "layer2.1.bn1.running_var"},
            r"layer2\.1\.bn1\.running_var, which is absent",
        ),
        (lambda n: {k: v for k, v in n.state_dict().items() if not k.startswith("layer4")}, "absent in the checkpoint"),
        (lambda n: n.state_dict() | {"layer1.0.se.weight": torch.ones(1)}, "absent in the model"),
        (lambda n: {"model": decoy("module.encoder1.")}, "CMC"),
        (lambda n: {"epoch": 3}, "save its features"),
        (lambda n: nn.ReLU(), r"Save its state_dict\(\)"),
    ],
)
def test_what_does_not_fit_is_an_error(content, message):
    torch.save(content(resnet()), "theirs.pth")
    with pytest.raises(InputError, match=message):
        load_encoder("theirs.pth")


def test_a_small_vits_heads_come_from_its_project_or_from_the_user():
    net = timm.models.VisionTransformer(32, 16, num_classes=0, embed_dim=384, num_heads=12).eval()
    torch.save(LAYOUTS["solo-learn"](net), "learnt.pth")
    assert_gives(net, "learnt.pth", num_heads=12)
    with pytest.raises(InputError, match="how many attention heads"):
        load_encoder("learnt.pth")
    with pytest.raises(InputError, match="how many attention heads"):  # a recipe's backbone is no answer
        SimCLR(init_from="learnt.pth", backbone="timm/vit_small_patch16_224")
    assert load_encoder("learnt.pth", backbone="timm/vit_small_patch16_224").net.blocks[0].attn.num_heads == 6
    angles = torch.cartesian_prod(torch.arange(2.0), torch.arange(2.0))[..., None] / 1e4 ** (torch.arange(96) / 96)
    net.pos_embed.data = F.pad(torch.cat([angles.sin(), angles.cos()], 2).flatten(1), (0, 0, 1, 0))[None]
    torch.save(LAYOUTS["solo-learn"](net), "theirs.pth")
    assert_gives(net)
    torch.save(net.state_dict(), "bare.pth")
    with pytest.raises(InputError, match="how many attention heads"):
        load_encoder("bare.pth")
    torch.save({"state_dict": under("backbone.vit.", net)}, "lightly.pth")
    assert load_encoder("lightly.pth").net.blocks[0].attn.num_heads == 6


def test_heads_and_tokens_are_dropped_from_the_only_state_dict_with_a_note(capsys):
    state = resnet().state_dict() | under("projection_head.", HEAD) | {"mask_token": torch.ones(4)}
    torch.save(
        {"epoch": 3, "weights": {"net": state}, "optimizer": {"state": {0: {"step": torch.ones(1)}}}}, "theirs.pth"
    )
    assert_gives(resnet())
    notes = capsys.readouterr().err
    assert "Reading 'weights.net' of" in notes
    assert "Leaving out mask_token, projection_head" in notes
    torch.save({"online": state, "ema": state}, "theirs.pth")
    with pytest.raises(InputError, match="2 state dicts: online, ema"):
        load_encoder("theirs.pth")


def test_a_tagged_name_brings_its_statistics_and_framing():
    name = "test_vit.r160_in1k"
    net, config = timm.create_model(name, num_classes=0).eval(), timm.get_pretrained_cfg(name)
    torch.save(net.state_dict(), "theirs.pth")
    assert_gives(net, statistics=(config.mean, config.std), size=160, backbone=f"timm/{name}")
    assert load_encoder("theirs.pth", backbone=f"timm/{name}").framing.crop_share == config.crop_pct != 0.875


def test_pretrained_googlenet_is_the_same_after_an_export(monkeypatch):
    published = models.googlenet(init_weights=False).state_dict()
    monkeypatch.setattr(models.GoogLeNet_Weights, "get_state_dict", lambda *_, **__: published)
    encoder, images = build_backbone("torchvision/googlenet", 64, weights="DEFAULT").eval(), photos(2, 64, 64) / 255
    export_encoder(encoder, "export")
    assert encoder.net.transform_input
    assert_identical(load_encoder("export")(images), encoder(images))
