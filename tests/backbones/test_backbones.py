import pytest
import timm
import torch
import torchvision
from skimage import color
from torch import nn

from ssl_framework import InputError, register_backbone
from ssl_framework.backbones import backbone_names, build_backbone
from ssl_framework.backbones.scaled_resnet import SelectiveKernel, scaled_resnet
from tests.helpers import photos

BUILT_IN = backbone_names()
# RegNets can't be built on the meta device, so the smallest two stand for their family.
TORCHVISION = torchvision.models.list_models(torchvision.models, exclude=["regnet*gf", "regnet*800mf"])
LIBRARY_MODELS = {
    "timm/resnet10t": 512,
    "timm/mobilenetv3_small_050": 1024,  # its num_features is 288
    "timm/convnext_atto": 320,
    "timm/test_vit": 64,
    "torchvision/mobilenet_v3_small": 1024,
    "torchvision/shufflenet_v2_x0_5": 1024,
    "torchvision/squeezenet1_1": 512,
}


def millions(module):
    return sum(parameter.numel() for parameter in module.parameters()) / 1e6


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_gives_features_and_maps(name):
    with torch.device("meta"):
        backbone = build_backbone(name)
        features, maps = backbone.forward_maps(torch.rand(3, 3, backbone.image_size, backbone.image_size))
    sides = [m.shape[2] for m in maps]
    assert features.shape == (3, backbone.dim)
    assert len(sides) >= 2
    assert sides == sorted(set(sides), reverse=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", TORCHVISION)
def test_every_torchvision_classifier_loses_its_last_layer(name):
    with torch.device("cpu" if name.startswith("regnet") else "meta"):
        backbone = build_backbone(f"torchvision/{name}")
    assert backbone.dim != 1000


@pytest.mark.parametrize(("name", "dim"), LIBRARY_MODELS.items())
def test_dim_is_the_real_width_and_maps_come_from_the_same_pass(name, dim):
    backbone, images = build_backbone(name, 64).eval(), photos(2, 64, 64) / 255
    features, maps = backbone.forward_maps(images)
    assert backbone(images).shape == (2, backbone.dim) == (2, dim)
    torch.testing.assert_close(features, backbone(images))
    assert [m.shape[1] for m in maps] == backbone.map_widths()
    assert len(maps) >= 2


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("resnet50", 23.51),
        ("resnet18_cifar", 11.17),
        ("wide_resnet28_10", 36.47),
        ("small_cnn", 0.39),
        ("myrtle5", 1.55),
    ],
)
def test_parameter_counts(name, count):
    with torch.device("meta"):
        assert millions(build_backbone(name)) == pytest.approx(count, abs=0.005)


@pytest.mark.parametrize(
    ("depth", "counts"), [(50, [24, 35, 94, 140]), (101, [43, 65, 170, 257]), (152, [58, 89, 233, 354, 795])]
)
def test_simclrv2s_published_parameter_counts(depth, counts):
    for count, (width, selective) in zip(
        counts, [(1, False), (1, True), (2, False), (2, True), (3, True)], strict=False
    ):
        with torch.device("meta"):
            variables = scaled_resnet(depth, width, selective).state_dict().values()  # TensorFlow counts running means
        assert round(sum(variable.numel() for variable in variables) / 1e6) == count


def test_a_scaled_resnet_of_width_1_is_torchvisions():
    theirs, ours = build_backbone("resnet50", 64).eval(), build_backbone("scaled_resnet50", 64).eval()
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(photos(2, 64, 64) / 255), theirs(photos(2, 64, 64) / 255))


def test_selective_kernels_mix_their_two_streams():
    layer, x = SelectiveKernel(4, stride=2).eval(), torch.randn(3, 4, 7, 7)
    a, b = layer.streams(x).chunk(2, dim=1)
    for_a, for_b = layer.select(layer.squeeze((a + b).mean((2, 3), keepdim=True))).chunk(2, dim=1)
    torch.testing.assert_close(layer(x), b.lerp(a, (for_a - for_b).sigmoid()))


@pytest.mark.parametrize(
    ("space", "centre", "scale"),
    [("lab", [50, 6.03, -6.69], [50, 92.2, 101.2]), ("ydbdr", [0.457, -0.082, -0.052], [0.5, 1.331, 1.333])],
)
def test_cmcs_colour_spaces_are_scikit_images(space, centre, scale):
    images = photos(8) / 255
    expected = (getattr(color, f"rgb2{space}")(images.movedim(1, 3).double().numpy()) - centre) / scale
    converted = build_backbone("cmc/small_cnn", color_space=space).net.convert(images).movedim(1, 3)
    torch.testing.assert_close(converted, torch.tensor(expected).float(), atol=1e-3, rtol=0)


