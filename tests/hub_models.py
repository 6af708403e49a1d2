"""Tiny models of transformers, with random weights."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
VIT |= {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "num_attention_heads": [1, 1, 2, 2]}
SIZES = {
    "swin": {"embed_dim": 8, "depths": [1, 2], "num_heads": [1, 2], "image_size": 32, "window_size": 4},
    "mobilevit": {"hidden_sizes": [16] * 3, "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32], "num_attention_heads": 2},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "cvt": {"embed_dim": [8, 8, 16], "num_heads": [1, 1, 2], "depth": [1, 2, 3]},
    "clip": {"vision_config": VIT, "text_config": VIT | {"vocab_size": 9}},
    "siglip2": {"vision_config": VIT | {"num_patches": 9}, "text_config": VIT | {"vocab_size": 9}},
    "segformer": STAGES,
    "convnext": STAGES,
    "dinov3_convnext": STAGES,
}


def tiny_model(kind, auto="AutoModel", **settings):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    config = transformers.AutoConfig.for_model(kind, **SIZES.get(kind, VIT) | settings)
    return with_visible_weights(getattr(transformers, auto).from_config(config))


def with_visible_weights(model):
    """Weights that are large enough for the features to depend on the image, with no scale of 1 and no bias of 0."""
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=max(1, weight[0].numel()) ** -0.5)
        else:
            weight.data = (weight.data != 0) + 0.1 * torch.randn_like(weight)
    return model.eval()


def assert_near(found, expected, share=1e-4):
    found, expected = torch.as_tensor(found).detach(), expected.detach().flatten(1)
    assert found.shape == expected.shape
    assert (found - expected).norm() < share * expected.norm()
