import math
from itertools import permutations
from random import Random

import kornia.augmentation as K
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms.v2 import functional as TF

from ssl_framework.augment import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    Intensity,
    RandAugmentStep,
    ResizedCrop,
    Rotation,
    Shift,
    Solarize,
)
from ssl_framework.augment.jigsaw import jigsaw
from ssl_framework.augment.spatial import random_box, random_boxes
from tests.helpers import assert_identical, photos

OPERATIONS = {
    "crop": lambda: ResizedCrop(24),
    "jitter": lambda: ColorJitter(p=1.0),
    "grey": lambda: Grayscale(p=1.0),
    "blur": lambda: GaussianBlur(p=1.0),
    "solarize": lambda: Solarize(p=1.0),
    "randaugment": lambda: RandAugmentStep(p=1.0),
    "shift": lambda: Shift(p=1.0),
    "intensity": Intensity,
}


def assert_each_matches(outputs, expected, atol=1e-5):
    torch.testing.assert_close(outputs, torch.stack(list(expected)), atol=atol, rtol=0)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@given(height=st.integers(5, 70), width=st.integers(5, 70), size=st.integers(2, 48))
def test_crop_matches_torchvision(interpolation, height, width, size):
    images, crop = photos(3, height, width) / 255, ResizedCrop(size, interpolation=interpolation)
    outputs, mode = crop(images), InterpolationMode(interpolation)
    pairs = zip(images, crop._params["boxes"].int().tolist(), strict=True)
    assert_each_matches(outputs, (TF.resized_crop(x, *box, [size, size], mode).clamp(0, 1) for x, box in pairs), 1e-4)


def test_large_uint8_images_are_cropped_to_within_rounding():
    images, crop = photos(3, 200, 260), ResizedCrop(96, interpolation="bilinear")
    params = crop.generate_parameters(images.shape)
    pairs = zip(images / 255, params["boxes"].int().tolist(), strict=True)
    assert_each_matches(
        crop.transform(images, params), (TF.resized_crop(x, *box, [96, 96]) for x, box in pairs), 1.1 / 255
    )


def boxes_of_workers(count, *arguments):
    draws = Random(0)
    return torch.tensor([random_box(draws, *arguments) for _ in range(count)]).float()


either_sampler = pytest.mark.parametrize("sampler", [random_boxes, boxes_of_workers])


@either_sampler
@pytest.mark.parametrize(
    ("height", "width", "scale"), [(32, 32, (0.08, 1)), (375, 500, (0.2, 1)), (40, 300, (0.15, 1))]
)
def test_boxes_are_distributed_as_torchvisions(sampler, height, width, scale):
    ours = sampler(3000, height, width, scale, (3 / 4, 4 / 3))
    image = torch.empty(1, height, width)
    theirs = torch.tensor([RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(3000)]).float()
    for statistic in (lambda b: b[:, 0], lambda b: b[:, 1], lambda b: b[:, 2] * b[:, 3], lambda b: b[:, 2] / b[:, 3]):
        assert ks_2samp(statistic(ours), statistic(theirs)).statistic < 0.05


@either_sampler
@given(height=st.integers(1, 500), width=st.integers(1, 500))
def test_boxes_lie_inside_the_image(sampler, height, width):
    top, left, h, w = sampler(50, height, width, (0.08, 1), (3 / 4, 4 / 3)).T
    assert ((top >= 0) & (left >= 0) & (h >= 1) & (w >= 1) & (top + h <= height) & (left + w <= width)).all()


def test_a_shrunk_checkerboard_is_grey():
    board = ((torch.arange(224)[:, None] + torch.arange(224)) % 2).float().expand(8, 3, -1, -1)
    assert (ResizedCrop(24, scale=(0.5, 1))(board) - 0.5).abs().max() < 0.03


def test_jitter_matches_torchvision_in_every_order():
    images, jitter = photos(24) / 255, ColorJitter(0.8, 0.8, 0.8, 0.5, p=1.0)
    params = jitter.forward_parameters(images.shape) | {"order": torch.tensor(list(permutations(range(4))))}
    steps = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]

    def expected(image, factors, order):
        for step in order:
            image = steps[step](image, factors[step])
        return image

    assert_each_matches(
        jitter(images, params), map(expected, images, params["factors"].tolist(), params["order"].tolist()), 1e-4
    )


