"""transformers' networks: tensors that its versions name differently, and training with DDP."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import distributed

import ssl_framework as sf
from ssl_framework.backbones import build_backbone
from ssl_framework.backbones.renaming import renamed_like
from tests.helpers import assert_identical, photos
from tests.hub_models import VIT, tiny_model

RENAMED = [
    ("beit", {"use_relative_position_bias": True}),
    ("beit", {"use_shared_relative_position_bias": True}),
    ("deit", {}),
    ("dinov2", {"hidden_act": "silu", "use_swiglu_ffn": True}),
    ("dinov3_vit", {}),
    ("dinov3_convnext", {}),
    ("ijepa", {}),
    ("segformer", {"image_size": 32}),
    ("swin", {}),
    ("yolos", {"image_size": [32, 32], "num_detection_tokens": 2}),
]


@pytest.mark.parametrize(("kind", "settings"), RENAMED)
def test_the_names_of_transformers_4_and_the_present_ones_convert_both_ways(kind, settings):
    model, images = tiny_model(kind, **settings), photos(2) / 255
    model.save_pretrained("model")  # which writes the names that the first version had
    early, present = load_file("model/model.safetensors"), model.state_dict()
    assert_identical(dict(sorted(renamed_like(present, "", early).items())), dict(sorted(early.items())))
    sf.export_encoder(encoder := sf.load_encoder("model"), "export", program=False)
    save_file({f"model.{key}": value for key, value in early.items()}, "export/model.safetensors")
    assert_identical(sf.load_encoder("export")(images), encoder(images))


@pytest.mark.parametrize("prefix", ["model.vision_model.", "model."])
def test_clips_tower_opens_with_and_without_its_prefix(prefix):
    tiny_model("clip").save_pretrained("model")
    sf.export_encoder(encoder := sf.load_encoder("model"), "export", program=False)
    tower = {key: value for key, value in load_file("model/model.safetensors").items() if "vision_model." in key}
    save_file({key.replace("vision_model.", prefix): value for key, value in tower.items()}, "export/model.safetensors")
    assert_identical(sf.load_encoder("export")(photos(2) / 255), encoder(photos(2) / 255))


def test_the_best_encoder_of_an_adaptation_gets_the_present_names():
    method = sf.SimCLR(backbone="transformers/deit", image_size=32, backbone_args={"config": VIT})
    method.backbone.net.model.save_pretrained("model")
    early = {f"net.model.{key}": value for key, value in load_file("model/model.safetensors").items()}
    keeper, checkpoint = sf.callbacks.KeepBest(), {}
    keeper.on_load_checkpoint(None, method, {"ssl_framework_kept": early})
    keeper.on_save_checkpoint(None, method, checkpoint)
    assert checkpoint["ssl_framework_kept"].keys() == method.encoder.state_dict().keys() - {"mean", "std"}


@pytest.mark.parametrize(("kind", "settings"), [("dinov3_vit", {}), ("beit", {"use_mask_token": True})])
def test_an_unused_mask_token_does_not_stop_ddp(kind, settings):
    tiny_model(kind)  # skips a version that lacks it
    backbone = build_backbone(f"transformers/{kind}", 32, config=VIT | settings)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(backbone)
        for _ in range(2):  # it is the second step that fails
            parallel(photos(2) / 255).sum().backward()
    finally:
        distributed.destroy_process_group()
    assert not backbone.net.model.embeddings.mask_token.grad.any()