def test_the_small_stem_keeps_the_resolution():
    assert [m.shape[1:] for m in build_backbone("resnet18_cifar").forward_maps(photos(2) / 255)[1]] == [
        (64, 32, 32),
        (128, 16, 16),
        (256, 8, 8),
        (512, 4, 4),
    ]


def test_transformers_are_built_for_the_image_size():
    vit = build_backbone("timm/test_vit", 32)
    assert vit(torch.rand(2, 3, 32, 32)).shape == vit(torch.rand(2, 3, 16, 16)).shape == (2, 64)
    with torch.device("meta"):
        assert build_backbone("torchvision/vit_b_16", 64).dim == 768


def test_a_backbone_normalises_with_its_librarys_statistics():
    backbone, images = build_backbone("timm/test_vit").eval(), photos(2, 160, 160) / 255
    plain = timm.create_model("test_vit", num_classes=0).eval()
    plain.load_state_dict(backbone.net.state_dict())
    torch.testing.assert_close(backbone(images), plain((images - 0.5) / 0.5))


def test_building_leaves_batch_norm_untouched_and_training():
    backbone = build_backbone("small_cnn")
    assert all(module.training for module in backbone.modules())
    assert all(m.num_batches_tracked == 0 for m in backbone.modules() if isinstance(m, nn.BatchNorm2d))


def test_torchvisions_dropout_does_not_blank_the_features():
    backbone, images = build_backbone("torchvision/mobilenet_v2", 32), photos(4) / 255
    torch.testing.assert_close(backbone(images), backbone(images))


@pytest.mark.parametrize(("size", "width"), [(32, 16), (64, 32), (128, 32)])
def test_amdims_encoder_ends_in_maps_of_7_5_and_1(size, width):
    net = build_backbone("amdim", size, width=4, dim=40, depth=2).net
    output, maps = net.forward_maps(torch.rand(2, 3, size, size))
    assert [x.shape[1:] for x in (*maps, output)] == [(width, 7, 7), (width, 5, 5), (40, 1, 1)]


def test_amdims_locations_see_only_a_patch():
    images = torch.rand(1, 3, 32, 32, requires_grad=True)
    build_backbone("amdim", 32, width=4, dim=16).eval().forward_maps(images)[1][0][0, :, 0, 0].sum().backward()
    assert images.grad.abs().sum((0, 1)).nonzero().amax(0).tolist() == [7, 7]


def test_a_users_backbone_can_be_registered_again():
    for width in (5, 7):

        @register_backbone
        def users_net(image_size, kernel=3, width=width):
            return nn.Conv2d(3, width, kernel if image_size > 8 else 1)

    backbone, images = build_backbone("users_net", 16, kernel=5), photos(2, 16, 16) / 255
    assert (backbone.dim, backbone.net.kernel_size) == (7, (5, 5))
    torch.testing.assert_close(backbone(images), backbone.net(images).mean((2, 3)))


def test_built_in_names_are_reserved():
    with pytest.raises(InputError, match="reserved"):
        register_backbone("resnet50")(nn.Identity)


def test_uint8_images_are_refused():
    with pytest.raises(TypeError, match="images / 255"):
        build_backbone("small_cnn")(photos(2))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("resnet_50", {}, "Did you mean 'resnet50'.*import the module"),
        ("timm/resnet_50", {}, "Did you mean 'resnet50'"),
        ("timm/resnet50.a1_in1", {}, "Did you mean 'resnet50.a1_in1k'"),
        ("torchvision/vit_b16", {}, "Did you mean 'vit_b_16'"),
        ("small_cnn", {"width": 3}, "Did you mean 'widths'"),
        ("small_cnn", {"image_size": 4}, "doesn't work on 4 px"),
        ("small_cnn", {"mean": 0.5}, "mean is a list"),
        ("small_cnn", {"std": [1, 0, 1]}, "std must be a positive"),
        ("amdim", {"image_size": 224}, "32, 64 or 128"),
        ("amdim", {"dim": 64}, "at least 1024"),
        ("wide_resnet28_2", {"depth": 20}, "6n"),
    ],
)
def test_bad_backbones(name, arguments, message):
    with pytest.raises(InputError, match=message):
        build_backbone(name, **arguments)