def test_each_image_draws_its_own_order_and_factors():
    params = ColorJitter(0.4, 0.3, 1.2, 0.1).generate_parameters((12_000, 3, 8, 8))
    counts = params["order"].unique(dim=0, return_counts=True)[1]
    assert len(counts) == 24
    assert counts.min() > 420
    assert params["factors"].amin(0).tolist() == pytest.approx([0.6, 0.7, 0, -0.1], abs=0.002)
    assert params["factors"].amax(0).tolist() == pytest.approx([1.4, 1.3, 2.2, 0.1], abs=0.002)


@pytest.mark.parametrize(("height", "width", "taps"), [(32, 32, 3), (224, 224, 23), (96, 120, 9)])
def test_blur_matches_torchvision(height, width, taps):
    images, blur = photos(4, height, width) / 255, GaussianBlur(p=1.0)
    outputs = blur(images)
    pairs = zip(images, blur._params["sigma"][:, 0].tolist(), strict=True)
    assert_each_matches(outputs, (TF.gaussian_blur(image, [taps, taps], [sigma, sigma]) for image, sigma in pairs))


def test_grey_and_solarize_match_torchvision():
    images = photos(4) / 255
    assert_each_matches(Grayscale(p=1.0)(images), TF.rgb_to_grayscale(images, 3))
    assert_each_matches(Solarize(p=1.0)(images), TF.solarize(images, 0.5))


def test_intensity_multiplies_by_a_clipped_normal():
    factors = Intensity().run(torch.ones(20_000, 2, 1, 1)).flatten(1)
    expected = 1 + 0.1 * torch.randn(200_000).clamp(-2, 2)
    shares = torch.linspace(0, 1, 41)
    torch.testing.assert_close(factors[:, 0].quantile(shares), expected.quantile(shares), atol=0.005, rtol=0)
    assert_identical(factors[:, 0], factors[:, 1])


@pytest.mark.parametrize("fill", ["reflect", "edge"])
def test_shift_is_a_crop_of_the_padded_image(fill):
    images, shift = photos(200, 12, 14) / 255, Shift(4, p=1.0, fill=fill)
    outputs, offsets = shift(images), shift._params["offsets"]
    pairs = zip(TF.pad(images, [4], padding_mode=fill), offsets.tolist(), strict=True)
    assert_each_matches(outputs, (TF.crop(image, 4 + down, 4 + right, 12, 14) for image, (down, right) in pairs))
    assert offsets.unique().tolist() == list(range(-4, 5))


def affine(image, angle=0.0, translate=(0, 0), shear=(0, 0)):
    degrees = [math.degrees(math.atan(slope)) for slope in shear]
    return TF.affine(image - 0.5, angle, translate, 1.0, degrees, InterpolationMode.BILINEAR) + 0.5


RANDAUGMENT = {
    "shear_x": lambda x, m: affine(x, shear=(0.3 * m, 0)),
    "shear_y": lambda x, m: affine(x, shear=(0, 0.3 * m)),
    "translate_x": lambda x, m: affine(x, translate=(int(0.45 * m * 40), 0)),
    "translate_y": lambda x, m: affine(x, translate=(0, int(0.45 * m * 32))),
    "rotate": lambda x, m: affine(x, angle=-30 * m),
    "brightness": lambda x, m: TF.adjust_brightness(x, 1 + 0.9 * m),
    "color": lambda x, m: TF.adjust_saturation(x, 1 + 0.9 * m),
    "contrast": lambda x, m: TF.adjust_contrast(x, 1 + 0.9 * m),
    "sharpness": lambda x, m: TF.adjust_sharpness(x, 1 + 0.9 * m),
    "posterize": lambda x, m: TF.posterize(x, 8 - round(4 * abs(m))),
    "solarize": lambda x, m: TF.solarize(x, 1 - abs(m)),
    "autocontrast": lambda x, m: TF.autocontrast(x),
    "equalize": lambda x, m: TF.equalize(x),
}


