import pytest
import torch
from torch.overrides import TorchFunctionMode
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from ssl_framework import InputError, View
from ssl_framework.augment import BYOL_VIEWS, Pipeline, center_view, dino_views, edit_views
from ssl_framework.augment.view import PRESETS
from tests.helpers import VARIANTS, assert_identical, photos, tiny

NOTHING = View(crop_scale=None, flip=0, jitter=0, grayscale=0, blur=0)


class CallCounter(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("variant", VARIANTS)
def test_there_is_no_loop_over_samples(variant):
    views, counts = tiny(variant).views, []
    for images in (photos(240), photos(240), photos(310)):
        with CallCounter() as counter:
            views(images)
        counts.append(counter.calls)
    assert counts[1] == counts[2]


@pytest.fixture
def gpu_path(monkeypatch):
    """Calling it makes the CPU take the path of a GPU."""
    return lambda: monkeypatch.setattr("ssl_framework.augment.operation.may_branch", lambda _: False)


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_large_crops_that_a_cpu_takes_one_by_one_give_the_views_of_a_gpu(gpu_path, monkeypatch, channels, dtype):
    monkeypatch.setattr("ssl_framework.augment.pipeline.CPU_CHUNK", 2**30)  # chunks would draw in another order
    pipeline = Pipeline([View(shift=0.5, solarize=0.3, rotate=0.3, blur=0.8)], 140)
    crops = photos(24, 140, 140).repeat(1, 2, 1, 1)[:, :channels]
    crops = crops if dtype == torch.uint8 else crops / 255
    before = crops.clone()
    torch.manual_seed(1)
    on_cpu = pipeline(None, [crops])
    gpu_path()
    torch.manual_seed(1)
    torch.testing.assert_close(on_cpu, pipeline(None, [crops]), atol=2e-5, rtol=0)
    assert torch.equal(crops, before)


@pytest.mark.parametrize("channels", [1, 3, 5])
@pytest.mark.parametrize(("side", "atol"), [(32, 1e-5), (150, 1e-3)])
def test_the_shortcuts_of_a_cpu_give_the_views_of_a_gpu(gpu_path, channels, side, atol):
    pipeline = Pipeline([View(shift=0.5, solarize=0.3), View(size=16, interpolation="bilinear")], 24)
    images = photos(60, side, side).repeat(1, 2, 1, 1)[:, :channels] / 255
    torch.manual_seed(1)
    on_cpu = pipeline(images)
    gpu_path()
    torch.manual_seed(1)
    torch.testing.assert_close(on_cpu, pipeline(images), atol=atol, rtol=0)


def test_a_view_on_a_gpu_takes_at_most_200_calls_whatever_the_batch(gpu_path):
    gpu_path()
    pipeline, counts = Pipeline([View()], 32), []
    for images in (photos(2), photos(2), photos(600)):
        with torch.profiler.profile() as profile:
            pipeline(images)
        counts.append(sum(event.cpu_parent is None for event in profile.events()))
    assert 50 < counts[1] == counts[2] <= 200


def test_randaugment_is_the_same_on_either_path(gpu_path):
    pipeline = Pipeline([NOTHING.edit({"randaugment": 0.8, "randaugment_steps": 1})], 32)
    torch.manual_seed(1)
    on_cpu = pipeline(photos(100))
    gpu_path()
    torch.manual_seed(1)
    torch.testing.assert_close(on_cpu, pipeline(photos(100)))


def test_chunks_keep_the_order_and_the_shared_flips(monkeypatch):
    view, images = NOTHING.edit({"flip": 0.5, "shared_flip": True}), photos(21)
    monkeypatch.setattr("ssl_framework.augment.pipeline.CPU_CHUNK", 4 * 3 * 32 * 32)
    a, b = Pipeline([view, view], 32)(None, [images, images])
    is_kept, is_flipped = ((a == x / 255).flatten(1).all(1) for x in (images, images.flip(3)))
    assert torch.equal(a, b)
    assert (is_kept ^ is_flipped).all()
    assert 3 < is_flipped.sum() < 18


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_views_are_float32_and_unchanged_under_autocast(dtype):
    pipeline = Pipeline([*BYOL_VIEWS, View(size=8, shift=1.0)], 24)
    torch.manual_seed(1)
    expected = pipeline(photos(8))
    torch.manual_seed(1)
    with torch.autocast("cpu", dtype):
        assert_identical(pipeline(photos(8)), expected)
    assert [tuple(view.shape) for view in expected] == [(8, 3, 24, 24), (8, 3, 24, 24), (8, 3, 8, 8)]
    assert all(view.dtype == torch.float32 and view.min() >= 0 and view.max() <= 1 for view in expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_large_images_of_any_float_type_give_float32_views(dtype):
    assert Pipeline([View()], 24)((photos(2, 160, 160) / 255).to(dtype))[0].dtype == torch.float32


@pytest.mark.parametrize("count", [8, 700])
def test_views_are_float32_whatever_the_default_type(count):
    pipeline = Pipeline([View(blur=1.0, shift=1.0, solarize=0.5)], 24)
    torch.set_default_dtype(torch.float64)  # as under 64-true
    try:
        assert pipeline(photos(count))[0].dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("step", ["flip", "shift", "jitter", "grayscale", "blur", "solarize"])
def test_a_step_happens_with_its_probability(step):
    images = torch.rand(3000, 3, 10, 10)
    original = images.clone()
    (view,) = Pipeline([NOTHING.edit({step: 0.3, "blur_sigma": (1, 2)})], 10)(images)
    assert (view != images).flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.03)
    assert_identical(images, original)


@pytest.mark.parametrize("shared", [True, False])
def test_a_shared_flip_is_the_same_for_both_views(shared):
    view = NOTHING.edit({"flip": 0.5, "shared_flip": shared})
    a, b = Pipeline([view, view], 32)(photos(32))
    assert torch.equal(a, b) == shared
    assert not torch.equal(a, photos(32) / 255)


def test_kornia_operations_come_by_name():
    extra = [{"name": "RandomInvert", "p": 1.0}, {"name": "RandomVerticalFlip", "p": 1.0}]
    (view,) = Pipeline([NOTHING.edit({"extra": extra})], 32)(photos(4))
    torch.testing.assert_close(view, (1 - photos(4) / 255).flip(2))


def test_kornia_operations_leave_no_state_in_the_method():
    extra = [
        "RandomPlanckianJitter",
        {"name": "RandomErasing", "scale": [0.1, 0.2]},
        {"name": "RandAugment", "n": 2, "m": 9},
    ]
    method = tiny("simclr", views={"extra": extra})
    assert method.views(photos(4))[0].shape == (4, 3, 16, 16)
    assert method.state_dict().keys() == tiny("simclr").state_dict().keys()


def test_a_dict_edits_all_views_and_a_list_each():
    assert [(v.blur, v.solarize) for v in edit_views(BYOL_VIEWS, {"blur": 0.0})] == [(0, 0), (0, 0.2)]
    edited = edit_views(BYOL_VIEWS, [{}, {"blur": 0.3}, {"size": 96}])
    assert [(v.blur, v.size) for v in edited] == [(1, None), (0.3, None), (1, 96)]


def test_the_evaluation_view_is_resize_256_crop_224():
    images = photos(2, 256, 320)
    torch.testing.assert_close(center_view(images, 224), TF.center_crop(images, [224]) / 255)
    small = photos(2, 28, 28) / 255
    torch.testing.assert_close(center_view(small, 32), TF.resize(small, [32], InterpolationMode.BICUBIC).clamp(0, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blurr": 0}, "Did you mean 'blur'"),
        ({"blur": 1.5}, "blur must be a number from 0 to 1"),
        ({"blur": "off"}, "blur must be a number"),
        ({"size": 7.5}, "whole numbers"),
        ({"crop_scale": 0.5}, r"crop_scale is \[low, high\]"),
        ({"crop_scale": [0.5, 0.1]}, r"crop_scale is \[low, high\]"),
        ({"jitter_strength": [0.4, 0.4]}, "brightness, contrast, saturation, hue"),
        ({"interpolation": "cubic"}, "Did you mean 'bicubic'"),
        ({"extra": "RandomInvert"}, "extra is a list"),
        ({"extra": ["RandomErase"]}, "Did you mean 'RandomErasing'"),
        ({"extra": [{"p": 1}]}, "needs a name"),
        ({"extra": [{"name": "RandomErasing", "size": 1}]}, "RandomErasing refused"),
    ],
)
def test_bad_views(changes, message):
    with pytest.raises(InputError, match=message):
        Pipeline(edit_views([View()], changes), 32)


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"photo"}))
def test_presets_for_special_images_keep_hues_and_the_order_of_intensities(name):
    views = Pipeline(edit_views(BYOL_VIEWS, name), 16)
    assert edit_views(BYOL_VIEWS, name) == edit_views(BYOL_VIEWS, [{"preset": name}] * 2)
    bright_red = torch.tensor([0.7, 0.3, 0.3]).view(1, 3, 1, 1).expand(64, 3, 24, 24)
    for view in views(bright_red):
        red, green, blue = view.unbind(1)
        assert (red > green + 0.1).all()
        torch.testing.assert_close(green, blue)


def test_a_preset_yields_to_other_settings_and_leaves_local_crops_small():
    large, _, local = edit_views(dino_views(1, 0.4, 32, 4), {"preset": "overhead", "rotation_step": 90})
    assert (large.crop_scale, local.crop_scale) == ((0.35, 1.0), (0.05, 0.4))
    assert {(view.rotate, view.rotation_step, view.solarize) for view in (large, local)} == {(1, 90, 0)}
    with pytest.raises(InputError, match="Did you mean 'microscope'"):
        edit_views(BYOL_VIEWS, "microscopy")
