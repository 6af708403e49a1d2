"""Exports become the backbones of other libraries' models, by the very code that the manual prints."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, interpolate
from torch.testing import assert_close

from ssl_framework import export_encoder
from ssl_framework.backbones import build_backbone

pytestmark = pytest.mark.needs("segmentation_models_pytorch")

PAGE = (Path(__file__).parents[2] / "docs/how-to/detectors.md").read_text(encoding="utf-8")
FIRST, *BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
CALLS = dict(re.findall(r"^\| (.+?) \|.+\| `(.+)` \|$", PAGE, re.MULTILINE))

COLOUR = {"mean": [0.3, 0.5, 0.6], "std": [0.4, 0.2, 0.3]}
GREY = {"channels": 1, "mean": [0.3], "std": [0.2]}
NARROW = {"depth": 1, "embed_dim": 32, "num_heads": 2}
NETWORKS = {
    "torchvision": ("torchvision/resnet18", 64, COLOUR | {"zero_init_residual": True}),
    "timm": ("timm/resnet26", 64, GREY | {"base_width": 8}),  # with bottlenecks
    "built-in": ("resnet18", 64, GREY),
    "dinov2": ("timm/vit_small_patch14_reg4_dinov2", 28, COLOUR | NARROW | {"resampling": "plain"}),
    "vit": ("timm/vit_small_patch16_224", [32, 48], COLOUR | NARROW | {"norm_eps": 1e-12}),
    "averaged": ("timm/vit_small_patch16_224", 32, NARROW | {"patch_size": 8, "global_pool": "avg"}),
    "stock-vit": ("timm/test_vit", 32, {}),
    "convnext": ("timm/test_convnext", 64, COLOUR),
    "efficientnet": ("timm/test_efficientnet", 64, COLOUR | {"bn_eps": 1e-3}),
    "pair": ("cmc/small_cnn", 16, {"widths": [4, 8]}),
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Gives an encoder with weights and statistics that no fresh network has, and its export."""

    @cache
    def make(network):
        name, size, args = NETWORKS[network]
        encoder, folder = build_backbone(name, size, **args), tmp_path_factory.mktemp(network)
        with torch.no_grad():
            for parameter in encoder.parameters():
                parameter.add_(0.1 * torch.rand_like(parameter) * (parameter.ndim == 1))
            encoder(torch.rand(4, encoder.channels, *encoder.shape))
        export_encoder(encoder.eval(), folder, program=False)
        return encoder, folder

    return make


def printed(model, folder):
    """Runs the table's call for a model, with only the first block and the block that defines its function."""
    call, names = CALLS[model], {}
    (block,) = (block for block in BLOCKS if f"def {call.partition('(')[0]}(" in block)
    exec(FIRST + block, names)
    return eval(call.replace('"encoder"', repr(str(folder))), names)


def images_for(encoder):
    return torch.rand(2, encoder.channels, 64, 96)


def assert_arrived(body, encoder, unused=()):
    def flat(pairs):
        return {key.replace(".", "_"): value for key, value in pairs if not key.startswith(unused)}

    def weights(net):  # a frozen batch norm doesn't count batches
        return flat(pair for pair in net.state_dict().items() if not pair[0].endswith("num_batches_tracked"))

    def epsilons(net):
        return flat((name, layer.eps) for name, layer in net.named_modules() if hasattr(layer, "eps"))

    assert_close(weights(body), weights(encoder.net), rtol=0, atol=0)
    assert epsilons(body) == epsilons(encoder.net) != {}


@torch.no_grad()
def passing_through(layer, model, images):
    """What `layer` takes and gives when the whole model runs, and the model's output."""
    seen = []
    with layer.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output])):
        output = model.eval()(images)
    return *seen, output


def assert_trains(body, loss):
    first = next(body.parameters())
    before = first.detach().clone()
    loss.backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in body.parameters())
    torch.optim.SGD(body.parameters(), lr=0.1).step()
    assert not torch.equal(first, before)


def small_detector(model, folder):
    detector = printed(model, folder)
    detector.transform.min_size = (64,)
    detector.rpn._post_nms_top_n = {"training": 4, "testing": 2}
    return detector


def detection_loss(detector, images):
    masks = torch.zeros(1, *images.shape[2:], dtype=torch.uint8)
    masks[:, 8:40, 16:56] = 1
    target = {"boxes": torch.tensor([[16.0, 8, 56, 40]]), "labels": torch.tensor([2]), "masks": masks}
    losses = detector.train()(images[:1], [target])
    assert ("loss_mask" in losses) == detector.roi_heads.has_mask()
    return sum(losses.values())