@pytest.mark.parametrize("name", RandAugmentStep().steps)
def test_each_step_of_randaugment_matches_torchvision(name):
    images, magnitudes = photos(4, 32, 40) / 255, torch.tensor([-1, -0.25, 0.5, 1])
    images[3, 0] = 0.4  # a flat channel
    outputs = RandAugmentStep().steps[name](images, magnitudes.view(4, 1, 1, 1))
    assert_each_matches(outputs, map(RANDAUGMENT[name], images, magnitudes.tolist()), 1e-4)


def test_each_image_draws_its_own_step_and_sign():
    params = RandAugmentStep(0.5).generate_parameters((6500, 3, 8, 8))
    assert params["kinds"].flatten().bincount().tolist() == pytest.approx([500] * 13, abs=80)
    assert (params["magnitudes"].unique().tolist(), params["magnitudes"].mean().abs() < 0.03) == ([-0.5, 0.5], True)


def test_a_jigsaw_is_a_shuffled_crop_of_each_cell():
    places = torch.arange(36.0).expand(36, 36)
    view = torch.stack([places.T, places]).expand(50, 2, 36, 36)
    view = torch.cat([view, torch.arange(50.0).view(50, 1, 1, 1).expand(50, 1, 36, 36)], dim=1)
    pieces = jigsaw(view).view(50, 9, 3, 9, 9)
    top, left, image = pieces[..., 0, 0].long().unbind(2)
    assert_identical(pieces - pieces[..., :1, :1], view[0, :, :9, :9].expand_as(pieces))
    assert (image == torch.arange(50)[:, None]).all()
    cells = top // 12 * 3 + left // 12
    assert (cells.sort().values == torch.arange(9)).all()
    assert len(cells.unique(dim=0)) > 45
    assert (top % 12).unique().tolist() == (left % 12).unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("channels", [1, 3, 5])
def test_a_view_ignores_its_neighbours(name, channels):
    operation, images = OPERATIONS[name](), torch.rand(4, channels, 32, 32)
    params = operation.forward_parameters(images.shape)
    among_others = torch.cat([images[:1], torch.zeros(3, channels, 32, 32)])
    assert_identical(operation(among_others, params)[0], operation(images, params)[0])


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("side", [32, 140])
def test_called_by_kornia_an_operation_keeps_the_type_and_passes_gradients(name, dtype, side):
    images = (photos(2, side, side) / 255).to(dtype).requires_grad_()
    outputs = OPERATIONS[name]()(images)
    assert outputs.dtype == dtype
    if name != "randaugment":  # whose posterising and equalising have none
        assert torch.autograd.grad(outputs.sum(), images)[0].any()


def test_operations_work_inside_kornias_container():
    chain = K.AugmentationSequential(*(make() for make in OPERATIONS.values()), K.RandomVerticalFlip())
    images = photos(6) / 255
    outputs = chain(images)
    assert outputs.shape == (6, 3, 24, 24)
    assert_identical(chain(images, params=chain._params), outputs)


def test_rotations_match_torchvision_and_quarter_turns_lose_nothing():
    images = photos(4, 20, 20) / 255
    turned = Rotation().transform(images, {"degrees": torch.tensor([0.0, 90, 180, 270])})
    torch.testing.assert_close(
        turned, torch.stack([x.rot90(n, (1, 2)) for n, x in enumerate(images)]), atol=1e-5, rtol=0
    )
    slanted = Rotation().transform(images, {"degrees": torch.full((4,), 33.0)})
    expected = TF.rotate(images, 33.0, InterpolationMode.BILINEAR)
    torch.testing.assert_close(slanted[..., 4:-4, 4:-4], expected[..., 4:-4, 4:-4], atol=1e-5, rtol=0)
    assert Rotation().transform(torch.ones(1, 1, 9, 9), {"degrees": torch.tensor([45.0])}).min() > 0.999  # the corners


def test_rotations_draw_every_step_or_any_angle():
    assert Rotation(90).generate_parameters((200,))["degrees"].unique().tolist() == [0, 90, 180, 270]
    assert Rotation().generate_parameters((4000,))["degrees"].histc(8, 0, 360).min() > 420
