"""Exports are loaded by the very lines in their README, in a process that can't import our package."""

import json
import re
import sys
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

from ssl_framework import InputError, export_encoder, load_encoder
from ssl_framework.backbones import build_backbone
from ssl_framework.data import Decoding, Loader, open_source
from ssl_framework.encoders.instructions import plain_constructor
from ssl_framework.evaluation import encode
from ssl_framework.nn import split_batch_norms
from ssl_framework.storage.user_files import save_text
from tests.commands import python
from tests.helpers import assert_identical, photos

STRANGER = """
import json, os, sys, torch
sys.modules["ssl_framework"] = None
for folder, (preprocessing, ways) in json.loads(sys.argv[1]).items():
    os.chdir(folder)
    results = []
    for way in ways:
        names = {}
        exec(preprocessing + way, names)
        image = names["preprocess"](f"../photos/{'deep' if 'grey' in folder else 'photo'}.png")
        results += [torch.as_tensor(names["encode"](image.repeat(count, 1, 1, 1))).detach()[-1] for count in (1, 3)]
    torch.save(results, "features.pt")
    os.chdir("..")
"""


def trained(name, size, **args):
    """With statistics and weights that no fresh network has."""
    backbone = build_backbone(name, size, **args)
    with torch.no_grad():
        for parameter in backbone.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
        backbone(torch.rand(4, backbone.channels, size, size))
    return backbone.eval()


@pytest.mark.slow
@pytest.mark.needs("onnx", "onnxscript", "onnxruntime")
def test_each_kind_loads_without_our_package_and_gives_our_features():
    Path("photos").mkdir()
    pixels = photos(1, 171, 240)[0].permute(1, 2, 0).numpy()
    Image.fromarray(pixels[..., [0, 1, 2, 0]]).save("photos/photo.png")  # partly transparent
    Image.fromarray(pixels[..., 0].astype("u2") * 257).save("photos/deep.png")
    encoders = {
        "resnet": (trained("resnet18", 112), {}, 1),
        "grey-cifar": (trained("resnet18_cifar", 16, channels=1, mean=[0.3], std=[0.2], stem_padding=2), {}, 1),
        "torchvision": (trained("torchvision/mobilenet_v3_small", 32), {}, 1),
        "timm": (trained("timm/test_vit", 32), {"onnx": True}, 2),
        "ours": (trained("small_cnn", 32, widths=[4, 8]), {"onnx": True}, 2),
        "pair": (trained("cmc/small_cnn", 32, widths=[4, 8]), {}, 1),
        "patches": (trained("cpc/resnet18", 32, patch_size=16, stride=16), {}, 1),
    }
    split_batch_norms(encoders["resnet"][0], 2)  # as MoCo leaves it
    code = {}
    for name, (encoder, options, ways) in encoders.items():
        export_encoder(encoder, name, **options)
        *blocks, preprocessing = re.findall(r"```python\n(.*?)```", Path(name, "README.md").read_text(), re.DOTALL)
        code[name] = preprocessing, blocks
        assert len(blocks) == ways
    result = python("-c", STRANGER, json.dumps(code))
    assert result.returncode == 0, result.stderr
    for name, (encoder, _, ways) in encoders.items():
        split = open_source("photos", decoding=Decoding(encoder.channels)).train
        expected = encode(encoder, Loader(split, 1, encoder.image_size)).values[0 if "grey" in name else 1]
        torch.testing.assert_close(torch.load(f"{name}/features.pt"), [expected] * 2 * ways, atol=1e-4, rtol=1e-4)


def test_a_resnet_also_loads_in_timm_and_back_in_ours():
    encoder, images = trained("resnet18", 32), photos(2) / 255
    export_encoder(encoder, "out")
    theirs = timm.create_model("resnet18", num_classes=0).eval()
    theirs.load_state_dict(load_file("out/model.safetensors"))
    torch.testing.assert_close(theirs((images - encoder.mean) / encoder.std), encoder(images))
    for source in ("out", "out/model.safetensors"):
        assert_identical((load_encoder(source)(images), load_encoder(source).image_size), (encoder(images), 32))


@pytest.mark.parametrize("name", ["cmc/resnet18", "cpc/timm/test_resnet"])
def test_a_wrapped_library_network_is_not_passed_off_as_the_librarys(name):
    encoder, images = trained(name, 32), photos(2) / 255
    export_encoder(encoder, "out", program=False)
    assert plain_constructor(encoder) is None
    assert_identical(load_encoder("out")(images), encoder(images))


def test_a_transformer_loads_at_another_size():
    export_encoder(trained("timm/test_vit", 32), "out")
    assert load_encoder("out", image_size=64).net.pos_embed.shape[1] == 17


def test_it_replaces_an_earlier_export_and_nothing_else():
    encoder = trained("timm/test_resnet", 32)
    export_encoder(encoder, "out")
    save_text(Path("out/model.onnx"), "of an earlier encoder")
    assert sorted(export_encoder(encoder, "out")) == sorted(Path("out").iterdir())
    assert not Path("out/model.onnx").exists()
    Path("README.md").write_text("mine")
    with pytest.raises(InputError, match="isn't from an export"):
        export_encoder(encoder, ".")
    assert Path("README.md").read_text() == "mine"


def test_a_newer_format_and_a_missing_extra(monkeypatch):
    encoder = trained("timm/test_resnet", 32)
    config, *_ = export_encoder(encoder, "out")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"ssl_framework_export": 3}))
    with pytest.raises(InputError, match=r"format 3.*Upgrade"):
        load_encoder("out")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(InputError, match="pip install onnx onnxscript"):
        export_encoder(encoder, "out", onnx=True)
