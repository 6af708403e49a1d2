"""A method's arguments and its encoder."""

import inspect
import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn

import ssl_framework as sf
from ssl_framework.backbones import build_backbone
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.optim import Optimization
from ssl_framework.options import options_of
from ssl_framework.training.step import Step
from tests.helpers import TINY, assert_identical, fit, photos, tiny


class Warm(sf.SimCLR):
    def __init__(self, width, scale=2, **kwargs):
        super().__init__(temperature=0.5, dim=width * scale, **kwargs)


class Named:
    def __init__(self, title="none", **kwargs):
        super().__init__(**kwargs)
        self.title = title


class Mixed(Named, Warm):
    pass


def test_hparams_has_every_constructors_arguments_and_a_checkpoint_only_the_callers():
    fit(method := Mixed(title="mine", width=3, **TINY), LastCheckpoint(), max_steps=1)
    expected = {"title": "mine", "width": 3, "scale": 2, "temperature": 0.5, "dim": 6, "lr": None, "compile": False}
    assert method.hparams.items() >= expected.items()
    assert torch.load("last.ckpt")["hyper_parameters"] == {"title": "mine", "width": 3, **TINY}
    assert_identical(Mixed.load_from_checkpoint("last.ckpt").state_dict(), method.state_dict())


def test_positional_arguments_are_recorded_by_name():
    assert Warm(3, 4, **TINY)._arguments == {"width": 3, "scale": 4, **TINY}


def test_hparams_has_what_a_constructor_made_of_its_arguments():
    class Fills(sf.DINO):
        def __init__(self, side=None, **kwargs):
            side = side or 3
            kwargs["local_crops"] = min(2, kwargs["local_crops"])
            super().__init__(**kwargs)

    method = Fills(**TINY, prototypes=4, hidden_dim=4, local_crops=9)
    assert (method.hparams["side"], len(method.views)) == (3, 4)


def test_a_subclass_may_still_save_its_hyperparameters():
    class Saves(sf.SimCLR):
        def __init__(self, own=1, **kwargs):
            super().__init__(**kwargs)
            self.save_hyperparameters()

    assert Saves(**TINY).hparams.items() >= {"own": 1, "temperature": 0.1, **TINY}.items()


def test_each_described_field_of_optimization_is_a_documented_argument():
    parameters = inspect.signature(Step).parameters
    assert "temperature" in inspect.signature(sf.SimCLR).parameters
    assert len(options_of(Optimization)) == 12
    for name, option in options_of(Optimization).items():
        assert parameters[name].default is None
        assert f"{name}: {option.help}" in Step.__init__.__doc__
    with pytest.raises(TypeError, match=r"'warmup_epoch'\. Did you mean 'warmup_epochs'"):
        tiny("simclr", warmup_epoch=1)
    with pytest.raises(TypeError, match="clip_per_tensor"):
        tiny("simclr", clip_per_tensor=1)


def test_a_trained_method_can_be_copied_and_pickled():
    fit(method := tiny("dino"), max_steps=2)
    method.trainer = None
    for copy in (deepcopy(method), pickle.loads(pickle.dumps(method))):
        assert copy.scheduled["teacher_temperature"] == 0.04
        assert_identical(copy.state_dict(), method.state_dict())


@pytest.mark.parametrize("is_the_targets", [True, False])
def test_an_assigned_encoder_is_the_one_that_is_exported(is_the_targets):
    class Assigns(sf.BYOL):
        def __init__(self, **kwargs):
            super().__init__(hidden_dim=16, dim=8, **kwargs)
            other = build_backbone("small_cnn", 16, widths=[2, 2, 2, 16]).requires_grad_(False)
            self.encoder = self.target.of(self.backbone) if is_the_targets else other

    fit(method := Assigns(**TINY, lr=0.2), LastCheckpoint())
    images = photos(2, 16, 16) / 255
    expected = method.eval().encoder(images)
    assert not torch.allclose(expected, method.backbone(images))
    for source in ("last.ckpt", sf.export(method, "export")):
        torch.testing.assert_close(sf.load_encoder(source)(images), expected)


@pytest.mark.parametrize("build", [lambda: nn.Linear(2, 2), lambda: build_backbone("small_cnn", 16), lambda: None])
def test_an_encoder_that_could_not_be_exported_is_refused(build):
    with pytest.raises(sf.InputError, match=r"self\.encoder is what is probed and exported"):
        tiny("simclr").encoder = build()
