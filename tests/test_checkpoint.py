import pickle
from pathlib import Path

import pytest
import timm
import torch

from ssl_framework import BYOL, InputError, load_encoder
from ssl_framework.callbacks import LastCheckpoint
from tests.helpers import assert_identical, fit, photos, require_hub, tiny


@pytest.fixture
def checkpoint():
    fit(tiny("byol"), LastCheckpoint())
    return torch.load("last.ckpt", weights_only=True)


def test_a_runs_folder_stands_for_its_last_checkpoint(checkpoint):
    encoder = load_encoder(Path())
    assert (encoder.training, encoder.dim, encoder.image_size) == (False, 16, 16)
    assert_identical(encoder.net[0][0].weight.data, checkpoint["state_dict"]["backbone.net.0.0.weight"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda c: c["state_dict"].pop("backbone.net.1.0.weight"),
            r"1\.0\.weight, which is absent in the checkpoint",
        ),
        (lambda c: c["state_dict"].update({"backbone.net.more": torch.ones(1)}), "absent in the model"),
        (lambda c: c["ssl_framework"].update(format=4), "format 4.*Upgrade"),
        (lambda c: c["ssl_framework"]["encoder"].update(name="my_net"), "Unknown backbone 'my_net'.*import the module"),
        (lambda c: c.pop("ssl_framework"), "aren't those of a whole ResNet or ViT"),
        (lambda c: c.clear(), "wasn't written by ssl-framework"),
    ],
)
def test_loading_is_strict_and_safe(checkpoint, damage, message):
    damage(checkpoint)
    torch.save(checkpoint, "other.ckpt")
    with pytest.raises(InputError, match=message):
        load_encoder("other.ckpt")


class MakesAFile:
    def __reduce__(self):
        return open, ("made", "w")


def test_no_way_of_loading_runs_a_checkpoints_code(checkpoint, monkeypatch):
    torch.save(checkpoint | {"code": MakesAFile()}, "other.ckpt")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # as some clusters set it
    assert load_encoder("other.ckpt").dim == 16
    with pytest.raises(InputError, match="isn't a checkpoint of plain data"):
        fit(tiny("byol"), ckpt_path="other.ckpt")
    with pytest.raises(pickle.UnpicklingError):
        BYOL.load_from_checkpoint("other.ckpt")
    assert not Path("made").exists()


@pytest.mark.parametrize("length", [0, 1, 100, 20_000])
def test_a_truncated_checkpoint(checkpoint, length):
    Path("cut.ckpt").write_bytes(Path("last.ckpt").read_bytes()[:length])
    with pytest.raises(InputError, match="damaged"):
        load_encoder("cut.ckpt")


def test_a_missing_checkpoint():
    with pytest.raises(InputError, match=r"no checkpoint nowhere\.ckpt"):
        load_encoder("nowhere.ckpt")


@pytest.mark.slow
def test_a_pretrained_timm_model_gives_timms_features():
    require_hub("timm/resnet18.a1_in1k")
    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    images = photos(2, 224, 224) / 255
    mean, std = (torch.tensor(theirs.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    torch.testing.assert_close(load_encoder("timm/resnet18.a1_in1k")(images), theirs((images - mean) / std))