def segmentation_loss(logits):
    assert logits.shape == (2, 3, 64, 96)
    return cross_entropy(logits, torch.randint(3, (2, 64, 96)))


def test_the_page_needs_nothing_of_ours():
    assert list(CALLS) == ["Faster R-CNN", "Mask R-CNN", "DeepLabV3", "FCN", "smp's Unet"]
    assert not re.search(r"ssl_framework|\bsf\b", FIRST + "".join(BLOCKS))


@pytest.mark.parametrize(("model", "network"), [("Faster R-CNN", "torchvision"), ("Mask R-CNN", "timm")])
def test_a_resnet_in_a_detector(model, network, export):
    encoder, folder = export(network)
    detector, images = small_detector(model, folder), images_for(encoder)
    body = detector.backbone.body
    assert_arrived(body, encoder)
    _, maps, _ = passing_through(body, detector, images)
    assert_close(list(maps.values()), encoder.forward_maps(images)[1][-4:], atol=1e-4, rtol=1e-4)
    assert_trains(body, detection_loss(detector, images))
    assert torch.equal(body.bn1.running_var, encoder.net.bn1.running_var)


@pytest.mark.parametrize(
    ("model", "network"), [("Faster R-CNN", "dinov2"), ("Mask R-CNN", "vit"), ("Faster R-CNN", "averaged")]
)
def test_a_vit_in_a_detector(model, network, export):
    encoder, folder = export(network)
    detector, images = small_detector(model, folder), images_for(encoder)
    backbone = detector.backbone
    assert_arrived(backbone.body, encoder, unused=("fc_norm",))
    patches, _, _ = passing_through(backbone.levels[0], detector, images)
    resized = interpolate(images, (4 * encoder.patch_size, 6 * encoder.patch_size), mode="bilinear")
    assert_close(patches.flatten(2).mT, encoder.forward_tokens(resized).patches, atol=1e-4, rtol=1e-4)
    widths = [level.shape[3] for level in backbone(images).values()]
    assert detector.roi_heads.box_roi_pool.scales == [width / 96 for width in widths[:4]]
    assert_trains(backbone.body, detection_loss(detector, images))


@pytest.mark.parametrize(("model", "network"), [("DeepLabV3", "built-in"), ("FCN", "timm")])
def test_a_resnet_in_a_segmenter(model, network, export):
    encoder, folder = export(network)
    segmenter, images = printed(model, folder), images_for(encoder)
    body = segmenter[1].backbone
    assert_arrived(body, encoder)
    _, maps, _ = passing_through(body, segmenter, images)
    # Dilation adds cells between the encoder's own.
    assert_close(maps["out"][..., ::4, ::4], encoder.forward_maps(images)[1][-1], atol=1e-4, rtol=1e-4)
    assert_trains(body, segmentation_loss(segmenter.train()(images)["out"]))


@pytest.mark.parametrize(
    ("network", "unused"),
    [("torchvision", ()), ("timm", ()), ("convnext", ("head.",)), ("efficientnet", ("conv_head", "bn2"))],
)
def test_an_encoder_in_a_unet(network, unused, export):
    encoder, folder = export(network)
    unet, images = printed("smp's Unet", folder), images_for(encoder)
    body = unet[1].encoder.model
    assert_arrived(body, encoder, unused)
    _, maps, _ = passing_through(body, unet, images)
    assert_close(maps[-4:], encoder.forward_maps(images)[1][-4:], atol=1e-4, rtol=1e-4)
    assert_trains(body, segmentation_loss(unet.train()(images)))


@pytest.mark.parametrize(("model", "network"), [("Faster R-CNN", "pair"), ("smp's Unet", "stock-vit")])
def test_a_network_that_does_not_fit_is_refused(model, network, export):
    _, folder = export(network)
    with pytest.raises((RuntimeError, ValueError), match=r"small_cnn|downsampling pattern"):
        printed(model, folder)


@pytest.mark.parametrize("model", ["FCN", "smp's Unet"])
def test_a_missing_weight_is_an_error(model, export):
    _, folder = export("timm")
    weights = load_file(folder / "model.safetensors")
    del weights["layer4.1.bn3.running_var"]
    save_file(weights, "model.safetensors")
    Path("config.json").write_bytes((folder / "config.json").read_bytes())
    with pytest.raises((RuntimeError, KeyError), match=r"layer4.1.bn3.running_var"):
        printed(model, ".")
